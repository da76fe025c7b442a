"""What the row layouts of Paimon and Fluss have in common, and a buffer that grows."""

from libc.stdint cimport int64_t, uint8_t
from libc.stdlib cimport realloc
from libc.string cimport memcpy

from forebay.kernels.rows cimport BOOLEAN, DECIMAL, FLOAT, INTEGER, Node, int128

cdef struct Vector:
    uint8_t* data
    int64_t size
    int64_t capacity


cdef inline bint reserve(Vector* vector, int64_t more, int64_t* budget) noexcept nogil:
    """Make room for `more` bytes. False if that would overdraw the budget."""
    if vector.size + more < vector.capacity:
        return True
    cdef int64_t needed = vector.size + more + 1 - vector.capacity
    cdef int64_t added = min(max(needed, vector.capacity, 256), budget[0])
    cdef void* data = realloc(vector.data, vector.capacity + added) if added >= needed else NULL
    if data == NULL:
        return False
    vector.data = <uint8_t*>data
    vector.capacity += added
    budget[0] -= added
    return True


cdef inline bint is_long_decimal(const Node* node) noexcept nogil:
    return node.layout == DECIMAL and node.precision > 18


cdef inline bint is_long_timestamp(const Node* node) noexcept nogil:
    return node.layout == INTEGER and node.precision > 3


cdef inline int slot_width(const Node* node) noexcept nogil:
    """The bytes that an element takes in the fixed part of an array."""
    if node.layout == BOOLEAN:
        return 1
    return node.width if node.layout == INTEGER or node.layout == FLOAT else 8


cdef inline int64_t array_header(int64_t count) noexcept nogil:
    """The bytes of an array's count and NULL bits."""
    return 4 + (count + 31) // 32 * 4


cdef inline int field_count(const Node* node) noexcept nogil:
    cdef int count = 0, at = 1
    while at < node.span:
        count, at = count + 1, at + node[at].span
    return count


cdef inline int write_big_endian(uint8_t* out, int128 value) noexcept nogil:
    """Write the shortest two's complement form, and return its length."""
    cdef int length = 1, at
    while length < 16 and value >> (8 * length - 1) != 0 and value >> (8 * length - 1) != -1:
        length += 1
    for at in range(length):
        out[at] = <uint8_t>(value >> (8 * (length - 1 - at)))
    return length


cdef inline int64_t write_millis(uint8_t* out, int64_t ticks, int precision) noexcept nogil:
    """Write the milliseconds, rounded down, and return the nanoseconds left over."""
    cdef int64_t per_milli = 1000 if precision == 6 else 1000000
    cdef int64_t millis = ticks // per_milli, rest = ticks % per_milli
    if rest < 0:
        millis, rest = millis - 1, rest + per_milli
    memcpy(out, &millis, 8)
    return rest * (1000000 // per_milli)
