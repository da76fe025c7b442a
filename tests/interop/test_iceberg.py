"""Spark, pyiceberg and DuckDB get from an Iceberg lake what `t$lake` gets."""

import math
from dataclasses import replace
from functools import cache, partial

import pyarrow as pa
import pytest
from lakes import CASES as NARROW
from tiered import bag, build, filters
from wide import ICEBERG, SPARK_ICEBERG, wide_cases

HISTORIES = ["many small files", "written after compaction", "refilled partition"]
KEYS = [f"{kind} key" for kind in ICEBERG if kind not in ("BOOLEAN", "FLOAT", "DOUBLE")]
NAMES = [f"{table} table, {history}" for table in ("key", "log") for history in HISTORIES]
NAMES += ["key table, emptied", "composite key", "BINARY(3) partition", *KEYS]

QUICK = wide_cases("iceberg", ICEBERG) | {n: replace(NARROW[n], format="iceberg") for n in NAMES}
CASES = {"pyiceberg": QUICK, "duckdb": QUICK, "spark": wide_cases("iceberg", SPARK_ICEBERG)}
every_reading = pytest.mark.parametrize(
    ("reader", "name"), [(reader, name) for reader in CASES for name in CASES[reader]]
)


@pytest.fixture(scope="module")
def tiered(tmp_path_factory):
    @cache
    def of(reader, name):
        if reader == "duckdb":
            return of("pyiceberg", name)
        return build(CASES[reader][name], tmp_path_factory.mktemp("warehouse"))

    return of


def as_read_by(reader, rows, schema):
    """pyiceberg gives [] for a null ARRAY of ROW, also in a table that it wrote itself."""
    faulty = [
        reader == "pyiceberg" and pa.types.is_list(kind) and pa.types.is_struct(kind.value_type)
        for kind in schema.types
    ]
    return bag([v or [] if f else v for v, f in zip(row, faulty, strict=True)] for row in rows)


def can_filter_by(reader, kind, value):
    if reader == "pyiceberg" and kind == pa.float32() and value in (math.inf, -math.inf):
        return False  # it takes them to be out of range, before it looks at any file
    return value is not None


@every_reading
def test_a_full_scan_gets_the_rows_of_the_lake(read, tiered, reader, name):
    lake = tiered(reader, name)
    assert bag(lake.rows) == bag(lake.written)
    found = read(reader, table=lake.location, where=[])
    assert bag(found) == as_read_by(reader, lake.rows, lake.schema)


@every_reading
def test_a_filter_gets_the_matching_rows_of_the_lake(read, tiered, reader, name):
    lake = tiered(reader, name)
    for where, rows in filters(lake, partial(can_filter_by, reader), 4 if name in KEYS else 1):
        found = read(reader, table=lake.location, where=where)
        assert bag(found) == as_read_by(reader, rows, lake.schema), where
