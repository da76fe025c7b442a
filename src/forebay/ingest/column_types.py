"""Finds the type that holds every value of a column without loss. In doubt, that is STRING."""

from collections.abc import Set
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from forebay.catalog.cast import MISFITS, convert
from forebay.catalog.types import DataType, Field
from forebay.errors import InvalidError
from forebay.ingest import dates, numbers
from forebay.ingest.options import FileOptions
from forebay.ingest.reader import Cells, Exact, texts_of
from forebay.ingest.spelling import trimmed

_STRING, _BIGINT = DataType("STRING"), DataType("BIGINT")
_DOUBLE_DIGITS, _PRINTED_DIGITS, _DECIMAL_DIGITS = 15, 17, 38
_LEADING_ZERO = r"^[-+]?0\d"
# Numbers, if others in the column are. Otherwise addresses, phone numbers and codes.
_DOUBTFUL = r"(?i)^(\d+([ .]\d+){2,}|\d+ \d+|\+.*|\(.*|.*-|\d+e\d+|-?[a-z]+)$"
_BY_ARROW_TYPE = {
    DataType(root).arrow: DataType(root)
    for root in ("BOOLEAN", "TINYINT", "SMALLINT", "INT", "BIGINT", "FLOAT", "DOUBLE", "DATE")
}


def _any_match(texts: pa.Array, pattern: str) -> bool:
    return bool(pc.match_substring_regex(texts, pattern).true_count)


def _longest(texts: pa.Array) -> int:
    return int(pc.max(pc.binary_length(texts)).as_py() or 0)


def _fits(texts: pa.Array, data_type: DataType) -> bool:
    try:
        convert(texts, data_type, "UTC")
    except MISFITS:
        return False
    return True


class _Numbers:
    """What a column's numbers need, if they have one decimal mark."""

    def __init__(self) -> None:
        self.is_bigint, self.is_whole, self.is_scientific = True, True, False
        self.digits = self.whole_digits = self.scale = 0

    def see(self, plain: pa.Array) -> None:
        self.is_scientific |= _any_match(plain, "(?i)[en]")
        self.is_whole &= not (self.is_scientific or pc.match_substring(plain, ".").true_count)
        self.is_bigint = self.is_bigint and self.is_whole and _fits(plain, _BIGINT)
        wholes, fractions = pc.extract_regex(
            plain, r"(?P<w>\d*)\.?(?P<f>\d*)(?:[eE].*)?$"
        ).flatten()
        self.whole_digits = max(self.whole_digits, _longest(wholes))
        self.scale = max(self.scale, _longest(fractions))
        digits = pc.ascii_trim(pc.binary_join_element_wise(wholes, fractions, ""), "0")
        self.digits = max(self.digits, _longest(digits))

    def type(self) -> DataType:
        if self.is_bigint:
            return _BIGINT
        is_double = self.whole_digits <= _DOUBLE_DIGITS and self.digits <= _PRINTED_DIGITS
        if is_double or (self.is_scientific and self.whole_digits <= _DOUBLE_DIGITS):
            return DataType("DOUBLE")
        if self.is_scientific or self.whole_digits + self.scale > _DECIMAL_DIGITS:
            return _STRING
        return DataType("DECIMAL", _DECIMAL_DIGITS, self.scale)


