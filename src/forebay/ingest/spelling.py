"""Turns the numbers and dates that people write into those that a write takes.

`1,234` and `03/04/2026` have two readings. A flag settles which is meant. Without one, the other
cells of the column do, such as `12,5` or `25/03/2026`, or else those of the other columns. That
takes a survey of the whole file, so a load starts without one, and starts over if it meets a cell
that calls for it. A clean file is read once.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from forebay.catalog import types
from forebay.catalog.types import Field
from forebay.ingest import dates, numbers
from forebay.ingest.options import FileOptions
from forebay.kernels.plain import plain_array

NULLS = plain_array(["", "NA", "N/A", "n/a", "NULL", "null"], pa.string())
DATED = types.TIMESTAMPS | {"DATE"}

_UNREADABLE = "?"  # which no number column takes
_BOOLEANS = {"yes": "true", "y": "true", "t": "true", "no": "false", "n": "false", "f": "false"}


class SurveyNeeded(Exception):
    pass


class AmbiguousError(Exception):
    def __init__(self, row: int, problem: str) -> None:
        self.row, self.problem = row, problem


class Convention(NamedTuple):
    flag: str
    choices: tuple[str, str]  # the first is that of a clean file
    read: Callable[[pa.Array, str], pa.Array]

    def readings(self, texts: pa.Array) -> list[pa.Array]:
        return [self.read(texts, choice) for choice in self.choices]


_DECIMAL = Convention("--decimal", numbers.MARKS, numbers.read)
_DATE_ORDER = Convention("--date-order", dates.ORDERS, dates.read)
_CONVENTIONS = dict.fromkeys(types.NUMBERS, _DECIMAL) | dict.fromkeys(DATED, _DATE_ORDER)


def trimmed(texts: pa.Array) -> pa.Array:
    """Without spaces around them, and with NULL for each of its spellings."""
    texts = pc.utf8_trim_whitespace(texts)
    return pc.if_else(pc.is_in(texts, NULLS), None, texts)


class Spelling:
    def __init__(self, options: FileOptions, expects_points: bool) -> None:
        self._flags = {_DECIMAL: options.decimal, _DATE_ORDER: options.date_order}
        self._expects_points = expects_points
        self._is_surveyed = False
        self._shown: dict[str, set[str]] = {}  # the choices that each column's cells call for

    def survey(self, columns: Iterable[tuple[Field, pa.Array]]) -> None:
        for column, texts in columns:
            convention = _CONVENTIONS.get(column.type.root)
            if convention and not self._flags[convention]:
                first, second = map(pc.is_valid, convention.readings(trimmed(texts)))
                only = pc.and_not(first, second), pc.and_not(second, first)
                self._shown.setdefault(column.name, set()).update(
                    choice
                    for choice, cells in zip(convention.choices, only, strict=True)
                    if cells.true_count
                )
        self._is_surveyed = True

    def may_be_plain(self, texts: pa.Array, column: Field) -> bool:
        """Whether the cells mean what a write would take them for, if it takes them."""
        if column.type.root not in types.NUMBERS:
            return True
        choices = self._choices(_DECIMAL, column)
        if choices or self._expects_points:
            return "," not in choices
        if not (points := pc.match_substring(texts, ".").true_count):
            return True
        doubtful = pc.match_substring_regex(texts, numbers.POINT_OR_THOUSANDS).true_count
        return bool(doubtful < points) and not self._is_surveyed

    def respell(self, texts: pa.Array, column: Field) -> pa.Array:
        """What cannot be read is left for the cast to refuse."""
        texts, root = trimmed(texts), column.type.root
        if root in types.NUMBERS:
            plain = self._read(texts, column, _DECIMAL)
            plain = numbers.without_exponents(plain) if root in types.INTEGERS else plain
            return pc.coalesce(plain, pc.if_else(texts.is_valid(), _UNREADABLE, None))
        if root in DATED:
            order = self._flags[_DATE_ORDER]
            if order:
                return pc.coalesce(dates.read(texts, order, short_years=True), texts)
            return pc.coalesce(self._read(texts, column, _DATE_ORDER), texts)
        if root == "TIME":
            return pc.coalesce(dates.read_times(texts), texts)
        if root == "BOOLEAN":
            found = pc.index_in(pc.ascii_lower(texts), pa.array(_BOOLEANS.keys(), pa.string()))
            return pc.coalesce(pa.array(_BOOLEANS.values(), pa.string()).take(found), texts)
        return texts

    def _choices(self, convention: Convention, column: Field) -> set[str]:
        if flag := self._flags[convention]:
            return {flag}
        shown = self._shown.get(column.name) or set().union(*self._shown.values())
        return shown & set(convention.choices)

    def _read(self, texts: pa.Array, column: Field, convention: Convention) -> pa.Array:
        choices = self._choices(convention, column)
        # One mistyped comma must not turn a clean file's fractions into thousands.
        against_points = convention is _DECIMAL and self._expects_points and choices == {","}
        if len(choices) == 1 and (self._flags[convention] or not against_points):
            return convention.read(texts, *choices)
        first, second = convention.readings(texts)
        differ = pc.not_equal(first, second).fill_null(False)
        if not self._is_surveyed and (
            differ.true_count or pc.and_not(second.is_valid(), first.is_valid()).true_count
        ):
            raise SurveyNeeded
        if convention is _DECIMAL and self._expects_points and not choices:
            if column.type.root in types.INTEGERS:
                return first
            differ = pc.and_(differ, pc.match_substring(texts, ",").fill_null(False))
        if against_points:
            differ = pc.and_(differ, pc.match_substring(texts, ".").fill_null(False))
        if differ.true_count:
            row = pc.index(differ, True).as_py()
            one, other = (f"{convention.flag} {choice}" for choice in convention.choices)
            raise AmbiguousError(
                row,
                f"column '{column.name}' holds {texts[row].as_py()!r}, which is ambiguous. Give "
                f"`{one}` if it means {first[row]}, or `{other}` if it means {second[row]}.",
            )
        return pc.coalesce(second, first) if against_points else pc.coalesce(first, second)
