"""Flink's time functions: units, intervals and Java's date patterns."""

import re
from collections.abc import Mapping

from forebay.errors import InvalidError, did_you_mean
from forebay.sql.templates import Call, Rule, fill, quote

_DEFAULT_FORMAT = "'%Y-%m-%d %H:%M:%S'"
_PATTERN_LETTERS = {
    "yyyy": "%Y",
    "uuuu": "%Y",
    "y": "%Y",
    "yy": "%y",
    "MMMM": "%B",
    "MMM": "%b",
    "MM": "%m",
    "M": "%-m",
    "dd": "%d",
    "d": "%-d",
    "DDD": "%j",
    "D": "%-j",
    "EEEE": "%A",
    "EEE": "%a",
    "EE": "%a",
    "E": "%a",
    "HH": "%H",
    "H": "%-H",
    "hh": "%I",
    "h": "%-I",
    "a": "%p",
    "mm": "%M",
    "m": "%-M",
    "ss": "%S",
    "s": "%-S",
    "SSS": "%g",
    "SSSSSS": "%f",
    "SSSSSSSSS": "%n",
}
_CALENDAR_STEPS = {
    "YEAR": "to_years",
    "QUARTER": "to_quarters",
    "MONTH": "to_months",
    "WEEK": "to_weeks",
    "DAY": "to_days",
}
_STEPS = _CALENDAR_STEPS | {
    "HOUR": "to_hours",
    "MINUTE": "to_minutes",
    "SECOND": "to_seconds",
    "MILLISECOND": "to_milliseconds",
    "MICROSECOND": "to_microseconds",
}
_FIELDS = {
    **{
        unit: unit.lower() + "({0})"
        for unit in ("MILLENNIUM", "CENTURY", "DECADE", "ISOYEAR", "ISODOW", *_STEPS)
    },
    "DOY": "dayofyear({0})",
    "DOW": "dayofweek({0}) + 1",
    "EPOCH": "CAST(floor(epoch({0})) AS BIGINT)",
    "MILLISECOND": "millisecond({0}) % 1000",
    "MICROSECOND": "microsecond({0}) % 1000000",
    "NANOSECOND": "nanosecond({0}) % 1000000000",
}


def interval(amount: str, unit: str) -> str:
    """Return the SQL for so many units, such as DAY or DAYS."""
    unit = _unit(unit, _STEPS)
    kind = "INTEGER" if unit in _CALENDAR_STEPS else "DOUBLE" if unit == "SECOND" else "BIGINT"
    return f"{_STEPS[unit]}(CAST({amount} AS {kind}))"


def interval_span(text: str, first: str, last: str) -> str:
    """Return the SQL for a literal such as INTERVAL '1 02:30' DAY TO MINUTE."""
    order = ["YEAR", "MONTH"] if first == "YEAR" else ["DAY", "HOUR", "MINUTE", "SECOND"]
    units = order[order.index(first) : order.index(last) + 1] if {first, last} <= {*order} else []
    amounts = re.split(r"[ :-]", text.strip().lstrip("+-"))
    if len(amounts) != len(units):
        raise InvalidError(f"'{text}' is not an interval of the form {first} TO {last}.")
    total = " + ".join(map(interval, map(quote, amounts), units))
    return f"(-({total}))" if text.strip().startswith("-") else f"({total})"


def shift(time: str, operator: str, step: str, unit: str) -> str:
    """Add or subtract an interval. A date stays a date unless the unit is finer than a day."""
    if unit.removesuffix("S") in _CALENDAR_STEPS:
        return fill(f"cast_to_type({{0}} {operator} {{1}}, {{0}})", time, step)
    return f"({time} {operator} {step})"


def _unit(name: str, known: Mapping[str, str]) -> str:
    unit = name.removesuffix("S")
    if unit not in known:
        hint = did_you_mean(name, known) or f" Use one of {', '.join(known)}."
        raise InvalidError(f"'{name}' is not a time unit here.{hint}")
    return unit


def _format(call: Call, index: int) -> str:
    """Turn the Java date pattern at this argument, if there is one, into a strftime literal."""
    if index >= len(call.nodes):
        return _DEFAULT_FORMAT

    def convert(match: re.Match[str]) -> str:
        piece = match[0]
        if match["letter"] and piece not in _PATTERN_LETTERS:
            raise InvalidError(
                f"{call.name} does not support '{piece}' in a date pattern."
                f" Use {', '.join(_PATTERN_LETTERS)}, and put other letters in single quotes."
            )
        if match["quoted"]:
            return match["quoted"].replace("''", "'").replace("%", "%%")
        return {"''": "'", "%": "%%", **_PATTERN_LETTERS}[piece]

    pieces = r"''|'(?P<quoted>(?:[^']|'')+)'|(?P<letter>[A-Za-z])(?P=letter)*|%"
    return quote(re.sub(pieces, convert, call.literal(index, "pattern")))


