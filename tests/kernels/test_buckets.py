import struct
from datetime import datetime
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest

from forebay.kernels.buckets import binary_rows, murmur3
from forebay.kernels.rows import Rows
from kernels.samples import BYTES, SCALARS, assert_holds, batch, column, draw, stored_bytes

ZERO = "0000000000000000"
MOMENT = datetime(2026, 1, 2, 3, 4, 5, 678901)
LONG_DECIMAL = pa.scalar(Decimal("-12.34"), pa.decimal128(20, 2))
PAIMON_ROWS = [  # as pypaimon computes them
    ([1], f"{ZERO} 0100000000000000", 1465514398),
    ([pa.scalar(-1, pa.int32())], f"{ZERO} ffffffff00000000", 1133687267),
    (["abc"], f"{ZERO} 6162630000000083", -101922419),
    (["abcdefgh"], f"{ZERO} 0800000010000000 6162636465666768", -843760178),
    (
        [7, "héllo wörld"],
        f"{ZERO} 0700000000000000 0d00000018000000 68c3a96c6c6f2077 c3b6726c64000000",
        497985300,
    ),
    (
        [pa.scalar(None, pa.string()), pa.scalar(5, pa.int32())],
        f"0001000000000000 {ZERO} 0500000000000000",
        1401948696,
    ),
    ([MOMENT], f"{ZERO} 88bf0d0010000000 2e8fa97c9b010000", 1653032685),
    ([LONG_DECIMAL], f"{ZERO} 0200000010000000 fb2e000000000000 {ZERO}", 809605724),
]


@pytest.mark.parametrize(("key", "row", "expected"), PAIMON_ROWS)
def test_binary_rows_and_their_hashes_are_those_of_paimon(key, row, expected):
    encoded = binary_rows(Rows(pa.record_batch({str(at): [v] for at, v in enumerate(key)})))
    assert encoded.to_pylist() == [bytes.fromhex(row)]
    assert murmur3(Rows(pa.record_batch({"row": encoded})), 0, 42).tolist() == [expected]


def plain_field(value, kind, offset):
    """A BinaryRow field's slot and variable part."""
    if pa.types.is_decimal(kind) and kind.precision > 18:
        number = int.from_bytes(stored_bytes(value, kind) or b"", "little", signed=True)
        size = 0 if value is None else max(number, ~number).bit_length() // 8 + 1
        data = number.to_bytes(size, "big", signed=True)
        return struct.pack("<II", size, offset), data.ljust(16, b"\0")
    if pa.types.is_timestamp(kind) and kind.unit != "ms":
        millis, nanos = divmod((value or 0) * {"us": 1000, "ns": 1}[kind.unit], 10**6)
        return struct.pack("<II", nanos, offset), struct.pack("<q", millis)
    data = stored_bytes(value, kind) or b""
    if value is None or kind not in BYTES:
        return data[:8].ljust(8, b"\0"), b""
    if len(data) < 8:
        return data.ljust(7, b"\0") + bytes([0x80 | len(data)]), b""
    return struct.pack("<II", len(data), offset), data + bytes(-len(data) % 8)


def plain_binary_row(row, kinds):
    nulls = sum(1 << at + 8 for at, value in enumerate(row) if value is None)
    header, slots, rest = nulls.to_bytes((len(row) + 71) // 64 * 8, "little"), b"", b""
    for value, kind in zip(row, kinds, strict=True):
        slot, data = plain_field(value, kind, len(header) + 8 * len(row) + len(rest))
        slots, rest = slots + slot, rest + data
    return header + slots + rest


@pytest.mark.parametrize("width", [1, 18, 56, 57, 130])
@pytest.mark.parametrize("size", [0, 25])
def test_binary_rows_lay_out_every_scalar_at_any_width(rng, width, size):
    kinds = (rng.sample(SCALARS, len(SCALARS)) * 8)[:width]
    rows = [[draw(rng, kind) for kind in kinds] for _ in range(size)]
    expected = [plain_binary_row(row, kinds) for row in rows]
    assert_holds(binary_rows(Rows(batch(rng, kinds, rows))), expected, pa.binary())


@pytest.mark.parametrize(
    ("value", "seed", "expected"),
    [
        (b"", 1, 0x514E28B7),
        (b"a", 0x9747B28C, 0x7FA09EA6),
        (b"ab", 0x9747B28C, 0x74875592),
        (b"abc", 0x9747B28C, 0xC84A62DD),
        (b"abcd", 0x9747B28C, 0xF0478627),
        ("iceberg", 0, 1210000089),
        (34, 0, 2017239379),
    ],
)
def test_murmur3_gives_the_known_hashes_for_every_tail_length(rng, value, seed, expected):
    hashes = murmur3(column(rng, pa.scalar(value).type, [value]), 1, seed)
    assert hashes.view(np.uint32).tolist() == [expected]
