"""Writes one file to a table as one commit, which also records that the table has had it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, Protocol

from forebay.catalog.definition import Definition
from forebay.errors import InvalidError
from forebay.ingest.convert import Batch, Converter
from forebay.ingest.formats import open_reader
from forebay.ingest.names import Names
from forebay.ingest.options import FileOptions
from forebay.ingest.reader import BadLineError, Chunk, Reader
from forebay.ingest.rejects import Rejects
from forebay.ingest.remarks import Remarks
from forebay.ingest.source import Source
from forebay.ingest.spelling import Spelling, SurveyNeeded
from forebay.table.inputs import Bookmark


class Target(Protocol):
    """All that a load needs of a table."""

    @property
    def _definition(self) -> Definition: ...

    def _bookmark(self, name: str) -> str | None: ...

    def _write_up_to(self, bookmark: Bookmark, data: object, source: str | None) -> Any: ...


@dataclass
class Loaded:
    rows: int = 0
    rejected: int = 0
    notices: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Loader:
    table: Target
    options: FileOptions = field(default_factory=FileOptions)
    feed: str | None = None  # the write's `source`
    rejects: Rejects | None = None
    again: bool = False

    def load(
        self, source: Source, on_progress: Callable[[float], None] = lambda fraction: None
    ) -> Loaded | None:
        """None if the table has had this content."""
        definition = self.table._definition
        with located(source):
            reader = open_reader(source, Names(definition, self.options.ignore), self.options)
        with located(source, reader):
            name = f"file:{source.digest(reader.part)}"
            times = self.table._bookmark(name)
            if times and not self.again:
                return None
            bookmark = Bookmark(name, times, str(int(times or 0) + 1))
            spelling = Spelling(self.options, reader.expects_points)
            converter = Converter(definition, spelling, thorough=self.rejects is not None)

            def chunks() -> Iterator[Chunk]:
                for chunk in reader.chunks():
                    on_progress(source.fraction_read())
                    yield chunk
                source.check_unchanged()

            def commit() -> Loaded:
                loaded = Loaded(notices=list(reader.notices))
                batches = self._batches(source.name, chunks(), converter, loaded)
                with self.rejects.undone_if_refused() if self.rejects else nullcontext():
                    loaded.rows = self.table._write_up_to(bookmark, batches, self.feed).rows
                return loaded

            try:
                return commit()
            except SurveyNeeded:
                pass
            converter.survey(chunks())
            return commit()

    def _batches(
        self, name: str, chunks: Iterator[Chunk], converter: Converter, loaded: Loaded
    ) -> Iterator[Batch]:
        remarks = Remarks(converter.table)
        for chunk in chunks:
            batch, bad_rows = converter.convert(chunk)
            if bad_rows and not self.rejects:
                advice = "With --rejects FILE, the good rows are loaded."
                raise BadLineError(bad_rows[0].place.line, f"{bad_rows[0].problem} {advice}")
            if bad_rows and self.rejects:
                self.rejects.add(name, bad_rows)
                loaded.rejected += len(bad_rows)
            if len(batch):
                remarks.see(batch)
                yield batch
        loaded.notices += remarks.notices()


@contextmanager
def located(source: Source, reader: Reader | None = None) -> Iterator[None]:
    """Say where a refusal arose."""
    try:
        yield
    except InvalidError as error:
        unit = reader.UNIT if reader else Reader.UNIT
        where = f", {unit} {error.line}" if isinstance(error, BadLineError) else ""
        raise InvalidError(
            f"{source.name}{where}: {error} Nothing of this file was loaded."
        ) from None
