"""Finds sorted rows among sorted rows, without reading those in between."""

from libc.stdint cimport int32_t, int64_t

from forebay.kernels.rows cimport LIST, STRUCT, Node, Rows, compare

import numpy as np


cdef struct Search:
    const Node* stored
    const Node* wanted
    int columns
    int64_t size


def equal_ranges(Rows stored not None, Rows wanted not None):
    """Where the stored rows that equal each wanted row start, and where they stop.

    Both must be in ascending order, and without NULL. `wanted` may lack the last columns.
    """
    types = wanted.schema.types
    if types != stored.schema.types[: len(types)]:
        raise TypeError("rows of another schema")
    cdef Search search = Search(stored.nodes, wanted.nodes, len(types), stored.size)
    cdef Py_ssize_t column, row
    for column in range(search.columns):
        if wanted.nodes[column].layout in (LIST, STRUCT):
            raise TypeError("a key column must be a scalar")
    results = np.empty(wanted.size, np.int32), np.empty(wanted.size, np.int32)
    cdef int32_t[::1] starts = results[0], stops = results[1]
    cdef int64_t start = 0
    with nogil:
        for row in range(wanted.size):
            starts[row] = start = gallop(&search, start, row, 0)
            stops[row] = gallop(&search, start, row, 1)
    return results


cdef inline int64_t gallop(const Search* search, int64_t low, int64_t row, int sign) noexcept nogil:
    """The first stored row from `low` on whose `order` against a wanted row is `sign` or more."""
    cdef int64_t high = low, step = 1, middle
    while high < search.size and order(search, high, row) < sign:
        low, high, step = high + 1, min(high + step, search.size), 2 * step
    while low < high:
        middle = (low + high) >> 1
        if order(search, middle, row) < sign:
            low = middle + 1
        else:
            high = middle
    return low


cdef inline int order(const Search* search, int64_t stored, int64_t wanted) noexcept nogil:
    cdef int column, sign
    for column in range(search.columns):
        sign = compare(search.stored + column, stored, search.wanted + column, wanted)
        if sign:
            return sign
    return 0
