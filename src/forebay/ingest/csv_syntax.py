"""Cuts CSV text into whole, well-quoted rows.

Arrow parses the cells, but it forgives stray quotes: one that is never closed would swallow the
rows after it. Nor does it tell the line on which a row starts.
"""

import re
from collections.abc import Iterator

from forebay.ingest.reader import BadLineError, Place
from forebay.ingest.text import MAX_ROW_SIZE, Block

_QUOTED = r'"(?:[^"]++|"")*+"'


class Syntax:
    def __init__(self, delimiter: str) -> None:
        self._delimiter, mark = delimiter, re.escape(delimiter)
        quoted_cell = rf"(?<![^{mark}\r\n]){_QUOTED}(?![^{mark}\r\n])"
        inner_quote = rf'(?<=[^{mark}\r\n])"'  # as in: 12" pipe
        cells = rf'(?:[^"\r\n]++|{quoted_cell}|{inner_quote})*+'
        self._quoted_cell = re.compile(quoted_cell)
        self._row = re.compile(rf"({cells})(?:\r\n?+|\n)")
        self._rows = re.compile(rf"(?:{cells}[\r\n])*+")
        self._padding = re.compile(rf"({quoted_cell})|(?<={mark}) +({_QUOTED})?")

    def whole_rows(self, blocks: Iterator[Block]) -> Iterator[Block]:
        """Move the cuts between blocks out of quoted cells."""
        rest = Block(1, "")
        for block in blocks:
            if not rest.text and '"' not in block.text:
                yield block
                continue
            if rest.text:
                block = Block(rest.line, rest.text + block.text)
            rows = self._rows.match(block.text)
            assert rows, "the pattern matches empty text too"
            if rows.end():
                yield Block(block.line, rows[0])
            rest = block.after(rows.end())
            if len(rest.text) > MAX_ROW_SIZE:
                break
        if rest.text:
            raise BadLineError(
                rest.line,
                "a quoted cell is never closed, or goes on after its closing quote. "
                'Write a quote within quotes as "".',
            )

    def rows(self, block: Block) -> Iterator[Place]:
        line = block.line
        for row in self._row.finditer(block.text):
            yield Place(line, row[1])
            line = Block(line, row[0]).line_at(len(row[0]))

    def width(self, row: str) -> int:
        return self._quoted_cell.sub("", row).count(self._delimiter) + 1

    def unpadded(self, block: Block) -> Block:
        """Drop the spaces after the separators."""
        return Block(block.line, self._padding.sub(r"\1\2", block.text))
