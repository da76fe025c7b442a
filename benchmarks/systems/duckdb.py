"""DuckDB: MERGE into a table without an index, with one checkpoint, at close."""

from pathlib import Path

import duckdb
import pyarrow as pa

from benchmarks.systems.combine import combine
from benchmarks.tables import SQL_TYPES

SET_UP = """
SET checkpoint_threshold = '4GB';
SET force_compression = 'uncompressed';
SET preserve_insertion_order = false;
CREATE TABLE t (id {key}, amount BIGINT, peak DOUBLE, label VARCHAR, stamp BIGINT)
"""
MERGE = """
MERGE INTO t USING batch ON t.id = batch.id
WHEN MATCHED THEN UPDATE SET
    amount = t.amount + batch.amount,
    peak = greatest(t.peak, batch.peak),
    label = batch.label,
    stamp = batch.stamp
WHEN NOT MATCHED THEN INSERT
"""


class DuckDB:
    def __init__(self, folder: Path, schema: pa.Schema) -> None:
        self._path = folder / "events.duckdb"
        self._db = duckdb.connect(self._path)
        self._db.execute(SET_UP.format(key=SQL_TYPES[schema.field("id").type]))

    def commit(self, batch: pa.Table) -> None:
        self._db.register("batch", combine(batch))
        self._db.execute(MERGE)

    def close(self) -> None:
        self._db.close()

    def read_back(self) -> pa.Table:
        with duckdb.connect(self._path, read_only=True) as db:
            return db.table("t").to_arrow_table()
