"""Flink's types and CAST rules in DuckDB SQL.

Column types are unknown during translation, so a rule that depends on the source type tests
`typeof`. DuckDB folds that test away before it runs the query.
"""

from sqlglot import exp

from forebay.errors import InvalidError
from forebay.sql.templates import fill

_INTEGERS = {
    exp.DType.TINYINT: "TINYINT",
    exp.DType.SMALLINT: "SMALLINT",
    exp.DType.INT: "INTEGER",
    exp.DType.BIGINT: "BIGINT",
}
_STRINGS = dict.fromkeys((exp.DType.TEXT, exp.DType.VARCHAR, exp.DType.CHAR), "VARCHAR")
_BYTES = dict.fromkeys((exp.DType.VARBINARY, exp.DType.BINARY), "BLOB")
_TIMES = {
    exp.DType.TIME: "TIME",
    exp.DType.TIMESTAMP: "TIMESTAMP",
    exp.DType.TIMESTAMPLTZ: "TIMESTAMPTZ",
    exp.DType.TIMESTAMPTZ: "TIMESTAMPTZ",
}
_NAMES = _INTEGERS | _STRINGS | _BYTES | _TIMES

_TO_INTEGER = (
    "CASE WHEN typeof({0}) IN ('FLOAT', 'DOUBLE') THEN <cast>(trunc(<cast>({0} AS DOUBLE)) AS <to>)"
    " WHEN regexp_matches(typeof({0}), '^(DECIMAL|VARCHAR)')"
    r" THEN <cast>(regexp_replace(CAST({0} AS VARCHAR), '\.\d+\s*$', '.0') AS <to>)"
    " ELSE <cast>({0} AS <to>) END"
)
_TO_STRING = (
    "CASE WHEN typeof({0}) = 'BOOLEAN' THEN upper(CAST({0} AS VARCHAR))"
    " WHEN typeof({0}) = 'BLOB' THEN decode(CAST(CAST({0} AS VARCHAR) AS BLOB), 'replace')"
    " WHEN regexp_matches(typeof({0}), '^TIMESTAMP(TZ_NS| WITH TIME ZONE)$')"
    r" THEN regexp_replace(CAST({0} AS VARCHAR), '[+-][\d:]+$', '')"
    " ELSE CAST({0} AS VARCHAR) END"
)
_TO_BYTES = (
    "CASE WHEN typeof({0}) = 'VARCHAR' THEN encode(CAST({0} AS VARCHAR))"
    " ELSE <cast>({0} AS BLOB) END"
)


def type_name(to: exp.DataType) -> str | None:
    """Return DuckDB's name for a Flink type, or None where sqlglot's is right."""
    if to.this == exp.DType.DECIMAL:
        precision, scale = _size(to, 0, default=10), _size(to, 1, default=0)
        return f"DECIMAL({precision}, {scale})"
    if to.this in _TIMES:
        precision = _size(to, 0, default=6)
        if precision > 9:
            raise InvalidError(f"The precision of a time is at most 9, not {precision}.")
        return _TIMES[to.this] + ("_NS" if precision > 6 else "")
    return _NAMES.get(to.this)


def translate_cast(cast: exp.Cast, value: str, to: str) -> str:
    """Translate a cast, given its value and its type as DuckDB SQL."""
    keyword = "TRY_CAST" if isinstance(cast, exp.TryCast) else "CAST"
    source, kind = cast.this, cast.to.this
    template = "<cast>({0} AS <to>)"
    if isinstance(source, exp.Null) or kind not in _NAMES:
        return f"{keyword}({value} AS {to})"
    if kind in _INTEGERS and not source.is_int:
        template = _TO_INTEGER
    elif kind in _BYTES:
        template = _TO_BYTES
    elif kind in _STRINGS:
        template = _fit_length(template if source.is_string else _TO_STRING, cast.to)
    elif kind in _TIMES:
        template = _cut_fraction(template, cast.to)
    return fill(template.replace("<cast>", keyword).replace("<to>", to), value)


def _fit_length(template: str, to: exp.DataType) -> str:
    if to.this == exp.DType.CHAR:
        return f"rpad({template}, {_size(to, 0, default=1)}, ' ')"
    return f"left({template}, {_size(to, 0, default=1)})" if to.expressions else template


def _cut_fraction(template: str, to: exp.DataType) -> str:
    """Flink drops the digits past the precision, where DuckDB would round them."""
    precision = _size(to, 0, default=6)
    if precision >= 6:
        return template
    step = f"to_microseconds({10 ** (6 - precision)})"
    if to.this == exp.DType.TIME:
        return f"CAST(time_bucket({step}, DATE '2000-01-01' + {template}) AS TIME)"
    return f"time_bucket({step}, {template})"


def _size(to: exp.DataType, index: int, default: int) -> int:
    if index >= len(to.expressions):
        return default
    text = to.expressions[index].name
    if not (text.isascii() and text.isdigit()):
        raise InvalidError(f"A length, precision or scale is a whole number, not '{text}'.")
    return int(text)
