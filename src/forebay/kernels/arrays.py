"""Cheap crossings between NumPy and Arrow.

pyarrow's own conversions inspect their input, and import pandas to do so if it is installed.
"""

from typing import TypeAlias

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from forebay.kernels import Flags
from forebay.kernels.changes import DELETE

Kinds: TypeAlias = NDArray[np.int8]


def from_numpy(values: np.ndarray) -> pa.Array:
    """Integers, without a copy."""
    buffers = [None, pa.py_buffer(np.ascontiguousarray(values))]
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), buffers)


def as_mask(flags: Flags) -> pa.Array:
    bits = pa.py_buffer(np.packbits(flags, bitorder="little"))
    return pa.Array.from_buffers(pa.bool_(), len(flags), [None, bits])


def to_numpy(array: pa.Array, dtype: type[np.integer]) -> np.ndarray:
    """Integers that have no NULL, without a copy."""
    start = array.offset * np.dtype(dtype).itemsize
    return np.frombuffer(array.buffers()[1] or b"", dtype, len(array), start)


def kinds_of(batch: pa.RecordBatch) -> Kinds:
    """The change kinds, with which every stored row begins."""
    return to_numpy(batch.column(0), np.int8)


def all_of_kind(kind: int, size: int) -> pa.Array:
    return from_numpy(np.full(size, kind, np.int8))


def blank_row(schema: pa.Schema) -> pa.RecordBatch:
    """What stands for a key with no row: a tombstone of NULLs."""
    columns = [all_of_kind(DELETE, 1), *(pa.nulls(1, each) for each in schema.types[1:])]
    return pa.RecordBatch.from_arrays(columns, schema=schema)
