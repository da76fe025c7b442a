"""Decodes a text file into blocks of whole lines."""

import codecs
import io
from collections.abc import Iterator
from typing import IO, NamedTuple

from forebay.ingest.reader import BadLineError

BLOCK_SIZE = 4 << 20
MAX_ROW_SIZE = 64 << 20


class Block(NamedTuple):
    line: int  # of its start, counted from 1
    text: str  # ends with a line break

    def line_at(self, offset: int) -> int:
        breaks = self.text.count("\n", 0, offset)
        if "\r" in self.text:
            breaks += self.text.count("\r", 0, offset) - self.text.count("\r\n", 0, offset)
        return self.line + breaks

    def after(self, offset: int) -> "Block":
        return Block(self.line_at(offset), self.text[offset:])


def read_blocks(stream: IO[bytes]) -> Iterator[Block]:
    """Lines end with LF, CRLF or CR, and stay as they are."""
    line = 1
    # Bad bytes become lone surrogates, which `_check_text` finds along with their line.
    with io.TextIOWrapper(stream, _encoding(stream), "surrogateescape", newline="") as decoded:
        while text := decoded.read(BLOCK_SIZE):
            last_line = decoded.readline(MAX_ROW_SIZE)
            text += last_line
            block = Block(line, text if text.endswith(("\n", "\r")) else text + "\n")
            _check_text(block)
            line = block.line_at(len(block.text))
            if len(last_line) == MAX_ROW_SIZE:
                raise BadLineError(line - 1, f"a line may hold up to {MAX_ROW_SIZE:,} characters.")
            yield block


def _encoding(stream: IO[bytes]) -> str:
    mark = stream.read(2)
    stream.seek(0)
    return "utf-16" if mark in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig"


def _check_text(block: Block) -> None:
    try:
        block.text.encode()
    except UnicodeEncodeError as error:
        problem = "this is not UTF-8 text. Save the file as UTF-8."
        raise BadLineError(block.line_at(error.start), problem) from None
    if block.line == 1 and "\0" in block.text[:4]:
        raise BadLineError(1, "this is not UTF-8 text. Save the file as UTF-8.")
