"""Spark with Paimon's connector reads, streams and compacts the lake."""

from dataclasses import replace
from functools import cache

import pyarrow as pa
import pytest
from lakes import written_after_compaction
from samples import SCALARS
from tiered import bag, build, by_key, filters
from wide import has_nanoseconds, in_spark, wide_cases

CASES = wide_cases("paimon")


@pytest.fixture(scope="module")
def tiered(tmp_path_factory):
    return cache(lambda name: build(CASES[name], tmp_path_factory.mktemp("warehouse")))


def can_filter_by(kind, value):
    return value is not None and not has_nanoseconds(kind) and not pa.types.is_time(kind)


@pytest.mark.parametrize("name", CASES)
def test_a_full_scan_gets_the_rows_of_the_lake(read, tiered, name):
    lake = tiered(name)
    assert bag(lake.rows) == bag(lake.written)
    expected = [in_spark(row, lake.schema) for row in lake.rows]
    assert bag(read("spark", table=lake.location, where=[])) == bag(expected)


@pytest.mark.parametrize("name", CASES)
def test_a_filter_gets_the_matching_rows_of_the_lake(read, tiered, name):
    lake = tiered(name)
    for where, rows in filters(lake, can_filter_by):
        expected = [in_spark(row, lake.schema) for row in rows]
        assert bag(read("spark", table=lake.location, where=where)) == bag(expected), where


@pytest.mark.parametrize("name", ["key table, all types", "log table, all types"])
def test_a_streaming_read_gets_the_changelog(read, tmp_path, name):
    """Spark streams no table with a CHAR column, and keeps the schema of its first snapshot."""
    case = wide_cases("paimon", [kind for kind in SCALARS if kind != "CHAR(3)"])[name]
    lake = build(replace(case, history=written_after_compaction), tmp_path)
    expected = [[kind, in_spark(row, lake.schema)] for kind, row in lake.changes]
    assert by_key(read("spark", table=lake.location, stream=1), lake) == by_key(expected, lake)