class Guess:
    """Each kind of value stays a candidate until a cell rules it out."""

    def __init__(self, options: FileOptions, has_types: bool) -> None:
        self._options, self._has_types = options, has_types
        self._marks = {mark: _Numbers() for mark in options.decimal or numbers.MARKS}
        self._kinds = {"BOOLEAN", "DATE", "TIME", "TIMESTAMP", "TIMESTAMP_LTZ"}
        self._has_values = self._has_sure_number = self._has_nanoseconds = False
        self.stray: str | None = None  # text that alone keeps a column from being numbers
        self._stored: DataType | None = None
        self._element: Guess | None = None
        self._fields: dict[str, Guess] = {}

    def see(self, cells: Cells) -> None:
        if not isinstance(cells, list):
            if self._has_types:
                self._stored = stored_type(cells.type)
            else:
                self._see_texts(cells)
            return
        self._see_nested([cell for cell in cells if isinstance(cell, list | dict)])
        if exact := [str(cell) for cell in cells if type(cell) in (int, float, Exact)]:
            self._has_values = self._has_sure_number = True
            self._kinds.clear()
            for mark in list(self._marks):
                self._see_numbers(pa.array(exact), mark)
        if any(isinstance(cell, bool) for cell in cells):
            self._has_values, self._marks = True, {}
            self._kinds &= {"BOOLEAN"}
        self._see_texts(texts_of(cells))

    @property
    def marks(self) -> set[str]:
        """The decimal marks that every cell allows, if these are numbers."""
        return set(self._marks) if self._has_sure_number else set()

    def type(self, usual_marks: Set[str] = frozenset()) -> DataType:
        if self._stored:
            return self._stored
        if self._element:
            return DataType("ARRAY", fields=(Field("element", self._element.type()),))
        if self._fields:
            fields = (Field(name, guess.type()) for name, guess in self._fields.items())
            return DataType("ROW", fields=tuple(fields))
        if self.marks:
            # Where the mark is in doubt, the type must hold both readings.
            readings = [self._marks[mark] for mark in self.marks & usual_marks or self.marks]
            return min(readings, key=lambda each: each.is_whole).type()
        for root in ("BOOLEAN", "DATE", "TIME", "TIMESTAMP", "TIMESTAMP_LTZ"):
            if self._has_values and root in self._kinds:
                precision = {"TIME": 3, "BOOLEAN": 0, "DATE": 0}
                return DataType(root, precision.get(root, 9 if self._has_nanoseconds else 6))
        return _STRING

    def _see_nested(self, values: list[Any]) -> None:
        if lists := [value for value in values if isinstance(value, list)]:
            self._element = self._element or Guess(self._options, True)
            self._element.see([element for each in lists for element in each])
        objects = [value for value in values if isinstance(value, dict)]
        for name in dict.fromkeys(name for each in objects for name in each):
            guess = self._fields.setdefault(name, Guess(self._options, True))
            guess.see([each.get(name) for each in objects])

    def _see_texts(self, texts: pa.Array) -> None:
        if not (self._marks or self._kinds) or not len(
            texts := trimmed(texts).drop_null().unique()
        ):
            return
        self._has_values = True
        if self._has_types:
            self._marks = {}
            self._kinds.discard("BOOLEAN")
        for mark in list(self._marks):
            plain = numbers.read(texts, mark)
            self._see_numbers(plain, mark)
            if plain.null_count and (self._has_sure_number or plain.null_count < len(texts) / 2):
                self.stray = self.stray or texts.filter(plain.is_null())[0].as_py()
        if self._marks:
            doubtful = pc.match_substring_regex(texts, _DOUBTFUL)
            self._has_sure_number |= bool(doubtful.false_count)
        if not pc.all(pc.is_in(pc.ascii_lower(texts), pa.array(["true", "false"]))).as_py():
            self._kinds.discard("BOOLEAN")
        for some in (texts[:1], texts):  # the first tends to settle it, and reading times is slow
            if self._kinds - {"BOOLEAN"}:
                self._see_times(some)

    def _see_numbers(self, plain: pa.Array, mark: str) -> None:
        if plain.null_count or _any_match(plain, _LEADING_ZERO):
            del self._marks[mark]
        else:
            self._marks[mark].see(plain)

    def _see_times(self, texts: pa.Array) -> None:
        if pc.match_substring_regex(texts, r"\d[-/.: ,]|[-/. ]\d").false_count:
            self._kinds &= {"BOOLEAN"}
            return
        if "TIME" in self._kinds:
            times = dates.read_times(texts)
            if (
                times.null_count
                or _any_match(times, r"\.\d{4}")
                or not _fits(times, DataType("TIME", 3))
            ):
                self._kinds.remove("TIME")
        order = self._options.date_order
        orders = [order] if order else dates.ORDERS
        moments = pc.coalesce(*(dates.read(texts, each, bool(order)) for each in orders))
        if moments.null_count or not _fits(moments, DataType("TIMESTAMP", 6)):
            self._kinds &= {"BOOLEAN", "TIME"}
        if _any_match(moments, " "):
            self._kinds.discard("DATE")
        if _any_match(moments, " .*[-+Z]"):
            self._kinds.discard("TIMESTAMP")
        self._has_nanoseconds |= _any_match(moments, r"\.\d{7}")


def stored_type(kind: pa.DataType) -> DataType:
    if kind in _BY_ARROW_TYPE:
        return _BY_ARROW_TYPE[kind]
    if pa.types.is_dictionary(kind):
        return stored_type(kind.value_type)
    if pa.types.is_integer(kind):
        return _BIGINT if kind.bit_width < 64 else DataType("DECIMAL", 20)
    if pa.types.is_decimal(kind):
        return DataType("DECIMAL", kind.precision, kind.scale)
    if pa.types.is_time(kind):
        return DataType("TIME", 3)
    if pa.types.is_timestamp(kind):
        precision = {"s": 0, "ms": 3, "us": 6, "ns": 9}[kind.unit]
        return DataType("TIMESTAMP_LTZ" if kind.tz else "TIMESTAMP", precision)
    if pa.types.is_map(kind):
        key, value = stored_type(kind.key_type), stored_type(kind.item_type)
        return DataType("MAP", fields=(Field("key", key), Field("value", value)))
    if pa.types.is_struct(kind):
        return DataType("ROW", fields=tuple(Field(f.name, stored_type(f.type)) for f in kind))
    if pa.types.is_nested(kind):
        return DataType("ARRAY", fields=(Field("element", stored_type(kind.value_type)),))
    if "binary" in str(kind):
        return DataType("BYTES")
    if "string" in str(kind) or pa.types.is_null(kind) or isinstance(kind, pa.BaseExtensionType):
        return _STRING
    raise InvalidError(f"no column type matches {kind}. Create the table with SQL.")
