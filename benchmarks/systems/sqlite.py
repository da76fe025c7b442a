"""SQLite: upserts of many rows a statement, in key order, into a table that fits its cache."""

import sqlite3
from contextlib import closing
from pathlib import Path

import pyarrow as pa

from benchmarks.systems.combine import combine
from benchmarks.workloads import SCHEMA

WIDTH = len(SCHEMA)
VALUES_PER_STATEMENT = 200 * WIDTH
SET_UP = """
PRAGMA page_size = {page_size};
PRAGMA locking_mode = EXCLUSIVE;
PRAGMA journal_mode = WAL;
PRAGMA synchronous = FULL;
PRAGMA wal_autocheckpoint = 2000;
PRAGMA cache_size = -1000000;
PRAGMA temp_store = MEMORY;
CREATE TABLE t (id {key} PRIMARY KEY, amount INTEGER, peak REAL, label TEXT, stamp INTEGER) {layout}
"""
KEYS = {
    pa.int64(): {"key": "INTEGER", "layout": ""},
    pa.string(): {"key": "TEXT", "layout": "WITHOUT ROWID"},
}
UPSERT = """
INSERT INTO t VALUES {rows} ON CONFLICT DO UPDATE SET
    amount = amount + excluded.amount,
    peak = max(peak, excluded.peak),
    label = excluded.label,
    stamp = excluded.stamp
"""


class SQLite:
    def __init__(self, folder: Path, schema: pa.Schema, page_size: int = 65536) -> None:
        self._path, self._schema = folder / "events.sqlite", schema
        self.db = sqlite3.connect(self._path)
        self.db.executescript(SET_UP.format(page_size=page_size, **KEYS[schema.field("id").type]))

    def commit(self, batch: pa.Table) -> None:
        values = _row_major(combine(batch))
        with self.db:
            for start in range(0, len(values), VALUES_PER_STATEMENT):
                part = values[start : start + VALUES_PER_STATEMENT]
                rows = ",".join(["(?,?,?,?,?)"] * (len(part) // WIDTH))
                self.db.execute(UPSERT.format(rows=rows), part)

    def close(self) -> None:
        self.db.close()

    def read_back(self) -> pa.Table:
        with closing(sqlite3.connect(self._path)) as db:
            return as_table(db.execute("SELECT * FROM t").fetchall(), self._schema)


def as_table(rows: list[tuple[object, ...]], schema: pa.Schema) -> pa.Table:
    return pa.Table.from_struct_array(pa.array(rows, pa.struct(schema)))


def _row_major(batch: pa.Table) -> list[object]:
    values: list[object] = [None] * (len(batch) * WIDTH)
    for index, column in enumerate(batch.columns):
        values[index::WIDTH] = column.to_numpy().tolist()
    return values
