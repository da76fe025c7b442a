"""Fluss's compacted rows, in plain Python. Values are those that `samples.draw` gives."""

import struct

import pyarrow as pa

from .samples import BYTES, stored_bytes


def varint(number, bits=64):
    number &= (1 << bits) - 1
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def null_bits(values, size):
    return sum((value is None) << at for at, value in enumerate(values)).to_bytes(size, "little")


def is_long_decimal(kind):
    return pa.types.is_decimal(kind) and kind.precision > 18


def millis_and_nanos(ticks, kind):
    """None unless the type is finer than milliseconds."""
    if pa.types.is_timestamp(kind) and kind.unit != "ms":
        return divmod(ticks * {"us": 1000, "ns": 1}[kind.unit], 10**6)
    return None


def row(values, kinds):
    return null_bits(values, (len(kinds) + 7) // 8) + fields(values, kinds)


def fields(values, kinds):
    return b"".join(field(v, kind) for v, kind in zip(values, kinds, strict=True) if v is not None)


def field(value, kind):
    if parts := millis_and_nanos(value, kind):
        return b"".join(map(varint, parts))
    data = body(value, kind)
    if kind in BYTES or pa.types.is_nested(kind) or is_long_decimal(kind):
        return varint(len(data)) + data
    if pa.types.is_floating(kind) or len(data) < 4:
        return data
    return varint(int.from_bytes(data[:8], "little"))


def body(value, kind):
    if pa.types.is_map(kind):
        keys = array([key for key, _ in value], kind.key_type)
        return struct.pack("<i", len(keys)) + keys + array([v for _, v in value], kind.item_type)
    if pa.types.is_list(kind):
        return array(value, kind.value_type)
    if pa.types.is_struct(kind):
        return row(list(value.values()), [each.type for each in kind])
    data = stored_bytes(value, kind)
    if is_long_decimal(kind):
        number = int.from_bytes(data, "little", signed=True)
        return number.to_bytes(max(number, ~number).bit_length() // 8 + 1, "big", signed=True)
    return data


def padded(data, multiple=8):
    return data + bytes(-len(data) % multiple)


def array(values, kind):
    has_length = kind in BYTES or pa.types.is_nested(kind) or is_long_decimal(kind)
    width = 8 if has_length else min(max(kind.bit_width // 8, 1), 8)
    head = struct.pack("<i", len(values)) + null_bits(values, (len(values) + 31) // 32 * 4)
    start, rest = len(padded(head + bytes(width * len(values)))), b""
    for value in values:
        if value is None:
            head += bytes(width)
        elif parts := millis_and_nanos(value, kind):
            head += struct.pack("<II", parts[1], start + len(rest))
            rest += struct.pack("<q", parts[0])
        elif not has_length:
            head += body(value, kind)[:width]
        elif len(data := body(value, kind)) < 8 and kind in BYTES:
            head += data.ljust(7, b"\0") + bytes([128 | len(data)])
        else:
            head += struct.pack("<II", len(data), start + len(rest))
            rest += padded(data, 16 if is_long_decimal(kind) else 8)
    return padded(head) + rest


def damaged(rng, data):
    """Cut short, made longer, or with a few bytes changed."""
    data, at = bytearray(data), rng.randrange(len(data))
    if rng.random() < 0.2:
        return bytes(data[:at] + rng.randbytes(rng.choice([0, 0, 20])))
    for at in rng.choices(range(len(data)), k=rng.randint(1, 3)):
        data[at] = rng.choice([0, 1, 0x7F, 0x80, 0xFF, rng.randrange(256)])
    return bytes(data)
