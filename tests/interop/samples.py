"""Values of each column type, with the edges of its range and of its encodings."""

import math
from decimal import Decimal

import pyarrow as pa


def integers(kind):
    top = 2 ** (kind.bit_width - 1)
    return pa.array([0, 1, -1, 7, 100, -100, top - 1, -top], kind)


def decimals(precision, scale):
    top = 10**precision - 1
    unscaled = [0, 1, -1, 127, 128, -128, -129, top, -top]
    return pa.array([Decimal(f"{n}E-{scale}") for n in unscaled], pa.decimal128(precision, scale))


def timestamps(digits, unit, zone=None):
    second, stored = 10**digits, {"ms": 3, "us": 6, "ns": 9}[unit]
    recent = 1_767_323_040 * second  # on a whole minute
    ticks = [0, 1, -1, recent, recent + 5 * second, recent + second // 10 + 2 * second, recent - 1]
    ticks.append(-4_000_000_000 * second + 1)
    return pa.array([n * 10 ** (stored - digits) for n in ticks], pa.timestamp(unit, zone))


FLOATS = [0.0, 1.5, -1.5, 0.1, 1e10, -1e-5, 1234567.0, math.inf, -math.inf]
# U+FF5E and U+1F600 sort one way in UTF-8 and the other in UTF-16.
TEXTS = ["", "a", "A", "7 bytes", "8 bytes.", "žluť", "\uff5e", "😀", "x" * 40, "x" * 40 + "y"]
BYTES = [b"", b"\0", b"\x7f", b"\x80", b"\xff" * 7, b"\xff" * 8, b"a" * 40]

SCALARS = {
    "BOOLEAN": pa.array([False, True]),
    "TINYINT": integers(pa.int8()),
    "SMALLINT": integers(pa.int16()),
    "INT": integers(pa.int32()),
    "BIGINT": integers(pa.int64()),
    "FLOAT": pa.array(FLOATS, pa.float32()),
    "DOUBLE": pa.array(FLOATS),
    "DECIMAL(5, 2)": decimals(5, 2),
    "DECIMAL(18, 0)": decimals(18, 0),
    "DECIMAL(38, 10)": decimals(38, 10),
    "CHAR(3)": pa.array(["abc", "ABC", "a", "žšč", "a b"]),
    "STRING": pa.array(TEXTS),
    "BINARY(3)": pa.array([b"abc", b"\0\0\0", b"\x7f\0\1", b"\xff\xfe\xfd"], pa.binary(3)),
    "BYTES": pa.array(BYTES),
    "DATE": pa.array([0, -1, 20_455, 19_782, -719_162, 2_932_896], pa.date32()),
    "TIME(0)": pa.array([0, 1000, 60_000, 3_723_000, 86_399_000], pa.time32("ms")),
    "TIME(3)": pa.array([0, 1, 1120, 60_000, 86_399_999], pa.time32("ms")),
    "TIMESTAMP(0)": timestamps(0, "ms"),
    "TIMESTAMP(3)": timestamps(3, "ms"),
    "TIMESTAMP(6)": timestamps(6, "us"),
    "TIMESTAMP(9)": timestamps(9, "ns"),
    "TIMESTAMP_LTZ(3)": timestamps(3, "ms", "UTC"),
    "TIMESTAMP_LTZ(6)": timestamps(6, "us", "UTC"),
    "TIMESTAMP_LTZ(9)": timestamps(9, "ns", "UTC"),
}

_ITEM = pa.struct({"at": pa.timestamp("us"), "n": pa.map_(pa.int32(), pa.list_(pa.date32()))})
NESTED = {
    "ARRAY<INT>": pa.array([[], [1], [None, 2, 3]], pa.list_(pa.int32())),
    "MAP<STRING, DOUBLE>": pa.array(
        [[], [("a", 1.5)], [("", None), ("b", 2.0)]], pa.map_(pa.string(), pa.float64())
    ),
    "ROW<a BIGINT, b STRING>": pa.array([{"a": 1, "b": "x"}, {"a": None, "b": None}]),
    "ARRAY<ROW<`at` TIMESTAMP(6), n MAP<INT, ARRAY<DATE>>>>": pa.array(
        [[], [None], [(-1, [(1, [0, None]), (2, None)]), (None, None)]], pa.list_(_ITEM)
    ),
}

# Each of these needs escaping in a folder's name, or looks as if it did.
AWKWARD_TEXTS = pa.array(
    ["a/b", "a=b", "50%", "%2F", "a b", "a+b", "it's", 'q"#*:?\\', "{[^]}", "..", "tab\t", "žluť😀"]
)
BLANK_TEXTS = pa.array(["", " ", "__DEFAULT_PARTITION__", "a"])
ODD_FLOATS = pa.array([math.nan, -0.0, 0.0, 1.0, -1.0, math.inf])
