"""Folds a batch of records into their keys' rows, one column at a time.

Every kernel works on *versions*. Version 0 is the empty row, versions up to `first` are the
stored rows, and version `first + i` is a key's row after record i. A column holds the stored
values and then the records' values, at the same numbers. `Chain.previous[i]` is the version that
record i builds on, so one pass in record order folds every key at once, however hot:

    version    0     1     2   |  3     4     5        (first = 3)
    key        -     a     b   |  a     b     a
    value      NULL  10    20  |  1     NULL  2
    previous                   |  1     2     3
    sum        NULL  10    20  |  11    20    13
    last non-NULL, as a source |  3     2     5
"""

cimport cython
from libc.stdint cimport int8_t, int16_t, int32_t, int64_t, uint8_t, uint64_t
from libc.string cimport memcpy

from forebay.kernels.rows cimport (
    DECIMAL, FLOAT, INTEGER, LIST, STRUCT, Block, Node, Rows,
    compare, decimal_at, float_at, int128, integer_at, is_valid,
)

import numpy as np
import pyarrow as pa

cdef extern from *:
    bint add_overflows "__builtin_add_overflow"(int128 a, int128 b, int128* total) noexcept nogil

# What a record does to one column.
cdef enum:
    _KEEP, _ADD, _ADD_LATE, _RETRACT, _CLEAR, _SET
KEEP, ADD, ADD_LATE, RETRACT, CLEAR, SET = _KEEP, _ADD, _ADD_LATE, _RETRACT, _CLEAR, _SET

# The rules that only pick one of the values.
cdef enum:
    _LAST, _LAST_NON_NULL, _FIRST_NON_NULL, _MAX, _MIN
LAST, LAST_NON_NULL, FIRST_NON_NULL, MAX, MIN = _LAST, _LAST_NON_NULL, _FIRST_NON_NULL, _MAX, _MIN

# How a record takes part in a contest. One that wins with ERASES empties every group, and one
# that PROBES learns whether it would win, but leaves the holder in place.
cdef enum:
    _ABSTAINS, _COMPETES, _ERASES, _PROBES
ABSTAINS, COMPETES, ERASES, PROBES = _ABSTAINS, _COMPETES, _ERASES, _PROBES

ctypedef fused number:
    int128
    float
    double


class StepError(ArithmeticError):
    """Holds the number of the record at which a sum overflowed or a division failed."""


def link(const int32_t[::1] key_of, int32_t key_count, int32_t first):
    """Each record's previous version, and each key's last. Key k is stored as version k + 1."""
    previous_array = np.empty(key_of.shape[0], np.int32)
    last_array = np.arange(1, key_count + 1, dtype=np.int32)
    cdef int32_t[::1] previous = previous_array, last = last_array
    cdef Py_ssize_t i
    with nogil:
        for i in range(key_of.shape[0]):
            if not 0 <= key_of[i] < key_count:
                raise IndexError("a key number is out of range")
            previous[i] = last[key_of[i]]
            last[key_of[i]] = first + i
    return previous_array, last_array


