"""Decodes a text file into blocks of whole lines."""

import io
from collections.abc import Iterator
from typing import IO, NamedTuple

from forebay.errors import InvalidError
from forebay.ingest.reader import BadLineError

BLOCK_SIZE = 4 << 20
MAX_ROW_SIZE = 64 << 20

_ADVICE = "Name its encoding with --encoding, or save the file as UTF-8."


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

    def lines(self) -> Iterator[str]:
        """Not `str.splitlines`, which also cuts at characters that a value may hold."""
        return io.StringIO(self.text, newline="")


def read_blocks(stream: IO[bytes], encoding: str) -> Iterator[Block]:
    """Lines end with LF, CRLF or CR, and stay as they are."""
    line = 1
    # Bad bytes become lone surrogates, which `_check_text` finds along with their line.
    with io.TextIOWrapper(stream, encoding, "surrogateescape", newline="") as decoded:
        try:
            while text := decoded.read(BLOCK_SIZE):
                last_line = decoded.readline(MAX_ROW_SIZE)
                text = (text.removeprefix("\ufeff") if line == 1 else text) + last_line
                block = Block(line, text if text.endswith(("\n", "\r")) else text + "\n")
                _check_text(block, encoding)
                line = block.line_at(len(block.text))
                if len(last_line) == MAX_ROW_SIZE:
                    problem = f"a line may hold up to {MAX_ROW_SIZE:,} characters."
                    raise BadLineError(line - 1, problem)
                yield block
        except UnicodeError:
            raise InvalidError(f"its {encoding.upper()} text is damaged. {_ADVICE}") from None


def _check_text(block: Block, encoding: str) -> None:
    problem = f"this is not {encoding.upper()} text. {_ADVICE}"
    if block.line == 1 and "\0" in block.text[:4]:
        raise BadLineError(1, problem)
    if not block.text.isascii():
        try:
            block.text.encode()
        except UnicodeEncodeError as error:
            raise BadLineError(block.line_at(error.start), problem) from None
