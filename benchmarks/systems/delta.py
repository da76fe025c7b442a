"""delta-rs: MERGE, which rewrites each file that it touches, into uncompressed Parquet."""

from pathlib import Path

import pyarrow as pa
from deltalake import ColumnProperties, DeltaTable, QueryBuilder, WriterProperties

from benchmarks.systems.combine import combine

PARQUET = WriterProperties(
    compression="UNCOMPRESSED",
    default_column_properties=ColumnProperties(dictionary_enabled=False),
)
UPDATES = {
    "amount": "t.amount + batch.amount",
    "peak": "greatest(t.peak, batch.peak)",
    "label": "batch.label",
    "stamp": "batch.stamp",
}


class Delta:
    def __init__(self, folder: Path, schema: pa.Schema) -> None:
        self._folder = folder
        self._table = DeltaTable.create(folder, schema)

    def commit(self, batch: pa.Table) -> None:
        merge = self._table.merge(
            combine(batch),
            "t.id = batch.id",
            source_alias="batch",
            target_alias="t",
            writer_properties=PARQUET,
            streamed_exec=False,
        )
        merge.when_matched_update(UPDATES).when_not_matched_insert_all().execute()

    def close(self) -> None:
        """delta-rs holds nothing open and does no background work."""

    def read_back(self) -> pa.Table:
        query = QueryBuilder().register("t", DeltaTable(self._folder))
        return pa.table(query.execute("SELECT * FROM t").read_all())
