"""What forebay itself reads from a lake, for comparing with what other engines read."""

import json
from dataclasses import dataclass

import pyarrow as pa
from lakes import Case, Lake
from readers.protocol import condition, plain_rows
from support import connect

CHANGE_KINDS = {"insert": "+I", "update_before": "-U", "update_after": "+U", "delete": "-D"}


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


def build(case, folder):
    with connect(folder, tiny=case.tiny) as db:
        lake = Lake(db, case)
        case.history(lake)
        changes = changelog(lake)
        lake.write(5)  # these stay in the log
        rows = plain_rows(db.sql("SELECT * FROM t$lake").to_arrow())
        location = lake.location
    drawn = lake.draw(lake.columns, 3)
    probes = rows[:: len(rows) // 8 + 1] + plain_rows(drawn)
    return Tiered(case, location, drawn.schema, lake.tiered, rows, changes, probes)


def bag(rows):
    """As sorted text, in which NaN equals NaN and -0.0 differs from 0.0."""
    return sorted(map(json.dumps, rows))


def by_key(changes, lake):
    """Only the changes of one key have an order."""
    key = lake.case.key or lake.schema.names
    ordered = sorted(changes, key=lambda change: json.dumps(lake.pick(change[1], key)))
    return list(map(json.dumps, ordered))


def filters(lake, usable, probes=1):
    """Pairs of a "where" and its rows: by the key, by the partition, and by each column."""
    columns = [(field.name,) for field in lake.schema if not pa.types.is_nested(field.type)]
    groups = dict.fromkeys(filter(None, [lake.case.key, lake.case.partition, *columns]))
    for number, names in enumerate(groups):
        fields = list(map(lake.schema.field, names))
        picks = (lake.pick(row, names) for row in lake.rows[number:] + lake.probes)
        picks = {json.dumps(p): p for p in picks if all(usable(f.type, p[f.name]) for f in fields)}
        for text, values in list(picks.items())[:probes]:
            rows = [row for row in lake.rows if json.dumps(lake.pick(row, names)) == text]
            yield [condition(field, values[field.name]) for field in fields], rows
