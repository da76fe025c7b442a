"""Reads the Avro files in which both formats list their data files."""

import io
from typing import Any

import fastavro
import pyarrow as pa


def _read_zstd_block(source: Any) -> io.BytesIO:
    block = fastavro.schemaless_reader(source, "bytes")
    return io.BytesIO(pa.CompressedInputStream(pa.BufferReader(block), "zstd").read())


# Java Paimon compresses its manifests with zstd, for which fastavro would need another package.
fastavro.read.BLOCK_READERS["zstandard"] = _read_zstd_block


def decode(data: bytes) -> list[dict[str, Any]]:
    try:
        return list(fastavro.reader(io.BytesIO(data)))  # type: ignore[arg-type]
    except Exception as error:  # Avro has no checksum, so damage can show as any error
        raise ValueError(f"its Avro cannot be decoded ({error!r})") from error
