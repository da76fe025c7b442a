"""Turns Debezium's spellings of values into ones that a write converts exactly.

The event's schema says how a value is encoded. Without one, the column's type must settle it, and
a value that could mean two things is refused.
"""

import hashlib
import json
import re
import uuid
from base64 import b64decode, b64encode
from collections.abc import Callable
from datetime import datetime, timedelta
from decimal import Decimal
from functools import partial
from typing import Any, TypeAlias

from forebay.catalog import types
from forebay.catalog.cast import Misfit
from forebay.catalog.types import DataType

Decoder: TypeAlias = Callable[[Any], Any]
Schema: TypeAlias = dict[str, Any]  # Kafka Connect's, and empty where the event has none

_EPOCH = datetime(1970, 1, 1)
_MAX_SCALE = 16_383  # PostgreSQL's
_BASE64 = re.compile(r"(?:[A-Za-z0-9+/]{4})*(?:[A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?")
_ADD_SCHEMAS = "Have Debezium send schemas (schemas.enable=true)"


class Fraction(str):
    """A JSON number with a point or an exponent, as text so that it keeps its digits."""


def _placeholders(text: str) -> list[object]:
    """As text, bytes, an hstore, and an array of text, bytes, integers or UUIDs."""
    raw = text.encode()
    encoded = b64encode(raw).decode()
    named = uuid.UUID(bytes=hashlib.md5(raw, usedforsecurity=False).digest(), version=3)
    hstore = {text: text}
    as_json = json.dumps(hstore, separators=(",", ":"))
    return [text, encoded, hstore, as_json, [text], [encoded], list(raw), [str(named)]]


# What PostgreSQL's connector sends for a large value that an update did not change.
PLACEHOLDERS = _placeholders("__debezium_unavailable_value")


def decoder(schema: Schema, target: DataType) -> Decoder:
    """The decoder takes no NULL, and raises what `cast.MISFITS` lists."""
    if target.root in types.NESTED:
        return _nested(schema, target)
    if not schema:
        return _BY_TARGET.get(target.root, _same)
    name = schema.get("name")
    if name == "org.apache.kafka.connect.data.Decimal":
        return partial(_decimal, int(schema["parameters"]["scale"]))
    if name in _BY_NAME:
        return _BY_NAME[name]
    if schema["type"] == "bytes":
        return _bytes
    return _bytes_as_text if target.root in types.BINARIES else _same


def _same(value: Any) -> Any:
    return value


def _bytes(value: Any) -> bytes:
    try:
        return b64decode(value, validate=True)
    except (ValueError, TypeError):
        raise Misfit("bytes are written in base64") from None


def _bytes_as_text(value: Any) -> bytes:
    raise Misfit("its schema does not say bytes. Leave binary.handling.mode at bytes")


def _decimal(scale: int, value: Any) -> Any:
    if type(value) is not str:  # the converter's decimal.format is numeric
        return value
    if abs(scale) > _MAX_SCALE:
        raise Misfit("its scale is out of range")
    return format(Decimal(f"{int.from_bytes(_bytes(value), signed=True)}e{-scale}"), "f")


def _variable_scale(value: Any) -> Any:
    if not isinstance(value, dict) or value.keys() != {"scale", "value"}:
        raise Misfit("a decimal of variable scale has a scale and a value")
    return _decimal(int(value["scale"]), value["value"])


def _bare_number(value: Any) -> Any:
    if isinstance(value, dict):
        return _variable_scale(value)
    if type(value) is str and value not in ("", "Infinity") and _BASE64.fullmatch(value):
        raise Misfit(
            f"it may be a decimal in base64, whose scale only a schema tells. {_ADD_SCHEMAS}"
        )
    return value


def _timestamp(digits: int, ticks: int) -> str:
    seconds, fraction = divmod(ticks, 10**digits)
    try:
        return f"{_EPOCH + timedelta(seconds=seconds)}.{fraction:0{digits}}"
    except OverflowError:  # as PostgreSQL's infinity does
        raise Misfit("its year is not from 1 to 9999") from None


def _date(days: int) -> str:
    return _timestamp(3, days * 86_400_000)[:10]


def _time(digits: int, ticks: int) -> str:
    if not 0 <= ticks < 86_400 * 10**digits:
        raise Misfit("it is not a time of day")
    return _timestamp(digits, ticks)[11:]


def _local(text: Any) -> Any:
    """Debezium puts a Z after dates, times and timestamps that have no zone."""
    return text.removesuffix("Z") if isinstance(text, str) else text


def _bare_date(value: Any) -> Any:
    return _date(value) if type(value) is int else _local(value)


def _bare_instant(value: Any) -> Any:
    if type(value) is int:
        raise Misfit(
            f"only a schema tells whether it counts milli-, micro- or nanoseconds. {_ADD_SCHEMAS}, "
            "or set time.precision.mode=isostring"
        )
    return value


def _bare_local(value: Any) -> Any:
    return _local(_bare_instant(value))


def _nested(schema: Schema, target: DataType) -> Decoder:
    def part(of: Schema, data_type: DataType) -> Decoder:
        decode = decoder(of, data_type)
        return lambda value: None if value is None else decode(value)

    if target.root == "ROW":
        given = {field["field"].lower(): field for field in schema.get("fields", ())}
        parts = {f.name.lower(): part(given.get(f.name.lower(), {}), f.type) for f in target.fields}
    else:
        roles = ("items",) if target.root == "ARRAY" else ("keys", "values")
        pairs = zip(roles, target.fields, strict=True)
        parts = {role: part(schema.get(role, {}), field.type) for role, field in pairs}

    def decode(value: Any) -> Any:
        """What has the wrong shape is left for the write to refuse."""
        if isinstance(value, str):  # json, jsonb and hstore
            value = json.loads(value, parse_float=Fraction)
        match target.root, value:
            case "ARRAY", list():
                return list(map(parts["items"], value))
            case "MAP", dict() | list():
                entries = value.items() if isinstance(value, dict) else value
                return [(parts["keys"](key), parts["values"](each)) for key, each in entries]
            case "ROW", dict():
                return {name: parts.get(name.lower(), _same)(v) for name, v in value.items()}
        return value

    return decode


_BY_NAME: dict[object, Decoder] = {
    "io.debezium.data.VariableScaleDecimal": _variable_scale,
    "io.debezium.time.Date": _date,
    "io.debezium.time.Time": partial(_time, 3),
    "io.debezium.time.MicroTime": partial(_time, 6),
    "io.debezium.time.NanoTime": partial(_time, 9),
    "io.debezium.time.Timestamp": partial(_timestamp, 3),
    "io.debezium.time.MicroTimestamp": partial(_timestamp, 6),
    "io.debezium.time.NanoTimestamp": partial(_timestamp, 9),
    "io.debezium.time.IsoDate": _local,
    "io.debezium.time.IsoTime": _local,
    "io.debezium.time.IsoTimestamp": _local,
    "io.debezium.time.ZonedTime": _local,  # which is in UTC
    "org.apache.kafka.connect.data.Date": _date,
    "org.apache.kafka.connect.data.Time": partial(_time, 3),
    "org.apache.kafka.connect.data.Timestamp": partial(_timestamp, 3),
}
_BY_TARGET: dict[str, Decoder] = {
    **dict.fromkeys(types.NUMBERS, _bare_number),
    **dict.fromkeys(types.BINARIES, _bytes),
    "DATE": _bare_date,
    "TIME": _bare_local,
    "TIMESTAMP": _bare_local,
    "TIMESTAMP_LTZ": _bare_instant,
}
