"""pypaimon-rust: the aggregation engine. It writes sorted files and leaves merging to readers."""

from itertools import count
from pathlib import Path

import pyarrow as pa
from pypaimon_rust.datafusion import PaimonCatalog, SQLContext

from benchmarks.systems.combine import combine
from benchmarks.tables import SQL_TYPES

CREATE = """
CREATE TABLE t (
    id {key} NOT NULL, amount BIGINT, peak DOUBLE, label STRING, stamp BIGINT, PRIMARY KEY (id)
) WITH (
    'merge-engine' = 'aggregation',
    'fields.amount.aggregate-function' = 'sum',
    'fields.peak.aggregate-function' = 'max',
    'bucket' = '1',
    'file.compression' = 'none',
    'write-only' = 'true'
)
"""


class Paimon:
    def __init__(self, folder: Path, schema: pa.Schema) -> None:
        self._folder, catalog = folder, {"warehouse": str(folder)}
        context = SQLContext()
        context.register_catalog("paimon", catalog)
        context.sql(CREATE.format(key=SQL_TYPES[schema.field("id").type]))
        builder = PaimonCatalog(catalog).get_table("default.t").new_stream_write_builder()
        self._writer = builder.new_write()
        self._committer = builder.new_commit()
        self._identifiers = count(1)

    def commit(self, batch: pa.Table) -> None:
        for part in combine(batch).to_batches():
            self._writer.write_arrow(part)
        identifier = next(self._identifiers)
        self._committer.commit(identifier, self._writer.prepare_commit(False, identifier))

    def close(self) -> None:
        self._writer.close()
        self._committer.close()

    def read_back(self) -> pa.Table:
        return read_lake(self._folder)


def read_lake(warehouse: Path) -> pa.Table:
    """The merged rows of the Paimon table `default.t`, whoever wrote it."""
    builder = PaimonCatalog({"warehouse": str(warehouse)}).get_table("default.t").new_read_builder()
    return pa.Table.from_batches(builder.new_read().read(builder.new_scan().plan().splits()))
