"""RocksDB: a multi-get, a merge in NumPy and one write batch. rocksdict has no merge operator."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import rocksdict

from benchmarks.systems.combine import combine
from benchmarks.workloads import LABEL_LENGTH, SCHEMA

KEY = np.dtype(">i8")
VALUE = np.dtype([("amount", "i8"), ("peak", "f8"), ("label", f"S{LABEL_LENGTH}"), ("stamp", "i8")])
ABSENT = np.array((0, -np.inf, b"", 0), VALUE).tobytes()


class RocksDB:
    def __init__(self, folder: Path) -> None:
        self._path = str(folder)
        self._db = rocksdict.Rdict(self._path, _options())
        self._durable = rocksdict.WriteOptions()
        self._durable.sync = True

    def commit(self, batch: pa.Table) -> None:
        batch = combine(batch)
        keys = _as_bytes(batch["id"].to_numpy().astype(KEY))
        stored: Any = self._db[keys]
        values = np.frombuffer(bytearray().join([value or ABSENT for value in stored]), VALUE)
        labels = batch["label"].cast(pa.binary(LABEL_LENGTH)).chunk(0).buffers()[1]
        values["amount"] += batch["amount"].to_numpy()
        values["peak"] = np.maximum(values["peak"], batch["peak"].to_numpy())
        values["label"] = np.frombuffer(labels, VALUE["label"], len(batch))
        values["stamp"] = batch["stamp"].to_numpy()

        puts = rocksdict.WriteBatch(raw_mode=True)
        for key, value in zip(keys, _as_bytes(values), strict=True):
            puts[key] = value
        self._db.write(puts, self._durable)

    def close(self) -> None:
        self._db.close()

    def read_back(self) -> pa.Table:
        db = rocksdict.Rdict(self._path, _options())
        ids = np.frombuffer(_joined(db.keys()), KEY).astype(np.int64)
        values = np.frombuffer(_joined(db.values()), VALUE)
        db.close()
        return pa.table([ids, *(values[name] for name in SCHEMA.names[1:])], schema=SCHEMA)


def _options() -> rocksdict.Options:
    options = rocksdict.Options(raw_mode=True)
    options.optimize_for_point_lookup(512)
    options.set_compression_type(rocksdict.DBCompressionType.none())
    options.set_write_buffer_size(8 << 20)
    options.set_allow_mmap_reads(True)
    return options


def _as_bytes(array: np.ndarray) -> list[Any]:
    return list(array.view(f"V{array.itemsize}").tolist())


def _joined(items: Iterable[Any]) -> bytes:
    return b"".join(items)
