"""The limit: the input is appended to a file, with one fsync for each commit."""

import os
from pathlib import Path

import pyarrow as pa

from benchmarks.answers import merged


class Append:
    def __init__(self, folder: Path, schema: pa.Schema) -> None:
        self._path = str(folder / "events.arrows")
        self._file = pa.OSFile(self._path, "wb")
        self._stream = pa.ipc.new_stream(self._file, schema)

    def commit(self, batch: pa.Table) -> None:
        self._stream.write(batch)
        getattr(os, "fdatasync", os.fsync)(self._file.fileno())

    def close(self) -> None:
        self._stream.close()
        self._file.close()

    def read_back(self) -> pa.Table:
        return merged(pa.ipc.open_stream(self._path).read_all())
