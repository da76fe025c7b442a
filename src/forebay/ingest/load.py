"""Writes one file to a table, and says where in the file a refusal arose."""

import codecs
import os
import stat
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, TypeVar

from forebay.catalog.cast import BadValueError
from forebay.catalog.definition import Definition
from forebay.errors import InvalidError
from forebay.ingest.archives import DAMAGE, unpacked
from forebay.ingest.csv_file import CsvReader
from forebay.ingest.json_file import JsonLinesReader
from forebay.ingest.parquet_file import ParquetReader
from forebay.ingest.reader import BadLineError, Batch, Reader

T = TypeVar("T")

_BY_SUFFIX: dict[str, Callable[[Definition], Reader]] = {
    ".csv": CsvReader,
    ".json": JsonLinesReader,
    ".jsonl": JsonLinesReader,
    ".ndjson": JsonLinesReader,
    ".parquet": ParquetReader,
}


def check_file(path: Path) -> None:
    """Refuse what cannot be opened, or cannot be read a second time to find a bad row's line."""
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            raise InvalidError(f"{path} is a folder, pipe or device. Name a file.")
        path.open("rb").close()
    except OSError as error:
        raise InvalidError(f"cannot read {path}: {error.strerror}.") from None


def load_file(
    path: Path,
    table: Definition,
    write: Callable[[Iterator[Batch]], T],
    on_progress: Callable[[float], None] = lambda fraction: None,
) -> T:
    """Call `write` once, with all of the file's rows, and return what it returns."""
    check_file(path)
    with path.open("rb") as file:
        source = _Source(path, file, table)
        try:
            return write(source.batches(on_progress))
        except InvalidError as error:
            raise InvalidError(
                f"{source.explain(error)} Nothing of this file was loaded."
            ) from None


class _Source:
    def __init__(self, path: Path, file: IO[bytes], table: Definition) -> None:
        self._path, self._file, self._table = path, file, table

    def batches(self, on_progress: Callable[[float], None]) -> Iterator[Batch]:
        size = os.fstat(self._file.fileno()).st_size
        try:
            with unpacked(self._file, self._path.name) as (stream, name):
                for batch in self._reader(stream, name).batches(stream):
                    on_progress(self._file.tell() / size)
                    yield batch
        except DAMAGE as error:
            raise InvalidError(f"the archive is damaged or cut short ({error}).") from None
        except UnicodeError:
            raise InvalidError("its UTF-16 text is damaged. Save the file as UTF-8.") from None
        except OSError as error:
            raise InvalidError(f"it cannot be read: {error.strerror or error}.") from None

    def explain(self, error: InvalidError) -> str:
        if isinstance(error, BadLineError):
            return f"{self._path}, line {error.line}: {error}"
        if not isinstance(error, BadValueError):
            return f"{self._path}: {error}"
        with self._path.open("rb") as file, unpacked(file, self._path.name) as (stream, name):
            place = self._reader(stream, name).locate(stream, error.row)
        before, _, after = str(error).rpartition(f" (row {error.row + 1})")
        return f"{self._path}, {place}: {before}{after}"

    def _reader(self, stream: IO[bytes], name: str) -> Reader:
        reader = _BY_SUFFIX.get(Path(name).suffix.lower()) or _by_content(stream)
        return reader(self._table)


def _by_content(stream: IO[bytes]) -> Callable[[Definition], Reader]:
    start = stream.read(1024).removeprefix(codecs.BOM_UTF8).lstrip()
    stream.seek(0)
    if start.startswith(b"PAR1"):
        return ParquetReader
    return JsonLinesReader if start.startswith((b"{", b"[")) else CsvReader
