"""Random input for the kernels, and ways to compare their output."""

import math
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest

from forebay.kernels import fold
from forebay.kernels.keys import Keys, hash_keys
from forebay.kernels.rows import Rows

INTEGERS = [pa.int8(), pa.int16(), pa.int32(), pa.int64()]
NUMBERS = [*INTEGERS, pa.float32(), pa.float64(), pa.decimal128(18, 2), pa.decimal128(38, 4)]
TIMES = [pa.time32("ms"), pa.timestamp("ms"), pa.timestamp("us", "UTC"), pa.timestamp("ns")]
BYTES = [pa.string(), pa.binary(), pa.binary(3), pa.binary(9)]
SCALARS = [pa.bool_(), *NUMBERS, pa.date32(), *TIMES, *BYTES]
NESTED = [
    pa.list_(pa.list_(pa.bool_())),
    pa.map_(pa.string(), pa.list_(pa.decimal128(20, 1))),
    pa.struct({"a": pa.struct({"b": pa.int16(), "c": pa.string()}), "d": pa.list_(pa.int8())}),
    pa.list_(pa.struct({"a": pa.map_(pa.int32(), pa.string()), "b": pa.bool_()})),
]
FLOATS = [0.0, -0.0, 1.5, -2.25, 4096.0, math.inf, -math.inf, math.nan]
every_scalar = pytest.mark.parametrize("kind", SCALARS, ids=str)
every_type = pytest.mark.parametrize("kind", SCALARS + NESTED, ids=str)
# A mask of 0 gives all keys one hash.
collisions = pytest.mark.parametrize("mask", [2**64 - 1, 3 << 62 | 1, 0], ids=hex)


def draw(rng, kind, nulls=0.2):
    """A value of an Arrow type. Dates and times are drawn as their ticks."""
    if rng.random() < nulls:
        return None
    if pa.types.is_map(kind):
        count = rng.randrange(3)
        return [(draw(rng, kind.key_type, 0), draw(rng, kind.item_type)) for _ in range(count)]
    if pa.types.is_list(kind):
        return [draw(rng, kind.value_type) for _ in range(rng.randrange(4))]
    if pa.types.is_struct(kind):
        return {field.name: draw(rng, field.type) for field in kind}
    if kind in BYTES:
        size = kind.byte_width if kind in BYTES[2:] else rng.randrange(20)
        text = "".join(rng.choices("a\0é", k=size))
        return text if kind == pa.string() else text.encode("latin-1")
    if pa.types.is_floating(kind):
        return rng.choice(FLOATS)
    if pa.types.is_decimal(kind):
        bound = 10 ** rng.randint(1, kind.precision)
        return Decimal(f"{rng.randrange(1 - bound, bound)}E-{kind.scale}")
    if pa.types.is_time(kind):
        return rng.randrange(86_400_000)
    bound = 1 << rng.randrange(kind.bit_width)
    return rng.random() < 0.5 if kind == pa.bool_() else rng.randrange(-bound, bound)


def batch(rng, kinds, rows):
    """The rows as a slice of longer arrays, so that no buffer starts at the first row."""
    skip = rng.randrange(12)
    padded = [[draw(rng, kind) for kind in kinds] for _ in range(skip)] + list(rows)
    columns = [pa.array([row[at] for row in padded], kind) for at, kind in enumerate(kinds)]
    return pa.record_batch(columns, [f"c{at}" for at in range(len(kinds))])[skip:]


def column(rng, kind, values):
    """The values as column 1, behind a nested column that shifts the kernels' node numbers."""
    return Rows(batch(rng, [NESTED[2], kind], [(None, value) for value in values]))


def assert_holds(array, values, kind):
    array.validate(full=True)
    expected = pa.array(values, kind)
    assert array.type == kind
    if pa.types.is_floating(kind):  # only the text tells NaN and -0.0 apart
        assert repr(array.to_pylist()) == repr(expected.to_pylist())
    else:
        assert array.equals(expected)


def ints(values):
    return np.array(values, np.int32)


def rank(value):
    """Sorts as Java does, with NULL lowest."""
    if isinstance(value, float):
        return (2,) if math.isnan(value) else (1, value, math.copysign(1, value))
    return (0,) if value is None else (1, value)


def keys_of(rng, kinds, rows, mask=2**64 - 1, key=(0, 1)):
    view = Rows(batch(rng, kinds, rows))
    return Keys(view, key, hash_keys(view, key, 1, 7) & np.uint64(mask))


def draw_keys(rng, kind, count):
    firsts = [draw(rng, kind) for _ in range(12)]
    return [(rng.choice(firsts), rng.choice(["", "x", None])) for _ in range(count)]


def stored_bytes(value, kind):
    if value is None or kind in BYTES:
        return value.encode() if isinstance(value, str) else value
    return pa.array([value], kind).buffers()[1].to_pybytes()[: max(kind.bit_width // 8, 1)]


KEYS, FIRST = 5, 6
ACTIONS = [fold.KEEP, *[fold.ADD] * 4, fold.ADD_LATE, fold.RETRACT, fold.CLEAR, fold.SET]


def draw_chain(rng, size):
    key_of = ints([rng.randrange(KEYS) for _ in range(size)])
    chain = fold.Chain(fold.link(key_of, KEYS, FIRST)[0], FIRST)
    return chain, np.array(rng.choices(ACTIONS, k=size), np.uint8)