@cython.final
cdef class Chain:
    cdef readonly object previous
    cdef readonly int32_t first, size
    cdef const int32_t* before

    def __cinit__(self, previous, int32_t first):
        cdef const int32_t[::1] view = previous
        cdef int32_t i
        self.previous, self.before, self.first, self.size = previous, &view[0], first, len(view)
        for i in range(self.size):
            if not 0 <= view[i] < first + i:
                raise IndexError("a record must build on an earlier version")

    def follow(self, const uint8_t[::1] actions):
        """Per version, the last record that added to it: `choose` for LAST, with no values."""
        return self.pick(actions, NULL, _LAST)

    def choose(self, const uint8_t[::1] actions, Rows rows not None, int column, int rule):
        """Per version, the version whose value it holds."""
        return self.pick(actions, self.node(rows, column, rule in (_MAX, _MIN)), rule)

    cdef pick(self, const uint8_t[::1] actions, const Node* node, int rule):
        result = self.sources(actions.shape[0], 1)[0]
        cdef int32_t[::1] source = result
        cdef int32_t i, held, new
        with nogil:
            for i in range(self.size):
                held, new = source[self.before[i]], self.first + i
                if actions[i] == _ADD or actions[i] == _ADD_LATE:
                    held = new if replaces(rule, node, new, held, actions[i] == _ADD) else held
                elif actions[i] == _SET:
                    held = new
                elif actions[i] == _CLEAR or (
                    actions[i] == _RETRACT and (rule == _LAST or is_valid(node, new))
                ):
                    held = 0
                source[new] = held
        return result

    def contest(self, const uint8_t[:, ::1] entries, Rows rows not None, groups, bint descending):
        """Per group of columns and version, the version with the highest tuple so far.

        Tuples compare left to right with NULL lowest, and a tie goes to the new record. Also
        returns, per group and record, whether the record won.
        """
        cdef Py_ssize_t count = len(groups), group
        if entries.shape[0] != count:
            raise ValueError("one line of entries per group is needed")
        result = self.sources(entries.shape[1], count)
        won_array = np.empty((count, self.size), np.bool_)
        cdef int32_t[:, ::1] holder = result
        cdef uint8_t[:, ::1] won = won_array.view(np.uint8)
        cdef int32_t[::1] ends = np.cumsum([0] + [len(columns) for columns in groups], dtype="i4")
        cdef int32_t[::1] nodes = np.array(
            [self.node(rows, column, True) - rows.nodes for each in groups for column in each], "i4"
        )
        cdef int32_t i, held, new
        cdef uint8_t entry
        cdef bint erased
        with nogil:
            for i in range(self.size):
                new, erased = self.first + i, False
                for group in range(count):
                    held, entry = holder[group, self.before[i]], entries[group, i]
                    won[group, i] = entry != _ABSTAINS and not_older(
                        rows.nodes, &nodes[ends[group]], ends[group + 1] - ends[group],
                        new, held, descending,
                    )
                    holder[group, new] = new if won[group, i] and entry != _PROBES else held
                    erased = erased or (won[group, i] != 0 and entry == _ERASES)
                for group in range(count if erased else 0):
                    holder[group, new] = 0
        return result, won_array

    def accumulate(self, const uint8_t[::1] actions, Rows rows not None, int column, bint product):
        """The sum or product at each version, as an array. Decimals can only be summed."""
        cdef const Node* node = self.node(rows, column, True)
        cdef bint is_decimal = node.layout == DECIMAL
        if actions.shape[0] != self.size:
            raise ValueError("one action per record is needed")
        if not (node.layout in (INTEGER, FLOAT) or (is_decimal and not product)):
            raise TypeError("no such arithmetic")
        cdef Block values = Block(rows.size * node.width)
        valid_array = np.empty(rows.size, np.uint8)
        cdef uint8_t[::1] valid = valid_array
        cdef Node totals = node[0]
        totals.data, totals.offset = values.data, 0
        cdef int128 high = 1
        cdef int32_t failed, i
        for i in range(node.precision if is_decimal else 8 * node.width - 1):
            high *= 10 if is_decimal else 2
        cdef Totals job = Totals(
            node, &totals, &valid[0], &actions[0], product, -high + is_decimal, high - 1
        )
        with nogil:
            memcpy(values.data, node.data + node.offset * node.width, self.first * node.width)
            for i in range(self.first):
                valid[i] = is_valid(node, i)
            if node.layout != FLOAT:
                failed = run_totals[int128](self, &job, 0)
            elif node.width == 4:
                failed = run_totals[float](self, &job, 0)
            else:
                failed = run_totals[double](self, &job, 0)
        if failed >= 0:
            raise StepError(failed)
        bitmap = pa.py_buffer(np.packbits(valid_array, bitorder="little"))
        arrow_type = rows.schema.field(column).type
        return pa.Array.from_buffers(arrow_type, rows.size, [bitmap, values.buffer])

    cdef const Node* node(self, Rows rows, int column, bint scalar) except NULL:
        cdef const Node* node = rows.nodes + rows.node_of(column)
        if rows.size != self.first + self.size:
            raise ValueError("one value per version is needed")
        if scalar and node.layout in (LIST, STRUCT):
            raise TypeError("the column must be a scalar")
        return node

    cdef sources(self, Py_ssize_t records, Py_ssize_t lines):
        """Lines of sources in which each stored version holds its own value."""
        if records != self.size:
            raise ValueError("one action per record is needed")
        result = np.empty((lines, self.first + self.size), np.int32)
        cdef int32_t[:, ::1] source = result
        cdef int32_t line, version
        for line in range(lines):
            for version in range(self.first):
                source[line, version] = version
        return result


