"""Writes Iceberg's data and position delete files, and describes them as a manifest does."""

from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pyiceberg.manifest import DataFile, DataFileContent, FileFormat
from pyiceberg.schema import Schema
from pyiceberg.typedef import Record
from pyroaring import BitMap

from forebay.lake import parquet
from forebay.lake.format import Bucket, Lake, LakeFile
from forebay.lake.iceberg.io import StoreIO
from forebay.lake.iceberg.metrics import metrics, plain_type
from forebay.lake.iceberg.schema import file_field, is_bucketed, stored_type
from forebay.table.routing import partition_values, partitions_of

_PATH_ID, _POSITION_ID = 2147483546, 2147483545
_DELETES = pa.schema(
    [
        pa.field("file_path", pa.string(), False, {"PARQUET:field_id": str(_PATH_ID)}),
        pa.field("pos", pa.int64(), False, {"PARQUET:field_id": str(_POSITION_ID)}),
    ]
)


def target_of(deletes: DataFile) -> str | None:
    """The location of the data file that a delete file is for, if its bounds tell of only one."""
    low, high = ((b or {}).get(_PATH_ID) for b in (deletes.lower_bounds, deletes.upper_bounds))
    return low.decode() if low and low == high else None


class DataFiles:
    """A manifest has no place for a file's run, so its name tells: data-RUN-SEQUENCE-NUMBER."""

    def __init__(self, lake: Lake, io: StoreIO) -> None:
        self._lake, self._table, self._io = lake, lake.table, io
        self._bucket = lru_cache(maxsize=4096)(self._bucket_of)

    def _partition_of(self, bucket: Bucket) -> Record:
        columns = partition_values(self._table, [bucket[0]]).columns
        stored = (column.cast(stored_type(column.type)) for column in columns)
        values = [column.cast(plain_type(column.type))[0].as_py() for column in stored]
        return Record(*values, bucket[1]) if is_bucketed(self._table) else Record(*values)

    def _bucket_of(self, values: tuple[Any, ...], spelled: str) -> Bucket:
        """`spelled` keeps 0.0 and -0.0 apart in the cache."""
        table, columns = self._table, []
        for name, value in zip(table.partition_key, values, strict=False):
            held = table.column(name).type.arrow
            columns.append(pa.array([value], stored_type(held)).cast(held))
        names = table.partition_key
        partition = partitions_of(table, pa.record_batch(columns, names))[0] if names else ()
        return partition, values[-1] if is_bucketed(table) else 0

    def describe(self, file: DataFile) -> LakeFile:
        path = self._io.path(file.file_path)
        values = tuple(file.partition[at] for at in range(len(file.partition)))
        facts = path, self._bucket(values, repr(values)), file.record_count, file.file_size_in_bytes
        if self._lake.written_at(path) is None:  # another engine has compacted older rows
            return LakeFile(*facts, path, 0, file, in_key_order=False)
        run, sequence, _ = path.rsplit("-", 2)
        return LakeFile(*facts, run, int(sequence), file)

    def write(
        self, schema: Schema, bucket: Bucket, batches: Iterable[pa.RecordBatch], sequence: int
    ) -> Iterator[LakeFile]:
        table, run, partition = self._table, self._lake.new_name(), self._partition_of(bucket)
        fields = [field for field in schema.fields if field.name in table.schema.names]
        stored = pa.schema(file_field(f, table.schema.field(f.name).type) for f in fields)
        for number, rows in enumerate(parquet.file_sized(batches, self._lake.env.settings)):
            data = rows.select(stored.names).cast(stored)
            name = f"data-{run}-{sequence}-{number}"
            file = self._put(name, data, DataFileContent.DATA, partition, metrics(data, fields))
            sequence += 0 if table.primary_key else data.num_rows  # appended rows are numbered
            yield self.describe(file)

    def write_deletes(self, target: DataFile, positions: BitMap) -> DataFile:
        columns = pa.repeat(target.file_path, len(positions)), np.asarray(positions.to_array())
        data = pa.table(list(columns), _DELETES.names).cast(_DELETES)
        only = {_PATH_ID: target.file_path.encode()}
        bounds = {"lower_bounds": only, "upper_bounds": only}
        name = f"deletes-{self._lake.new_name()}"
        return self._put(name, data, DataFileContent.POSITION_DELETES, target.partition, bounds)

    def read_deletes(self, deletes: DataFile) -> Iterator[tuple[str, BitMap]]:
        """The location of each data file that a delete file names, and the positions in it."""
        source = self._lake.store.open(self._io.path(deletes.file_path))
        with pq.ParquetFile(
            source, read_dictionary=["file_path"], page_checksum_verification=True
        ) as file:
            for batch in file.iter_batches(columns=_DELETES.names, use_threads=False):
                locations, positions = batch["file_path"], batch["pos"]
                for code, location in enumerate(locations.dictionary.to_pylist()):
                    found = positions.filter(pc.equal(locations.indices, code))
                    yield location, BitMap(found.to_numpy().tolist())

    def _put(
        self,
        name: str,
        data: pa.Table,
        content: DataFileContent,
        partition: Record,
        column_metrics: dict[str, Any],
    ) -> DataFile:
        path, encoded = f"data/{name}.parquet", parquet.encode(data, self._lake.env.settings)
        self._lake.store.put(path, encoded)
        return DataFile.from_args(
            content=content,
            file_path=self._io.location(path),
            file_format=FileFormat.PARQUET,
            partition=partition,
            record_count=data.num_rows,
            file_size_in_bytes=len(encoded),
            **column_metrics,
        )
