"""Turns each record's row before and after into changelog entries."""

from libc.stdint cimport int8_t, int32_t, uint8_t

import numpy as np

# The change bytes of Fluss, and one more for a key that has merge state but no visible row.
cdef enum:
    _INSERT = 1, _UPDATE_BEFORE, _UPDATE_AFTER, _DELETE, _HIDDEN
INSERT, UPDATE_BEFORE, UPDATE_AFTER = _INSERT, _UPDATE_BEFORE, _UPDATE_AFTER
DELETE, HIDDEN = _DELETE, _HIDDEN


def list_changes(
    const int32_t[::1] records,
    const int32_t[::1] before,
    int32_t first,
    const uint8_t[::1] visible,
    bint before_images,
):
    """For `records`, in their order: each entry's kind, the version it shows, and its record."""
    cdef Py_ssize_t size = records.shape[0], count = 0, i
    kind_array = np.empty(2 * size, np.int8)
    version_array, record_array = np.empty(2 * size, np.int32), np.empty(2 * size, np.int32)
    cdef int8_t[::1] kinds = kind_array
    cdef int32_t[::1] versions = version_array, owners = record_array
    cdef int32_t record
    cdef bint was, now
    if first < 0 or visible.shape[0] != first + before.shape[0]:
        raise ValueError("one flag per version is needed")
    with nogil:
        for i in range(size):
            record = records[i]
            if not (0 <= record < before.shape[0] and 0 <= before[record] < visible.shape[0]):
                raise IndexError("a record is out of range")
            was, now = visible[before[record]] != 0, visible[first + record] != 0
            # Both entries are written and then kept or not: whether a key is new is too
            # unpredictable for a branch.
            kinds[count] = _UPDATE_BEFORE if now else _DELETE
            versions[count], owners[count] = before[record], record
            count += was & (before_images | (not now))
            kinds[count] = _UPDATE_AFTER if was else _INSERT
            versions[count], owners[count] = first + record, record
            count += now
    return kind_array[:count], version_array[:count], record_array[:count]
