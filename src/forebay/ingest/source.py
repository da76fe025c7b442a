"""A file to load, which is read more than once: for its digest, its layout and its rows."""

import hashlib
import os
import shutil
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from forebay.errors import InvalidError
from forebay.ingest.archives import DAMAGE, unpacked


class Source:
    """One pass at a time, since all share the file's position."""

    def __init__(self, name: str, file: IO[bytes]) -> None:
        self.name, self._descriptor = name, file.fileno()
        self._version = self._size_and_time()

    @contextmanager
    def open(self) -> Iterator[tuple[IO[bytes], str]]:
        """The unpacked content from its start, and its own file name."""
        try:
            with (
                open(self._descriptor, "rb", closefd=False) as file,
                unpacked(file, self.name) as content,
            ):
                yield content
        except DAMAGE as error:
            raise InvalidError(f"the archive is damaged or cut short ({error}).") from None
        except OSError as error:
            raise InvalidError(f"it cannot be read: {error.strerror or error}.") from None

    def digest(self, part: str) -> str:
        """Stands for the content, whatever its name and however it is packed."""
        digest = hashlib.sha256(part.encode())
        with self.open() as (stream, _):
            while data := stream.read(1 << 20):
                digest.update(data)
        return digest.hexdigest()[:32]

    def fraction_read(self) -> float:
        return os.lseek(self._descriptor, 0, os.SEEK_CUR) / max(self._version[0], 1)

    def check_unchanged(self) -> None:
        if self._size_and_time() != self._version:
            raise InvalidError("it changed while it was read. Load it once it is complete.")

    def _size_and_time(self) -> tuple[int, int]:
        status = os.fstat(self._descriptor)
        return status.st_size, status.st_mtime_ns


def check_file(path: Path) -> None:
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            raise InvalidError(
                f"{path} is a folder, pipe or device. Name a file, or - for standard input."
            )
        path.open("rb").close()
    except OSError as error:
        raise InvalidError(f"cannot read {path}: {error.strerror}.") from None


@contextmanager
def open_source(path: Path) -> Iterator[Source]:
    check_file(path)
    with path.open("rb") as file:
        yield Source(str(path), file)


@contextmanager
def spooled(name: str, stream: IO[bytes]) -> Iterator[Source]:
    """Copy what can be read only once to a temporary file."""
    with tempfile.TemporaryFile() as file:
        shutil.copyfileobj(stream, file)
        file.flush()
        yield Source(name, file)
