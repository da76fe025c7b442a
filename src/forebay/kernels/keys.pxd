from libc.stdint cimport int32_t, int64_t, uint64_t

from forebay.kernels.rows cimport Node, Rows, equal

cdef enum:
    MAX_KEY_COLUMNS = 64

# Which nodes of a batch make up its key.
cdef struct KeyNodes:
    int count
    int nodes[MAX_KEY_COLUMNS]


cdef class Keys:
    cdef readonly Rows rows
    cdef readonly object hashes
    cdef readonly list types
    cdef const uint64_t* hash
    cdef KeyNodes key


cdef inline bint same_key(
    const KeyNodes* left_key, const Node* left, int64_t a,
    const KeyNodes* right_key, const Node* right, int64_t b,
) noexcept nogil:
    cdef int column
    for column in range(left_key.count):
        if not equal(left + left_key.nodes[column], a, right + right_key.nodes[column], b):
            return False
    return True


cdef inline uint64_t home_slot(uint64_t hash, uint64_t slots) noexcept nogil:
    """Tables are addressed by a hash's low half, which covers the whole key."""
    return ((hash & 0xFFFFFFFFULL) * slots) >> 32
