"""Makes an array of Python values that need no converting, without inspecting them twice."""

from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_GET_SIZE
from cpython.long cimport PyLong_AsLongLongAndOverflow
from cpython.unicode cimport PyUnicode_AsUTF8AndSize
from libc.stdint cimport INT32_MAX, int32_t, int64_t
from libc.string cimport memcpy, memset

from forebay.kernels.rows cimport Block

import pyarrow as pa

cdef dict PYTHON_TYPES = {
    pa.int32().id: int,
    pa.int64().id: int,
    pa.float64().id: float,
    pa.string().id: str,
    pa.binary().id: bytes,
}


def plain_array(values, arrow_type):
    """None unless each value is None, or exactly of the Python type that fits the Arrow type."""
    cdef object wanted = PYTHON_TYPES.get(arrow_type.id)
    if wanted is None:
        return None
    cdef tuple items = tuple(values)
    cdef Py_ssize_t size = len(items), nulls = 0, row
    cdef Block validity = Block(size // 8 + 1)
    memset(validity.data, 0, size // 8 + 1)
    for row in range(size):
        if items[row] is None:
            nulls += 1
        elif type(items[row]) is wanted:
            validity.data[row >> 3] |= 1 << (row & 7)
        else:
            return None
    try:
        buffers = (
            integers(items, arrow_type.bit_width == 64) if wanted is int
            else doubles(items) if wanted is float
            else strings(items)
        )
    except (OverflowError, UnicodeError):
        return None
    buffers.insert(0, validity.buffer if nulls else None)
    return pa.Array.from_buffers(arrow_type, size, buffers, nulls)


cdef list integers(tuple items, bint is_wide):
    cdef Block data = Block(len(items) * (8 if is_wide else 4))
    cdef int overflow = 0
    cdef int64_t value
    cdef Py_ssize_t row
    for row in range(len(items)):
        value = 0 if items[row] is None else PyLong_AsLongLongAndOverflow(items[row], &overflow)
        if overflow or not (is_wide or value == <int32_t>value):
            raise OverflowError
        if is_wide:
            (<int64_t*>data.data)[row] = value
        else:
            (<int32_t*>data.data)[row] = <int32_t>value
    return [data.buffer]


cdef list doubles(tuple items):
    cdef Block data = Block(len(items) * sizeof(double))
    cdef Py_ssize_t row
    for row in range(len(items)):
        (<double*>data.data)[row] = 0 if items[row] is None else <double>items[row]
    return [data.buffer]


cdef list strings(tuple items):
    cdef Block bounds = Block((len(items) + 1) * sizeof(int32_t))
    cdef int32_t* offsets = <int32_t*>bounds.data
    cdef Py_ssize_t row, size
    offsets[0] = 0
    for row in range(len(items)):
        bytes_of(items[row], &size)
        if size > INT32_MAX - offsets[row]:
            raise OverflowError
        offsets[row + 1] = offsets[row] + <int32_t>size
    cdef Block data = Block(offsets[len(items)])
    for row in range(len(items)):
        start = bytes_of(items[row], &size)
        memcpy(data.data + offsets[row], start, size)
    return [bounds.buffer, data.buffer]


cdef inline const char* bytes_of(value, Py_ssize_t* size) except NULL:
    if type(value) is str:
        return PyUnicode_AsUTF8AndSize(value, size)
    size[0] = 0 if value is None else PyBytes_GET_SIZE(value)
    return <const char*>"" if value is None else PyBytes_AS_STRING(value)
