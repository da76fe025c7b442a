"""Reads a line as a change event, and its images as rows of the table."""

import json
from collections.abc import Collection
from typing import Any, NamedTuple, TypeAlias

from forebay.catalog.cast import MISFITS, BadValueError, Misfit
from forebay.catalog.definition import Definition
from forebay.catalog.types import Field
from forebay.errors import InvalidError
from forebay.ingest.debezium.encodings import PLACEHOLDERS, Decoder, Fraction, Schema, decoder

Row: TypeAlias = dict[str, Any]

SNAPSHOT, CREATE, UPDATE, DELETE, TRUNCATE = "r", "c", "u", "d", "t"
UNCHANGED = object()  # stands in a row for the placeholder

_JSON = json.JSONDecoder(parse_float=Fraction)
_PAYLOAD = ',"payload":'
_BAD_SCHEMA = "its schema is not that of a Debezium change event."


class Columns:
    """Decodes the images of the events that share a schema."""

    def __init__(self, table: Definition, envelope: Any) -> None:
        self._table = table
        self._known: dict[str, tuple[Field, Decoder]] = {}
        try:
            images = [f for f in (envelope or {}).get("fields", ()) if f["field"] == "after"]
            self._schemas: dict[str, Schema] = {
                field["field"]: field for image in images for field in image["fields"]
            }
        except (AttributeError, KeyError, TypeError):
            raise InvalidError(_BAD_SCHEMA) from None

    def decode(self, image: Row, only: Collection[str] | None = None) -> Row:
        row = {}
        for name, value in image.items():
            column, decode = self._known.get(name) or self._learn(name)
            if only is not None and column.name not in only:
                continue
            try:
                if value is not None:
                    value = UNCHANGED if value in PLACEHOLDERS else decode(value)
            except (*MISFITS, RecursionError) as error:
                reason = f": {error}" if isinstance(error, Misfit) else ""
                raise BadValueError(column, 0, value, reason) from None
            row[column.name] = value
        if only is None and len(row) < len(image):
            self._table.resolve(image, "the event")
        return row

    def _learn(self, name: str) -> tuple[Field, Decoder]:
        try:
            column = self._table.column(name)
        except InvalidError as error:
            raise InvalidError(
                f"{error} Add it with ALTER TABLE, or name it in Debezium's column.exclude.list."
            ) from None
        try:
            self._known[name] = column, decoder(self._schemas.get(name, {}), column.type)
        except (AttributeError, KeyError, TypeError, ValueError):
            raise InvalidError(_BAD_SCHEMA) from None
        return self._known[name]


class Event(NamedTuple):
    line: int
    op: str
    before: Row
    after: Row
    source: Row
    columns: Columns

    @property
    def origin(self) -> str:
        """The connector and the table that it came from."""
        parts = map(self.source.get, ("name", "db", "schema", "table"))
        return ".".join(str(part) for part in parts if part)


class Parser:
    def __init__(self, table: Definition) -> None:
        self._table, self._bare = table, Columns(table, None)
        # A schema is most of its line, and the same for long stretches, so it is parsed once.
        self._head, self._schema, self._columns = "", None, self._bare

    def parse(self, number: int, line: bytes) -> Event | None:
        """None for a line that changes no row."""
        try:
            message, columns = self._open(line.decode().removeprefix("\ufeff").strip() or "null")
        except UnicodeError:
            raise InvalidError("it is not UTF-8 text.") from None
        except (ValueError, RecursionError) as error:
            problem = getattr(error, "msg", "too large or too deep")
            raise InvalidError(f"it is not JSON ({problem}). Give each event one line.") from None
        match message:
            case (
                {"op": "r" | "c" | "u", "after": dict()}
                | {"op": "d", "before": dict()}
                | {"op": "t"}
            ):
                before, after, source = (
                    message.get(n) or {} for n in ("before", "after", "source")
                )
                if type(before) is type(after) is type(source) is dict:
                    return Event(number, message["op"], before, after, source, columns)
            case {"op": "d"}:
                raise InvalidError(
                    "this delete does not say which row it removes. Give the source table a "
                    "primary key or a replica identity."
                )
            case None | {"op": "m"} | {"status": "BEGIN" | "END", "id": _}:
                return None  # a tombstone, a logical decoding message or a transaction's boundary
            case {"source": dict(), "ddl": _}:
                return None
            case {"ts_ms": int(), **others} if not others:  # a heartbeat
                return None
        raise InvalidError(
            "it is not a Debezium change event, which has an `op` of r, c, u, d or t, and its rows "
            "in `before` and `after`. Turn off any transform that flattens events."
        )

    def _open(self, text: str) -> tuple[Any, Columns]:
        if self._head and text.startswith(self._head):
            return _JSON.decode(f'{{"payload":{text[len(self._head) :]}')["payload"], self._columns
        message = _JSON.decode(text)
        if not (isinstance(message, dict) and "payload" in message and "op" not in message):
            return message, self._bare
        if (schema := message.get("schema")) != self._schema:
            self._schema, self._columns = schema, Columns(self._table, schema)
            head = f'{{"schema":{json.dumps(schema, separators=(",", ":"), ensure_ascii=False)}'
            self._head = head + _PAYLOAD
        return message["payload"], self._columns
