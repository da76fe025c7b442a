"""Paimon's own readers get from the lake what `t$lake` gets."""

import json
from dataclasses import dataclass
from functools import cache

import pyarrow as pa
import pytest
from faults import CANNOT_READ, can_filter_by, readable
from lakes import CASES, Case, Lake
from readers.protocol import condition, plain_rows
from support import connect

CHANGE_KINDS = {"insert": "+I", "update_before": "-U", "update_after": "+U", "delete": "-D"}
every_reading = pytest.mark.parametrize(
    ("reader", "name"), [(reader, name) for reader in CANNOT_READ for name in readable(reader)]
)


@dataclass
class Tiered:
    case: Case
    location: str
    schema: pa.Schema
    written: list  # by the model
    rows: list  # of t$lake
    changes: list  # as far as they were tiered
    probes: list  # rows to filter by, both present and absent

    def pick(self, row, names):
        return {name: row[self.schema.get_field_index(name)] for name in names}


def changelog(lake):
    if not lake.case.key:  # t$changelog forgets a dropped partition, whose rows were streamed
        return [["+I", row] for row in lake.ever_tiered.values()]
    names = ", ".join(f"`{name}`" for name in lake.columns)
    table = lake.db.sql(f"SELECT _change_type, {names} FROM t$changelog").to_arrow()
    return [[CHANGE_KINDS[kind], row] for kind, *row in plain_rows(table)]


@pytest.fixture(scope="module")
def tiered(tmp_path_factory):
    @cache
    def build(name):
        case = CASES[name]
        with connect(tmp_path_factory.mktemp("warehouse"), tiny=case.tiny) as db:
            lake = Lake(db, case)
            case.history(lake)
            changes = changelog(lake)
            lake.write(5)  # these stay in the log
            rows = plain_rows(db.sql("SELECT * FROM t$lake").to_arrow())
        drawn = lake.draw(lake.columns, 3)
        probes = rows[:: len(rows) // 8 + 1] + plain_rows(drawn)
        return Tiered(case, lake.location, drawn.schema, lake.tiered, rows, changes, probes)

    return build


def bag(rows):
    """As sorted text, in which NaN equals NaN and -0.0 differs from 0.0."""
    return sorted(map(json.dumps, rows))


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


def by_key(changes, lake):
    """Only the changes of one key have an order."""
    key = lake.case.key or lake.schema.names
    ordered = sorted(changes, key=lambda change: json.dumps(lake.pick(change[1], key)))
    return list(map(json.dumps, ordered))


@pytest.mark.parametrize("name", readable("java"))
def test_a_streaming_read_gets_the_changelog(read, tiered, name):
    lake = tiered(name)
    assert by_key(read("java", table=lake.location, stream=1), lake) == by_key(lake.changes, lake)
