from libc.stdint cimport int32_t, uint64_t

from forebay.kernels.gather cimport Refs
from forebay.kernels.keys cimport KeyNodes, Keys
from forebay.kernels.rows cimport Node

cdef enum Outcome:
    ABSENT
    FOUND
    UNREAD  # its block has not been attached

# One key to look for, which is row 0 of `nodes`, and the row that has it.
cdef struct Point:
    const KeyNodes* key
    const Node* nodes
    uint64_t hash
    const Node* batch
    int32_t row


cdef class Index:
    cdef Keys shape

    cdef int check_stored(self, Keys keys) except -1
    cdef int check_probe(self, Keys keys, const int32_t[::1] probes, Refs refs) except -1
    cdef Outcome find_point(self, Point* point, int limit) noexcept
