"""The bytes and the hash from which the lake formats derive a row's bucket."""

from libc.stdint cimport int32_t, int64_t, uint8_t, uint32_t, uint64_t
from libc.string cimport memcpy, memset

from forebay.kernels.packed cimport (
    is_long_decimal, is_long_timestamp, write_big_endian, write_millis,
)
from forebay.kernels.rows cimport (
    BYTES, FIXED_BYTES, LIST, STRUCT, Block, Node, Rows, Value,
    decimal_at, integer_at, is_valid, value_at,
)

import numpy as np
import pyarrow as pa

from forebay.kernels import TooLarge


def binary_rows(Rows rows not None):
    """Each row of scalars in Paimon's BinaryRow layout, as a binary array."""
    cdef int count = len(rows.starts), column
    cdef int64_t fixed = (count + 71) // 64 * 8 + 8 * count, room = fixed * rows.size, end = 0
    cdef const Node* node
    for column in range(count):
        node = rows.nodes + column
        if node.layout in (LIST, STRUCT):
            raise TypeError("the columns must be scalars")
        room += rows.size * (node.width + 8)
        if node.layout == BYTES and rows.size:
            room += node.offsets[node.offset + rows.size] - node.offsets[node.offset]
    if room >= 1 << 31:
        raise TooLarge

    cdef Block data = Block(room), offsets = Block((rows.size + 1) * sizeof(int32_t))
    cdef int64_t row, size
    with nogil:
        memset(data.data, 0, room)
        for row in range(rows.size):
            (<int32_t*>offsets.data)[row] = end
            size = fixed
            for column in range(count):
                size = write_field(
                    data.data + end, column, fixed - 8 * (count - column), size,
                    rows.nodes + column, row,
                )
            end += size
        (<int32_t*>offsets.data)[rows.size] = end
    return pa.Array.from_buffers(pa.binary(), rows.size, [None, offsets.buffer, data.buffer])


cdef inline int64_t write_field(
    uint8_t* out, int column, int64_t slot, int64_t size, const Node* node, int64_t row
) noexcept nogil:
    """Fill one 8-byte slot of a zeroed row that is `size` bytes so far. Return its new size."""
    cdef bint long_decimal = is_long_decimal(node), long_timestamp = is_long_timestamp(node)
    cdef int64_t reserved = 16 if long_decimal else 8 if long_timestamp else 0
    cdef uint64_t low = 0
    cdef Value value
    if not is_valid(node, row):
        out[(column + 8) >> 3] |= 1 << (column & 7)
        if not reserved:
            return size
    elif long_decimal:
        low = write_big_endian(out + size, decimal_at(node, row))
    elif long_timestamp:
        low = write_millis(out + size, integer_at(node, row), node.precision)
    else:
        value = value_at(node, row)
        if node.layout != BYTES and node.layout != FIXED_BYTES:
            memcpy(out + slot, value.start, min(value.size, 8))
            return size
        if value.size < 8:
            memcpy(out + slot, value.start, value.size)
            out[slot + 7] = 0x80 | value.size
            return size
        memcpy(out + size, value.start, value.size)
        low, reserved = value.size, (value.size + 7) // 8 * 8
    low |= <uint64_t>size << 32
    memcpy(out + slot, &low, 8)
    return size + reserved


def murmur3(Rows rows not None, int column, uint32_t seed):
    """The signed 32-bit MurmurHash3 (x86) of each scalar's bytes."""
    cdef const Node* node = rows.nodes + rows.node_of(column)
    if node.layout in (LIST, STRUCT):
        raise TypeError("the column must be a scalar")
    result = np.empty(rows.size, np.int32)
    cdef int32_t[::1] hashes = result
    cdef int64_t row
    with nogil:
        for row in range(rows.size):
            hashes[row] = <int32_t>murmur(value_at(node, row), seed)
    return result


cdef inline uint32_t murmur(Value value, uint32_t hash) noexcept nogil:
    cdef uint32_t word
    cdef int64_t whole = value.size // 4, i
    for i in range(whole):
        memcpy(&word, value.start + 4 * i, 4)
        hash = rotate(hash ^ scramble(word), 13) * 5U + 0xE6546B64U
    word = 0
    for i in range(value.size & 3):
        word |= <uint32_t>value.start[4 * whole + i] << (8 * i)
    hash ^= scramble(word) ^ <uint32_t>value.size
    hash = (hash ^ (hash >> 16)) * 0x85EBCA6BU
    hash = (hash ^ (hash >> 13)) * 0xC2B2AE35U
    return hash ^ (hash >> 16)


cdef inline uint32_t scramble(uint32_t word) noexcept nogil:
    return rotate(word * 0xCC9E2D51U, 15) * 0x1B873593U


cdef inline uint32_t rotate(uint32_t word, int bits) noexcept nogil:
    return word << bits | word >> (32 - bits)