def _read_time(call: Call) -> str:
    if len(call.nodes) == 1:
        return f"TRY_CAST({call.sql[0]} AS TIMESTAMP)"
    return f"try_strptime({call.sql[0]}, {_format(call, 1)})"


def _to_timestamp(call: Call) -> str:
    call.expect(1, 2)
    return _read_time(call)


def _to_timestamp_ltz(call: Call) -> str:
    call.expect(1, 2, 3)
    if len(call.nodes) == 3:
        return f"timezone({call.sql[2]}, {_read_time(call)})"
    if len(call.nodes) == 1:
        return fill(
            "CASE WHEN typeof({0}) = 'VARCHAR' THEN TRY_CAST(CAST({0} AS VARCHAR) AS TIMESTAMPTZ)"
            " ELSE make_timestamptz(CAST({0} AS BIGINT) * 1000) END",
            call.sql[0],
        )
    if call.nodes[1].is_string:
        return f"CAST({_read_time(call)} AS TIMESTAMPTZ)"
    precision = call.literal(1, "precision")
    if precision not in ("0", "3", "6"):
        raise InvalidError(f"The precision of {call.name} is 0, 3 or 6, not {precision}.")
    microseconds = f"{call.sql[0]} * CAST({10 ** (6 - int(precision))} AS BIGINT)"
    return f"make_timestamptz(CAST({microseconds} AS BIGINT))"


def _unix_timestamp(call: Call) -> str:
    call.expect(0, 1, 2)
    instant = f"CAST({_read_time(call)} AS TIMESTAMPTZ)" if call.nodes else "now()"
    return _FIELDS["EPOCH"].format(instant)


def _from_unixtime(call: Call) -> str:
    call.expect(1, 2)
    return f"strftime(CAST(to_timestamp({call.sql[0]}) AS TIMESTAMP), {_format(call, 1)})"


def _date_format(call: Call) -> str:
    call.expect(2)
    pattern = _format(call, 1)
    kind = "TIMESTAMP_NS" if "%n" in pattern else "TIMESTAMP"
    return f"strftime(CAST({call.sql[0]} AS {kind}), {pattern})"


def _extract(call: Call) -> str:
    call.expect(2)
    return _FIELDS[_unit(call.literal(0, "unit"), _FIELDS)].format(call.sql[1])


def _timestampadd(call: Call) -> str:
    call.expect(3)
    unit = call.literal(0, "unit")
    return shift(call.sql[2], "+", interval(call.sql[1], unit), unit)


def _timestampdiff(call: Call) -> str:
    call.expect(3)
    unit = _unit(call.literal(0, "unit"), _STEPS)
    return f"date_sub('{unit}', {call.sql[1]}, {call.sql[2]})"


def round_to_unit(call: Call) -> str:
    """Translate FLOOR or CEIL(time TO unit)."""
    unit = _unit(call.literal(1, "unit"), _STEPS)
    time = call.sql[0]
    if unit == "WEEK":  # Flink's weeks start on Sunday, DuckDB's on Monday.
        floor = "date_trunc('WEEK', {0} + to_days(1)) - to_days(1)"
    else:
        floor = f"date_trunc('{unit}', {{0}})"
    if call.name == "FLOOR":
        return fill(f"cast_to_type({floor}, {{0}})", time)
    ceiling = f"CASE WHEN {floor} = {{0}} THEN {floor} ELSE {floor} + {interval('1', unit)} END"
    return fill(f"cast_to_type({ceiling}, {{0}})", time)


TIME_FUNCTIONS: dict[str, Rule] = {
    "CURRENT_DATE": "today()",
    "CURRENT_TIME": "current_localtime()",
    "LOCALTIME": "current_localtime()",
    "CURRENT_TIMESTAMP": "now()",
    "CURRENT_ROW_TIMESTAMP": "now()",
    "PROCTIME": "now()",
    "LOCALTIMESTAMP": "current_localtimestamp()",
    "CONVERT_TZ": (
        "strftime(timezone({2}, timezone({1}, TRY_CAST({0} AS TIMESTAMP))),"
        f" {_DEFAULT_FORMAT})"
    ),
    "DATE_FORMAT": _date_format,
    "DAYOFWEEK": _FIELDS["DOW"],
    "EXTRACT": _extract,
    "FROM_UNIXTIME": _from_unixtime,
    "TIMESTAMPADD": _timestampadd,
    "TIMESTAMPDIFF": _timestampdiff,
    "TO_DATE": lambda call: f"CAST({_to_timestamp(call)} AS DATE)",
    "TO_TIMESTAMP": _to_timestamp,
    "TO_TIMESTAMP_LTZ": _to_timestamp_ltz,
    "UNIX_TIMESTAMP": _unix_timestamp,
}
