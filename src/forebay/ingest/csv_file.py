"""Reads CSV as text columns.

Arrow parses the cells, but it forgives stray quotes: one that is never closed would swallow the
rows after it. So the text is first cut into whole, well-quoted rows here, which also tells the
line on which each row starts.
"""

import re
from collections.abc import Iterator
from functools import reduce
from itertools import chain, islice
from typing import IO

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from forebay.catalog import types
from forebay.catalog.cast import BadValueError
from forebay.catalog.definition import Definition
from forebay.catalog.types import Field
from forebay.errors import InvalidError
from forebay.ingest import json_values
from forebay.ingest.reader import BadLineError, Batch, match_columns
from forebay.ingest.text import MAX_ROW_SIZE, Block, read_blocks

_QUOTED_CELL = r'(?<![^,\r\n])"(?:[^"]++|"")*+"(?=[,\r\n])'
_INNER_QUOTE = r'(?<=[^,\r\n])"'  # as in: 12" pipe
_CELLS = rf'(?:[^"\r\n]++|{_QUOTED_CELL}|{_INNER_QUOTE})*+'
_ROW = re.compile(rf"({_CELLS})(?:\r\n?+|\n)")
_ROWS = re.compile(rf"(?:{_CELLS}[\r\n])*+")
_PADDING = re.compile(rf'({_QUOTED_CELL})|(?<=,) +("(?:[^"]++|"")*+")?')
_NULLS = ("", "NA")
_OTHER_SEPARATORS = {";": "semicolons", "\t": "tabs", "|": "bars"}


class CsvReader:
    def __init__(self, table: Definition) -> None:
        self._table = table

    def batches(self, stream: IO[bytes]) -> Iterator[Batch]:
        columns, blocks = self._split_header(stream)
        rows = 0
        for block in blocks:
            cells = _parse(block, len(columns))
            arrays = [_values(*each, rows) for each in zip(cells, columns, strict=True)]
            yield pa.record_batch(arrays, [column.name for column in columns])
            rows += len(cells[0])

    def locate(self, stream: IO[bytes], row: int) -> str:
        columns, blocks = self._split_header(stream)
        starts = (
            (block, found.start()) for block in blocks for found in _rows(block, len(columns))
        )
        block, offset = next(islice(starts, row, None))
        return f"line {block.line_at(offset)}"

    def _split_header(self, stream: IO[bytes]) -> tuple[list[Field], Iterator[Block]]:
        blocks = _whole_rows(read_blocks(stream))
        for block in blocks:
            if header := next((row for row in _ROW.finditer(block.text) if row[1].strip()), None):
                is_padded = header[0].count(", ") == header[0].count(",") > 0
                try:
                    columns = self._columns(_unpadded(header[0]))
                except InvalidError as error:
                    raise BadLineError(block.line_at(header.start()), str(error)) from None
                rest = block.after(header.end())
                blocks = chain([rest] if rest.text else [], blocks)
                if is_padded:
                    blocks = _whole_rows(Block(line, _unpadded(text)) for line, text in blocks)
                return columns, blocks
        raise InvalidError("the file is empty. A CSV file starts with a line of column names.")

    def _columns(self, header: str) -> list[Field]:
        names = _cells(header)
        if len(names) == 1 and names[0] not in self._table.schema.names:
            _refuse_other_separators(header)
        for number, name in enumerate(names, 1):
            if not name.strip():
                raise InvalidError(f"column {number} has no name. Name it or remove it.")
        try:
            return match_columns(names, self._table)
        except InvalidError as error:
            raise InvalidError(f"{error} The first line must name the columns.") from None


def _refuse_other_separators(header: str) -> None:
    for separator, name in _OTHER_SEPARATORS.items():
        if separator in header:
            raise InvalidError(f"the cells are separated by {name}. Save the file with commas.")


def _unpadded(text: str) -> str:
    """Drop the spaces after the commas between cells."""
    return _PADDING.sub(r"\1\2", text)


def _whole_rows(blocks: Iterator[Block]) -> Iterator[Block]:
    """Move the cuts between blocks out of quoted cells."""
    rest = Block(1, "")
    for block in blocks:
        if not rest.text and '"' not in block.text:
            yield block
            continue
        if rest.text:
            block = Block(rest.line, rest.text + block.text)
        rows = _ROWS.match(block.text)
        assert rows, "the pattern matches empty text too"
        if rows.end():
            yield Block(block.line, rows[0])
        rest = block.after(rows.end())
        if len(rest.text) > MAX_ROW_SIZE:
            break
    if rest.text:
        _refuse_other_separators(rest.text.splitlines()[0] if rest.line == 1 else "")
        raise BadLineError(
            rest.line,
            "a quoted cell is never closed, or goes on after its closing quote. "
            'Write a quote within quotes as "".',
        )


def _rows(block: Block, width: int) -> Iterator[re.Match[str]]:
    """An empty line or a row of empty cells does not count, unless rows have only one cell."""
    empty = ("", "," * (width - 1)) if width > 1 else ()
    return (row for row in _ROW.finditer(block.text) if row[1] not in empty)


def _cells(row: str) -> list[str]:
    data = row.encode()
    options = csv.ReadOptions(use_threads=False, block_size=len(data) + 1)
    parsing = csv.ParseOptions(newlines_in_values=True)
    return list(csv.read_csv(pa.BufferReader(data), options, parsing).column_names)


def _parse(block: Block, width: int) -> list[pa.Array]:
    names = [str(number) for number in range(width)]
    data = f"{','.join(names)}\n{block.text}".encode()
    try:
        cells = csv.read_csv(
            pa.BufferReader(data),
            csv.ReadOptions(use_threads=False, block_size=len(data) + 1),
            csv.ParseOptions(newlines_in_values=True, ignore_empty_lines=width > 1),
            csv.ConvertOptions(
                column_types=dict.fromkeys(names, pa.string()),
                null_values=[""],
                strings_can_be_null=True,
                quoted_strings_can_be_null=False,
            ),
        )
    except pa.ArrowInvalid:
        _check_widths(block, width)
        raise
    if width > 1 and all(column.null_count for column in cells.columns):
        cells = cells.filter(reduce(pc.or_, map(pc.is_valid, cells.columns)))
    return [column.combine_chunks() for column in cells.columns]


def _check_widths(block: Block, width: int) -> None:
    for row in _rows(block, width):
        count = re.sub(_QUOTED_CELL, "", row[0]).count(",") + 1
        if count != width:
            advice = "Quote cells that hold a comma." if count > width else "Complete the row."
            problem = f"the header has {width} cells, but this row has {count}. {advice}"
            raise BadLineError(block.line_at(row.start()), problem)


def _values(cells: pa.Array, column: Field, first_row: int) -> pa.Array:
    if column.type.root in types.TEXTS:
        return cells
    is_null = pc.is_in(pc.ascii_trim_whitespace(cells), pa.array(_NULLS))
    if is_null.true_count:
        cells = pc.if_else(is_null, None, cells)
    if column.type.root not in types.NESTED | types.BINARIES:
        return cells
    try:
        return json_values.from_cells(cells.to_pylist(), column)
    except BadValueError as error:
        error.row += first_row
        raise
