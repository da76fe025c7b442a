"""Cuts whatever a caller writes into slices of bounded size: Arrow batches, or lists of dicts."""

import sys
from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby, islice
from typing import Any

import numpy as np
import pyarrow as pa

from forebay.catalog.limits import MAX_TYPE_NESTING
from forebay.errors import InvalidError
from forebay.fs import Settings

_ROWS_PER_SAMPLE = 256
_SHARING = {
    pa.dictionary(pa.int32(), pa.string()).id,
    pa.run_end_encoded(pa.int32(), pa.string()).id,
    pa.string_view().id,
    pa.binary_view().id,
}


def slices(data: object, settings: Settings) -> Iterator[pa.RecordBatch | list[Mapping[str, Any]]]:
    for schema, pieces in groupby(_pieces(data), lambda piece: getattr(piece, "schema", None)):
        yield from (_listed if schema is None else _resized)(pieces, settings)


def _pieces(data: Any) -> Iterator[pa.RecordBatch | Mapping[str, Any]]:
    pandas = sys.modules.get("pandas")
    if isinstance(data, pa.RecordBatch | Mapping):
        yield data
    elif isinstance(data, pa.Table):
        yield from data.to_batches()
    elif pandas and isinstance(data, pandas.DataFrame):
        yield from _frame_pieces(data)
    elif hasattr(data, "__arrow_c_stream__") or hasattr(data, "__arrow_c_array__"):
        yield from _arrow_pieces(data)
    elif isinstance(data, Iterable) and not isinstance(data, str | bytes | np.ndarray):
        for item in data:
            if type(item) is dict:
                yield item
            else:
                yield from _pieces(item)
    else:
        raise InvalidError(
            f"cannot write a value of type {type(data).__name__}. Pass a list of dicts, or a "
            "table of pyarrow, pandas, Polars or DuckDB."
        )


def _frame_pieces(frame: Any) -> Iterator[pa.RecordBatch | Mapping[str, Any]]:
    if named := [name for name in frame.index.names if name and name not in frame.columns]:
        frame = frame.reset_index(named)
    if frame.columns.has_duplicates:
        twice = frame.columns[frame.columns.duplicated()][0]
        raise InvalidError(f"column '{twice}' stands twice in the column list.")
    try:
        yield from pa.Table.from_pandas(frame, preserve_index=False, nthreads=1).to_batches()
    except (pa.ArrowException, ValueError, OverflowError):  # a column of mixed types
        yield from frame.astype(object).where(frame.notna(), None).to_dict("records")


def _arrow_pieces(data: Any) -> Iterator[pa.RecordBatch]:
    try:
        if not hasattr(data, "__arrow_c_stream__"):
            yield pa.record_batch(data)
        elif isinstance(data, pa.RecordBatchReader):
            yield from data
        else:
            yield from pa.RecordBatchReader.from_stream(data)
    except pa.ArrowException as error:
        raise InvalidError(f"the data cannot be read as rows: {error}") from error


def _listed(rows: Iterator[Any], settings: Settings) -> Iterator[list[Mapping[str, Any]]]:
    """Only some rows are measured, each of which stands for the few that follow it."""
    held: list[Mapping[str, Any]] = []
    size = 0
    for sample in rows:
        each = sum(map(_python_bytes, sample.values())) + 1
        room = min(settings.slice_rows - len(held), settings.slice_bytes // 16 // each + 1)
        more = list(islice(rows, min(room, _ROWS_PER_SAMPLE) - 1))
        held += [sample, *more]
        size += each * (1 + len(more))
        if len(held) == settings.slice_rows or size >= settings.slice_bytes:
            yield held
            held, size = [], 0
    if held:
        yield held


def _python_bytes(value: object, depth: int = 0) -> int:
    if isinstance(value, str | bytes):
        return len(value)
    if depth > 2 * MAX_TYPE_NESTING:  # it may hold itself, and no column takes it
        return 0
    if isinstance(value, list | tuple) and value:
        return len(value) * _python_bytes(value[0], depth + 1)
    if isinstance(value, dict):
        return sum(_python_bytes(each, depth + 1) for each in value.values())
    return value.nbytes if isinstance(value, np.ndarray) else 8


def _shared_bytes(array: pa.Array) -> int:
    """About what decoding adds to an array whose rows share their values."""
    if isinstance(array, pa.StringViewArray | pa.BinaryViewArray):
        views = np.frombuffer(array.buffers()[1], np.int32, 4 * len(array), 16 * array.offset)
        return int(views[::4].sum())
    values = array.dictionary if isinstance(array, pa.DictionaryArray) else array.values
    return int(len(array) * values.nbytes // max(len(values), 1))


def _resized(batches: Iterator[pa.RecordBatch], settings: Settings) -> Iterator[pa.RecordBatch]:
    """Cut large batches and join small ones."""
    held: list[pa.RecordBatch] = []
    fill = 0.0
    for batch in batches:
        size = batch.get_total_buffer_size()
        size = batch.nbytes if size > settings.slice_bytes else size  # it may be a slice
        if batch.num_rows and any(kind.id in _SHARING for kind in batch.schema.types):
            size += sum(_shared_bytes(each) for each in batch.columns if each.type.id in _SHARING)
        share = max(batch.num_rows / settings.slice_rows, size / settings.slice_bytes)
        if held and fill + share > 1:
            yield _joined(held)
            held, fill = [], 0.0
        if share > 1:
            step = max(int(batch.num_rows / share), 1)
            yield from (batch.slice(start, step) for start in range(0, batch.num_rows, step))
        elif batch.num_rows:
            held.append(batch)
            fill += share
    if held:
        yield _joined(held)


def _joined(batches: list[pa.RecordBatch]) -> pa.RecordBatch:
    return batches[0] if len(batches) == 1 else pa.concat_batches(batches)
