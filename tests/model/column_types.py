"""Column types, each with a few values chosen to collide and to sit on edges."""

from dataclasses import dataclass, field, replace
from datetime import UTC, date, datetime, time
from decimal import Decimal
from math import inf, nan

import numpy as np
import pandas as pd
import pyarrow as pa
from pyroaring import BitMap, BitMap64


@dataclass(frozen=True)
class Type:
    sql: str
    arrow: pa.DataType = field(repr=False)
    pool: tuple = field(repr=False)
    template: str | None = field(default=None, repr=False)  # None if values have no plain literal

    def literal(self, value):
        if value is None:
            return "NULL"
        text = value.hex() if isinstance(value, bytes) else str(value)
        return self.template.format(text.replace("'", "''"))


def integer(sql, bits):
    pool = (1, 2, 0, -1, 3, -7, 2 ** (bits - 1) - 1, -(2 ** (bits - 1)))
    return Type(sql, pa.type_for_alias(f"int{bits}"), pool, "{}")


def floating(sql, width):
    pool = (1.5, 0.0, -0.0, nan, -2.0, 0.1, 3e38, inf, -inf)
    return Type(sql, pa.from_numpy_dtype(width), tuple(float(width(value)) for value in pool))


def decimal(precision, scale):
    largest = "9" * (precision - scale) + "." + "9" * scale
    pool = tuple(map(Decimal, ("0.50", "2.00", "0.00", "-0.25", "3.00", "0.05", largest)))
    return Type(f"DECIMAL({precision}, {scale})", pa.decimal128(precision, scale), pool, "{}")


def timestamp(precision, unit, microsecond, zone=None):
    pool = (
        datetime(2024, 2, 29, 1, 2, 3, tzinfo=zone),
        datetime(2024, 2, 29, 1, 2, 4, microsecond, tzinfo=zone),
        datetime(1969, 12, 31, 23, 59, 59, microsecond, tzinfo=zone),
        datetime(1970, 1, 1, tzinfo=zone),
    )
    if zone:
        return Type(f"TIMESTAMP_LTZ({precision})", pa.timestamp(unit, "UTC"), pool)
    return Type(f"TIMESTAMP({precision})", pa.timestamp(unit), pool, "TIMESTAMP '{}'")


def array(element):
    a, b, c, d = element.pool[:4]
    pool = ([a], [b, a], [], [a, a, c], [None, b], [d, c, b])
    return Type(f"ARRAY<{element.sql}>", pa.list_(element.arrow), pool)


def mapping(key, value):
    (a, b, c), (x, y, z) = key.pool[:3], value.pool[:3]
    pool = ([(a, x)], [(b, y), (a, z)], [], [(c, x), (b, None)])
    return Type(f"MAP<{key.sql}, {value.sql}>", pa.map_(key.arrow, value.arrow), pool)


def row(fields, pool):
    sql = ", ".join(f"{name} {type_.sql}" for name, type_ in fields.items())
    arrow = pa.struct({name: type_.arrow for name, type_ in fields.items()})
    rows = tuple(dict(zip(fields, values, strict=True)) for values in pool)
    return Type(f"ROW<{sql}>", arrow, rows)


def bitmaps(kind, highest):
    members = ([1], [1, 2], [], [70_000, highest], range(2, 12))
    return replace(BYTES, pool=tuple(kind(m).serialize() for m in members), template=None)


# U+FF5E and U+1F30A sort one way in UTF-8 and the other way in UTF-16.
TEXTS = ("a", "b", "", " ", "b,a", "c;a;;c", "\uff5e", "\U0001f30a", "../it's 100%=a/b")

BOOLEAN = Type("BOOLEAN", pa.bool_(), (False, True), "{}")
INT = integer("INT", 32)
BIGINT = integer("BIGINT", 64)
DOUBLE = floating("DOUBLE", np.float64)
FLOAT = floating("FLOAT", np.float32)
STRING = Type("STRING", pa.string(), TEXTS, "'{}'")
BYTES = Type("BYTES", pa.binary(), (b"a", b"", b"\x00", b"a\x00", b"\xff" * 9), "X'{}'")
DAYS = (date(2024, 2, 29), date(1969, 12, 31), date(1970, 1, 1), date(9999, 12, 31))
DATE = Type("DATE", pa.date32(), DAYS, "DATE '{}'")
NANOSECONDS = ("2024-02-29", "2024-02-29 00:00:00.000000001", "1969-12-31 23:59:59.999999999")

DECIMALS = [decimal(5, 2), decimal(18, 2), decimal(38, 4)]
NUMBERS = [INT, BIGINT, DOUBLE, FLOAT, integer("TINYINT", 8), integer("SMALLINT", 16), *DECIMALS]
TIMESTAMPS = [
    timestamp(0, "ms", 0),
    timestamp(3, "ms", 1_000),
    timestamp(6, "us", 1),
    Type("TIMESTAMP(9)", pa.timestamp("ns"), tuple(map(pd.Timestamp, NANOSECONDS))),
    timestamp(3, "ms", 1_000, UTC),
    timestamp(6, "us", 1, UTC),
]
ORDERED = [
    *NUMBERS,
    STRING,
    Type("VARCHAR(8)", pa.string(), ("a", "A", "a ", "12345678"), "'{}'"),
    Type("CHAR(2)", pa.string(), ("ab", "aB", "žl"), "'{}'"),
    DATE,
    Type("TIME", pa.time32("ms"), (time(0), time(12, 30), time(23, 59, 59)), "TIME '{}'"),
    Type("TIME(3)", pa.time32("ms"), (time(0), time(0, 0, 0, 1_000), time(23)), "TIME '{}'"),
    *TIMESTAMPS,
]
SCALARS = [
    *ORDERED,
    BOOLEAN,
    BYTES,
    Type("BINARY(2)", pa.binary(2), (b"ab", b"\x00\x00", b"\x80\x01"), "X'{}'"),
]

ITEM = row(
    {"sku": INT, "rev": INT, "note": STRING},
    [(1, 1, "a"), (2, 1, None), (1, 2, None), (1, None, "b"), (None, 1, "c"), (None, None, None)],
)
ITEMS = replace(array(ITEM), pool=(*array(ITEM).pool, list(ITEM.pool[3:])))
ARRAYS = [array(INT), array(STRING), array(DOUBLE), array(BYTES), array(array(DATE)), ITEMS]
MAPS = [mapping(STRING, INT), mapping(INT, array(STRING)), mapping(DATE, ITEM)]
ENVELOPE = row(
    {"tags": array(INT), "item": ITEM, "price": DECIMALS[0]},
    [([1], ITEM.pool[0], Decimal("0.50")), (None, None, None), ([], ITEM.pool[-1], None)],
)
NESTED = [*ARRAYS, *MAPS, ITEM, ENVELOPE]

BITMAP32 = bitmaps(BitMap, 2**32 - 1)
BITMAP64 = bitmaps(BitMap64, 2**40)
ROW_KIND = replace(STRING, pool=("+I", "+U", "-D", "-U", "+i", "+u", "-d", "X"))

# Sums and products of these stay in range in any order.
ROOMY_NUMBERS = [
    replace(BIGINT, pool=(1, 2, -1, 0, -2)),
    replace(DECIMALS[2], pool=DECIMALS[2].pool[:4]),
    DOUBLE,
    FLOAT,
]
