"""RocksDB: a multi-get, a merge in NumPy and one write batch. rocksdict has no merge operator."""

from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import rocksdict

from benchmarks.systems.combine import combine
from benchmarks.workloads import LABEL_LENGTH, UUID_LENGTH, fixed_width

VALUE = np.dtype([("amount", "i8"), ("peak", "f8"), ("label", f"S{LABEL_LENGTH}"), ("stamp", "i8")])
ABSENT = np.array((0, -np.inf, b"", 0), VALUE).tobytes()


class RocksDB:
    def __init__(self, folder: Path, schema: pa.Schema) -> None:
        self._path, self._schema = str(folder), schema
        self._has_uuids = schema.field("id").type == pa.string()
        self._db = rocksdict.Rdict(self._path, _options())
        self._durable = rocksdict.WriteOptions()
        self._durable.sync = True

    def commit(self, batch: pa.Table) -> None:
        batch = combine(batch)
        ids = batch["id"]
        keys = _as_bytes(
            fixed_width(ids, UUID_LENGTH) if self._has_uuids else ids.to_numpy().astype(">i8")
        )
        stored: Any = self._db[keys]
        values = np.frombuffer(bytearray().join([value or ABSENT for value in stored]), VALUE)
        values["amount"] += batch["amount"].to_numpy()
        values["peak"] = np.maximum(values["peak"], batch["peak"].to_numpy())
        values["label"] = fixed_width(batch["label"], LABEL_LENGTH)
        values["stamp"] = batch["stamp"].to_numpy()

        puts = rocksdict.WriteBatch(raw_mode=True)
        for key, value in zip(keys, _as_bytes(values), strict=True):
            puts[key] = value
        self._db.write(puts, self._durable)

    def close(self) -> None:
        self._db.close()

    def read_back(self) -> pa.Table:
        db = rocksdict.Rdict(self._path, _options())
        keys = list(db.keys())
        ids = keys if self._has_uuids else np.frombuffer(b"".join(keys), ">i8").astype(np.int64)
        values = np.frombuffer(b"".join(db.values()), VALUE)
        db.close()
        return pa.table([ids, *(values[name] for name in VALUE.names)], schema=self._schema)


def _options() -> rocksdict.Options:
    options = rocksdict.Options(raw_mode=True)
    options.optimize_for_point_lookup(512)
    options.set_compression_type(rocksdict.DBCompressionType.none())
    options.set_write_buffer_size(8 << 20)
    options.set_allow_mmap_reads(True)
    return options


def _as_bytes(array: np.ndarray) -> list[Any]:
    return list(array.view(f"V{array.itemsize}").tolist())
