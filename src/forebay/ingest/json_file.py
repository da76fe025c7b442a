"""Reads JSON Lines. Each object's keys are its own column list."""

import io
from collections.abc import Iterator
from functools import lru_cache
from itertools import islice
from typing import IO, Any

from forebay.catalog.definition import Definition
from forebay.errors import InvalidError
from forebay.ingest import json_values
from forebay.ingest.reader import BadLineError, Batch, match_columns
from forebay.ingest.text import Block, read_blocks

_ADVICE = "Write one JSON object on each line."


class JsonLinesReader:
    def __init__(self, table: Definition) -> None:
        self._with_bytes = [each for each in table.columns if json_values.has_bytes(each.type)]

        @lru_cache(maxsize=1024)
        def column_names(keys: tuple[str, ...]) -> list[str]:
            return [column.name for column in match_columns(keys, table)]

        self._column_names = column_names

    def batches(self, stream: IO[bytes]) -> Iterator[Batch]:
        for block in read_blocks(stream):
            rows = []
            for number, line in _lines(block):
                try:
                    rows.append(self._row(line))
                except InvalidError as error:
                    raise BadLineError(number, str(error)) from None
            if rows:
                yield rows

    def locate(self, stream: IO[bytes], row: int) -> str:
        numbers = (number for block in read_blocks(stream) for number, _ in _lines(block))
        return f"line {next(islice(numbers, row, None))}"

    def _row(self, line: str) -> dict[str, Any]:
        try:
            members = json_values.parse(line)
        except ValueError as error:
            raise InvalidError(f"this is not valid JSON: {error}. {_ADVICE}") from None
        if not isinstance(members, dict):
            raise InvalidError(f"this is not a JSON object. {_ADVICE}")
        row = dict(zip(self._column_names(tuple(members)), members.values(), strict=True))
        for column in self._with_bytes:
            if column.name in row:
                try:
                    row[column.name] = json_values.with_bytes(row[column.name], column.type)
                except ValueError as error:
                    raise InvalidError(f"column '{column.name}': {error}.") from None
        return row


def _lines(block: Block) -> Iterator[tuple[int, str]]:
    """Not `str.splitlines`, which also cuts at characters that a JSON string may hold."""
    lines = enumerate(io.StringIO(block.text, newline=None), block.line)
    return ((number, line.rstrip()) for number, line in lines if not line.isspace())
