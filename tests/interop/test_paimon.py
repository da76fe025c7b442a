"""Paimon's own readers get from the lake what `t$lake` gets."""

import json
from functools import cache

import pytest
from faults import CANNOT_READ, can_filter_by, readable
from lakes import CASES
from readers.protocol import condition
from tiered import bag, build, by_key

every_reading = pytest.mark.parametrize(
    ("reader", "name"), [(reader, name) for reader in CANNOT_READ for name in readable(reader)]
)


@pytest.fixture(scope="module")
def tiered(tmp_path_factory):
    return cache(lambda name: build(CASES[name], tmp_path_factory.mktemp("warehouse")))


@pytest.mark.parametrize("name", CASES)
def test_the_lake_holds_the_rows_that_were_tiered(tiered, name):
    assert bag(tiered(name).rows) == bag(tiered(name).written)


@every_reading
def test_a_full_scan_gets_the_rows_of_the_lake(read, tiered, reader, name):
    lake = tiered(name)
    assert bag(read(reader, table=lake.location, where=[])) == bag(lake.rows)


@every_reading
def test_a_filter_gets_the_matching_rows_of_the_lake(read, tiered, reader, name):
    """Readers skip partitions, buckets and files, so this fails if one is described wrongly."""
    lake = tiered(name)
    filters = {
        json.dumps(values): values
        for names in lake.case.filters()
        for probe in lake.probes
        if (values := lake.pick(probe, names))
        and all(can_filter_by(reader, lake.schema.field(n).type, values[n]) for n in names)
    }
    assert filters
    for text, values in filters.items():
        where = [condition(lake.schema.field(name), value) for name, value in values.items()]
        expected = [row for row in lake.rows if json.dumps(lake.pick(row, values)) == text]
        assert bag(read(reader, table=lake.location, where=where)) == bag(expected), text


@pytest.mark.parametrize("name", readable("java"))
def test_a_streaming_read_gets_the_changelog(read, tiered, name):
    lake = tiered(name)
    assert by_key(read("java", table=lake.location, stream=1), lake) == by_key(lake.changes, lake)
