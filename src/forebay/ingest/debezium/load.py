"""Commits events a batch at a time.

Invariant: a batch and the source position after it are one commit, so whatever stops a load,
running it again applies exactly the events that are missing.
"""

from collections.abc import Iterator
from typing import IO, NamedTuple, Protocol

import pyarrow as pa

from forebay.catalog.cast import BadValueError
from forebay.catalog.definition import Definition
from forebay.errors import InvalidError
from forebay.ingest.debezium.events import Event, Parser
from forebay.ingest.debezium.lines import line_batches
from forebay.ingest.debezium.position import Position, order_of
from forebay.ingest.debezium.records import Translator
from forebay.ingest.debezium.rows import pack, unpack
from forebay.merge import compile_plan
from forebay.table.inputs import Bookmark


class Target(Protocol):
    """What a load needs of a table, local or remote."""

    @property
    def _definition(self) -> Definition: ...

    def lookup(self, keys: object) -> pa.Table: ...

    def _bookmark(self, name: str) -> str | None: ...

    def _write_up_to(self, bookmark: Bookmark, data: object, source: str | None) -> object: ...


class Counts(NamedTuple):
    applied: int
    skipped: int  # events that the table had had


def load_debezium(table: Target, stream: IO[bytes], name: str, source: str | None) -> Counts:
    """Apply events until the stream ends or one is refused. `name` is the stream's, for errors."""
    definition = table._definition
    if not definition.primary_key:
        raise InvalidError(
            f"table '{definition}' has no primary key, so it cannot follow change events. Load "
            "them into a table with the source table's key."
        )
    load = _Load(table, definition, source)
    try:
        for events in load.read(stream):
            load.apply(events)
    except InvalidError as error:
        problem = str(error)
        if isinstance(error, BadValueError):
            problem = "".join(problem.rsplit(f" (row {error.row + 1})", 1))
        raise InvalidError(
            f"{name}, line {load.line}: {problem} The events before this line are loaded."
        ) from None
    return load.counts


class _Load:
    def __init__(self, table: Target, definition: Definition, source: str | None) -> None:
        self._table, self._definition, self._source = table, definition, source
        self._translator = Translator(compile_plan(definition), table.lookup)
        self._origin: str | None = None
        self.counts = Counts(0, 0)
        self.line = 0  # where the last refusal arose

    def read(self, stream: IO[bytes]) -> Iterator[list[Event]]:
        """The events before a bad line come out before its error does."""
        parser, number = Parser(self._definition), 1
        events: list[Event] = []
        try:
            for lines in line_batches(stream):
                for line in lines:
                    if event := parser.parse(number, line):
                        self._check_origin(event)
                        events.append(event)
                    number += 1
                yield events
                events = []
        except (InvalidError, OSError) as error:
            yield events
            self.line = number
            if isinstance(error, OSError):
                raise InvalidError(f"it cannot be read: {error.strerror or error}.") from None
            raise

    def _check_origin(self, event: Event) -> None:
        if self._origin is None:
            self._origin = event.origin
        elif event.origin != self._origin:
            raise InvalidError(
                f"this event is from '{event.origin}', and those before it from '{self._origin}'. "
                "Give each source table a load of its own."
            )

    def apply(self, events: list[Event]) -> None:
        """A refused batch is halved until one event is to blame."""
        if not events:
            return
        try:
            applied = self._commit(events)
        except InvalidError:
            if len(events) == 1:
                self.line = events[0].line
                raise
            self.apply(events[: len(events) // 2])
            self.apply(events[len(events) // 2 :])
        else:
            skipped = len(events) - applied
            self.counts = Counts(self.counts.applied + applied, self.counts.skipped + skipped)

    def _commit(self, events: list[Event]) -> int:
        name = f"debezium:{self._origin}"
        old = self._table._bookmark(name)
        position = Position.from_text(old)
        news = [event for event in events if self._is_new(event, position)]
        if not news:
            return 0
        deleted = unpack(position.deleted) if position.deleted else None
        records, repeats, deleted = self._translator.translate(news, deleted)
        position.deleted = pack(self._definition, deleted) if deleted else None
        if records or position.text() != old:
            self._table._write_up_to(Bookmark(name, old, position.text()), records, self._source)
        return len(news) - repeats

    def _is_new(self, event: Event, position: Position) -> bool:
        if order := order_of(event.source):
            return position.advance(event, order)
        if self._translator.accumulating:
            raise InvalidError(
                "the event has no position of PostgreSQL or MySQL in `source`, so table "
                f"'{self._definition}' would aggregate it twice if it came again. Load it into a "
                "table that keeps the last row."
            )
        return True
