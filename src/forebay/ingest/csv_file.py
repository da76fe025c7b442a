"""Reads CSV as text columns."""

import csv
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import reduce
from itertools import chain, compress, islice

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow.csv import ConvertOptions, ParseOptions, ReadOptions, read_csv

from forebay.ingest.csv_syntax import Syntax
from forebay.ingest.encodings import find_encoding
from forebay.ingest.header import SAMPLE_LINES, Header, Row, likely_header
from forebay.ingest.names import Names
from forebay.ingest.options import FileOptions
from forebay.ingest.reader import BadRow, Chunk, Place, Reader
from forebay.ingest.source import Source
from forebay.ingest.text import Block, read_blocks

_DELIMITERS = ",;\t|"
_SNIFFED_SIZE = 4096


class CsvReader(Reader):
    KIND = "CSV"
    OPTIONS = ("encoding", "delimiter", "header_line", "decimal", "date_order", "ignore")

    def __init__(self, source: Source, names: Names, options: FileOptions) -> None:
        super().__init__(source, names, options)
        self._encoding = options.encoding or find_encoding(source, self.notices)
        line = options.header_line
        with source.open() as (stream, _):
            every_line = chain.from_iterable(map(Block.lines, read_blocks(stream, self._encoding)))
            lines = list(islice(every_line, SAMPLE_LINES + (line or 0)))
        self._delimiter = options.delimiter or _find_delimiter(lines, names, line)
        self._header = Header(_sample(lines, self._delimiter), names, line)
        self._syntax = Syntax(self._delimiter)
        first = lines[self._header.line - 1]
        self._is_padded = first.count(f"{self._delimiter} ") == first.count(self._delimiter) > 0
        # In a file of one column, an empty line is how NULL is written.
        self._skips_empty_rows = self._header.width > 1 or any(
            map(names.is_required, self._header.columns)
        )
        self.expects_points = self._delimiter == ","
        self.notices += self._header.notices

    def chunks(self) -> Iterator[Chunk]:
        with self._source.open() as (stream, _):
            blocks = _from_line(read_blocks(stream, self._encoding), self._header.line)
            blocks = self._syntax.whole_rows(blocks)
            if self._is_padded:
                blocks = self._syntax.whole_rows(map(self._syntax.unpadded, blocks))
            first = next(blocks)
            header = next(self._syntax.rows(first)).text
            line_end = 2 if first.text.startswith("\r\n", len(header)) else 1
            yield from map(self._chunk, chain([first.after(len(header) + line_end)], blocks))

    def _chunk(self, block: Block) -> Chunk:
        unreadable = []
        try:
            cells = self._parse(block.text)
        except pa.ArrowInvalid:
            cells = self._parse("".join(f"{row.text}\n" for row in self._full_rows(block)))
            unreadable = list(self._ragged_rows(block))
        kept = None
        if self._skips_empty_rows and all(column.null_count for column in cells):
            kept = reduce(pc.or_, map(pc.is_valid, cells))
            cells = [column.filter(kept) for column in cells]

        def places() -> list[Place]:
            rows = self._full_rows(block)
            return list(rows if kept is None else compress(rows, kept.to_pylist()))

        return self._header.chunk(cells, places, unreadable)

    def _parse(self, text: str) -> list[pa.Array]:
        names = [str(number) for number in range(self._header.width)]
        data = f"{self._delimiter.join(names)}\n{text}".encode()
        cells = read_csv(
            pa.BufferReader(data),
            ReadOptions(use_threads=False, block_size=len(data) + 1),
            ParseOptions(
                delimiter=self._delimiter,
                newlines_in_values=True,
                ignore_empty_lines=len(names) > 1,
            ),
            ConvertOptions(
                check_utf8=False,
                column_types=dict.fromkeys(names, pa.string()),
                null_values=[""],
                strings_can_be_null=True,
                quoted_strings_can_be_null=False,
            ),
        )
        return [column.combine_chunks() for column in cells.columns]

    def _full_rows(self, block: Block) -> Iterator[Place]:
        rows = self._syntax.rows(block)
        return (row for row in rows if self._syntax.width(row.text) == self._header.width)

    def _ragged_rows(self, block: Block) -> Iterator[BadRow]:
        width = self._header.width
        for row in self._syntax.rows(block):
            count = self._syntax.width(row.text)
            if count != width and row.text.strip(f" \t{self._delimiter}"):
                quote = f"Quote cells that hold {self._delimiter!r}, or give --delimiter."
                advice = quote if count > width else "Complete the row."
                yield BadRow(
                    row, f"the header has {width} cells, but this row has {count}. {advice}"
                )


def _from_line(blocks: Iterator[Block], line: int) -> Iterator[Block]:
    for block in blocks:
        if block.line < line:
            block = block.after(sum(map(len, islice(block.lines(), line - block.line))))
        if block.text:
            yield block


def _sample(lines: Sequence[str], delimiter: str) -> list[Row]:
    rows, line = [], 1
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=delimiter != " ")
    with suppress(csv.Error):  # a very long cell ends the sample
        for cells in reader:
            rows.append(Row(line, cells))
            line = reader.line_num + 1
    return rows


def _find_delimiter(lines: Sequence[str], names: Names, line: int | None) -> str:
    """A title or decimal commas mislead the sniffer, so the header has the first word."""
    sniffed = None
    with suppress(csv.Error):
        sniffed = csv.Sniffer().sniff("".join(lines)[:_SNIFFED_SIZE], _DELIMITERS).delimiter

    def fitness(delimiter: str) -> tuple[int, int, bool]:
        rows = _sample(lines, delimiter)
        header = likely_header(rows, names, line)
        if header is None:
            return 0, 0, False
        width = len(header.cells)
        alike = sum(len(row.cells) == width > 1 for row in rows)
        return names.count_known(header.cells), alike, width > 1 and delimiter == sniffed

    return max(_DELIMITERS, key=fitness)
