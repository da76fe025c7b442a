"""What the readers of all file formats share."""

from collections.abc import Iterator, Sequence
from typing import IO, Any, Protocol, TypeAlias

import pyarrow as pa

from forebay.catalog.definition import CHANGE_TYPE, Definition
from forebay.catalog.types import DataType, Field
from forebay.errors import InvalidError

Batch: TypeAlias = pa.RecordBatch | list[dict[str, Any]]

_CHANGE_TYPE = Field(CHANGE_TYPE, DataType("STRING"))


class Reader(Protocol):
    """A file format. Both methods take a stream that stands at the start of the file."""

    def batches(self, stream: IO[bytes]) -> Iterator[Batch]:
        """The rows, as a write takes them. The write converts them to the columns' types."""

    def locate(self, stream: IO[bytes], row: int) -> str:
        """Where a row, counted from 0, stands in the file. Only a failed load pays for this."""


class BadLineError(InvalidError):
    def __init__(self, line: int, problem: str) -> None:
        super().__init__(problem)
        self.line = line


def match_columns(names: Sequence[str], table: Definition) -> list[Field]:
    """The columns that a file names, in any case and with any spaces around them."""
    declared = {name.lower() for name in table.schema.names}
    columns: dict[str, Field] = {}
    for given in names:
        name = given if given.lower() in declared else given.strip()
        column = _CHANGE_TYPE if name.lower() == CHANGE_TYPE else table.column(name)
        if column.name in columns:
            raise InvalidError(f"column '{column.name}' is named twice. Remove one of the two.")
        columns[column.name] = column
    return list(columns.values())
