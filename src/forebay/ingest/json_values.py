"""Values that text has no spelling for: nested ones are JSON, and bytes are hexadecimal."""

import json
from typing import Any

import pyarrow as pa

from forebay.catalog import types
from forebay.catalog.cast import BadValueError
from forebay.catalog.types import DataType, Field
from forebay.catalog.values import from_python
from forebay.ingest.reader import Exact


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        names = [name for name, _ in pairs]
        raise ValueError(f"the key '{max(members, key=names.count)}' stands twice")
    return members


# Fractions stay text until their column is known, so that a DECIMAL keeps all its digits.
_DECODER = json.JSONDecoder(object_pairs_hook=_object, parse_float=Exact)


def parse(text: str) -> Any:
    """Raises ValueError with a text for the user."""
    try:
        return _DECODER.decode(text)
    except json.JSONDecodeError as error:
        raise ValueError(f"{error.msg.removesuffix(' at')} at character {error.pos + 1}") from None
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def has_bytes(data_type: DataType) -> bool:
    return data_type.root in types.BINARIES or any(has_bytes(f.type) for f in data_type.fields)


def with_bytes(value: Any, data_type: DataType) -> Any:
    """Decode the bytes within a JSON value. What has the wrong shape is left for the cast."""
    parts = [field.type for field in data_type.fields]
    match data_type.root, value:
        case "BINARY" | "BYTES", str():
            try:
                return bytes.fromhex(value)
            except ValueError:
                raise ValueError("bytes are written in hexadecimal") from None
        case "ARRAY", list():
            return [with_bytes(element, parts[0]) for element in value]
        case "MAP", dict():
            return with_bytes([list(entry) for entry in value.items()], data_type)
        case "MAP", list():
            return [with_bytes(entry, DataType("ROW", fields=data_type.fields)) for entry in value]
        case "ROW", list() if len(value) == len(parts):
            return [with_bytes(*each) for each in zip(value, parts, strict=True)]
        case "ROW", dict():
            known = {field.name.lower(): field.type for field in data_type.fields}
            return {
                name: with_bytes(part, known[name.lower()]) if name.lower() in known else part
                for name, part in value.items()
            }
    return value


def from_cells(cells: list[Any], column: Field) -> pa.Array:
    """Text for a nested column is parsed as JSON."""
    values = []
    nested = column.type.root in types.NESTED
    for row, cell in enumerate(cells):
        is_json = nested and isinstance(cell, str)
        try:
            values.append(with_bytes(parse(cell) if is_json else cell, column.type))
        except ValueError as error:
            reason = f": as JSON, {error}" if is_json else f": {error}"
            raise BadValueError(column, row, cell, reason) from None
    return from_python(values, column)
