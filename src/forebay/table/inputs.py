"""Commits whatever a caller writes, a slice of records in the table's own types at a time."""

import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, groupby, islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from forebay.catalog.cast import BadValueError, cast
from forebay.catalog.definition import CHANGE_TYPE, Definition
from forebay.catalog.types import DataType, Field
from forebay.catalog.values import from_python, one_nan
from forebay.errors import InvalidError
from forebay.fs import Settings
from forebay.kernels import Flags
from forebay.merge import Plan, Records, admit
from forebay.merge.records import parse_kinds
from forebay.table.view import View
from forebay.table.writer import TableWriter

_CHANGE_TYPE = Field(CHANGE_TYPE, DataType("STRING"))


def write(
    writer: TableWriter,
    data: object,
    source: str | None,
    zone: str,
    sequence: tuple[str, int] | None = None,
) -> tuple[View, int, bool]:
    """Commit `data`, unless its writer has had that sequence.

    Returns the view that holds it, the number of rows written, and whether it was skipped.
    """
    rows = 0
    with writer.transaction() as transaction:
        plan, last = transaction.view.plan, transaction.view.ledger.writers
        skipped = sequence is not None and sequence[1] <= last.get(sequence[0], sequence[1] - 1)
        for piece in () if skipped else _slices(data, writer.env.settings):
            try:
                convert = _from_dicts if isinstance(piece, list) else _from_arrow
                records = _assemble(plan, *convert(plan.table, piece, zone), len(piece), source)
                transaction.write(admit(plan, records))
            except BadValueError as error:
                error.row += rows
                raise
            rows += len(piece)
        if sequence and not skipped:
            transaction.note(writers=dict([sequence]))
    return transaction.view, rows, skipped


def _slices(data: object, settings: Settings) -> Iterator[pa.RecordBatch | list[Mapping[str, Any]]]:
    for schema, pieces in groupby(_pieces(data), lambda piece: getattr(piece, "schema", None)):
        if schema is not None:
            yield from _resized(pieces, settings)
            continue
        while rows := list(islice(pieces, settings.slice_rows)):
            yield rows


def _pieces(data: Any) -> Iterator[pa.RecordBatch | Mapping[str, Any]]:
    pandas = sys.modules.get("pandas")
    if isinstance(data, pa.RecordBatch | Mapping):
        yield data
    elif isinstance(data, pa.Table):
        yield from data.to_batches()
    elif pandas and isinstance(data, pandas.DataFrame):
        frame = data.reset_index() if any(data.index.names) else data
        try:
            yield from _pieces(pa.Table.from_pandas(frame, preserve_index=False, nthreads=1))
        except (pa.ArrowException, ValueError, OverflowError):  # a column of mixed types
            yield from frame.astype(object).where(frame.notna(), None).to_dict("records")
    elif hasattr(data, "__arrow_c_stream__"):
        try:
            is_reader = isinstance(data, pa.RecordBatchReader)
            yield from data if is_reader else pa.RecordBatchReader.from_stream(data)
        except pa.ArrowException as error:
            raise InvalidError(f"the data cannot be read as rows: {error}") from error
    elif hasattr(data, "__arrow_c_array__"):
        yield pa.record_batch(data)
    elif isinstance(data, Iterable) and not isinstance(data, str | bytes):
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


def _resized(batches: Iterator[pa.RecordBatch], settings: Settings) -> Iterator[pa.RecordBatch]:
    """Cut large batches and join small ones."""
    held: list[pa.RecordBatch] = []
    fill = 0.0
    for batch in batches:
        size = batch.get_total_buffer_size()
        size = batch.nbytes if size > settings.slice_bytes else size  # it may be a slice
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


def _columns(table: Definition, names: Sequence[object]) -> list[Field]:
    """The column that each name of an input means."""
    if not all(isinstance(name, str) for name in names):
        raise InvalidError("column names must be strings.")
    table.resolve(str(name) for name in names if name != CHANGE_TYPE)
    return [_CHANGE_TYPE if name == CHANGE_TYPE else table.column(str(name)) for name in names]


def _from_arrow(
    table: Definition, batch: pa.RecordBatch, zone: str
) -> tuple[dict[str, pa.Array], dict[str, Flags]]:
    pairs = zip(_columns(table, batch.schema.names), batch.columns, strict=True)
    return {column.name: cast(array, column, zone) for column, array in pairs}, {}


def _from_dicts(
    table: Definition, rows: list[Mapping[str, Any]], zone: str
) -> tuple[dict[str, pa.Array], dict[str, Flags]]:
    names = list(dict.fromkeys(chain.from_iterable(rows)))
    alike = sum(map(len, rows)) == len(rows) * len(names)
    arrays = {}
    omitted: dict[str, Flags] = {}
    for name, column in zip(names, _columns(table, names), strict=True):
        arrays[column.name] = from_python([row.get(name) for row in rows], column, zone)
        if not alike:
            missing = np.array([name not in row for row in rows])
            omitted |= {column.name: missing} if missing.any() else {}
    return arrays, omitted


def _assemble(
    plan: Plan,
    arrays: dict[str, pa.Array],
    omitted: dict[str, Flags],
    size: int,
    source: str | None,
) -> Records:
    table, texts = plan.table, arrays.pop(CHANGE_TYPE, None)
    for column in table.columns if len(arrays) < len(table.columns) else ():
        if column.name not in arrays:
            arrays[column.name] = pa.nulls(size, column.type.arrow)
            omitted[column.name] = np.ones(size, np.bool_)
    for name in {*table.primary_key, *table.partition_key, *table.storage.bucket_key}:
        arrays[name] = one_nan(arrays[name])
    if CHANGE_TYPE in omitted:  # some dicts have one, and the others go without
        default = arrays[plan.rowkind_field] if plan.rowkind_field else "insert"
        texts = pc.if_else(omitted.pop(CHANGE_TYPE), default, texts)
    kinds = None if texts is None else parse_kinds(texts)
    columns = [arrays[column.name] for column in table.columns]
    return Records(pa.RecordBatch.from_arrays(columns, schema=table.schema), kinds, omitted, source)