cdef inline bint replaces(
    int rule, const Node* node, int32_t new, int32_t held, bint in_order
) noexcept nogil:
    if rule == _LAST:
        return in_order
    cdef bint offered = is_valid(node, new), stored = is_valid(node, held)
    if rule == _MAX or rule == _MIN:
        return offered and (
            not stored or compare(node, new, node, held) == (1 if rule == _MAX else -1)
        )
    # A late record stands in front of the stored value, which swaps "first" and "last".
    return offered & ((not stored) | (in_order == (rule == _LAST_NON_NULL)))


cdef inline bint not_older(
    const Node* batch, const int32_t* nodes, int count, int32_t new, int32_t held, bint descending
) noexcept nogil:
    cdef const Node* node
    cdef int column, order
    for column in range(count):
        node = batch + nodes[column]
        if is_valid(node, new) != is_valid(node, held):
            return is_valid(node, new)
        order = compare(node, new, node, held) if is_valid(node, new) else 0
        if order:
            return (order < 0) == descending
    return True


cdef struct Totals:
    const Node* inputs
    const Node* totals
    uint8_t* valid
    const uint8_t* actions
    bint product
    int128 low
    int128 high


cdef int32_t run_totals(Chain chain, const Totals* job, number total) noexcept nogil:
    """Return the record that failed, or -1."""
    cdef number value
    cdef int32_t i, held, new
    cdef uint8_t action
    cdef bint valid
    for i in range(chain.size):
        held, new, action = chain.before[i], chain.first + i, job.actions[i]
        valid = job.valid[held] and action != _CLEAR and action != _SET
        load(job.totals, held, &total)
        if action != _KEEP and action != _CLEAR and is_valid(job.inputs, new):
            load(job.inputs, new, &value)
            if not valid and action != _RETRACT:
                total, valid = value, True
            elif valid or not job.product:
                total = total if valid else -0.0 if number is not int128 else 0
                if not step(job, &total, value, action == _RETRACT):
                    return i
                valid = True
        job.valid[new] = valid
        store(job.totals, new, total if valid else 0)
    return -1


cdef inline bint step(const Totals* job, number* total, number value, bint undo) noexcept nogil:
    if job.product and undo:
        if number is int128 and value == 0:
            return False
        total[0] = total[0] / value
    elif job.product:
        total[0] = total[0] * value
    elif number is int128:
        if add_overflows(total[0], -value if undo else value, total):
            return False
    else:
        total[0] = total[0] - value if undo else total[0] + value
    if number is int128:
        return job.low <= total[0] <= job.high
    else:
        return True


cdef inline void load(const Node* node, int32_t row, number* value) noexcept nogil:
    if number is int128:
        value[0] = decimal_at(node, row) if node.width == 16 else <int128>integer_at(node, row)
    else:
        value[0] = <number>float_at(node, row)


cdef inline void store(const Node* node, int64_t row, number value) noexcept nogil:
    cdef uint8_t* out = <uint8_t*>node.data + row * node.width
    if node.width == 8:  # little-endian: a narrower integer is the low bytes of a wider one
        memcpy(out, &value, min(<size_t>8, sizeof(number)))
    else:
        memcpy(out, &value, min(<size_t>node.width, sizeof(number)))
