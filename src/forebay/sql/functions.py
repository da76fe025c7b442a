"""Flink's functions as templates of DuckDB SQL. A name that is not here goes to DuckDB as it is."""

import re

from sqlglot import exp

from forebay.errors import InvalidError
from forebay.sql.templates import Call, Rule, fill, quote
from forebay.sql.time_functions import TIME_FUNCTIONS, round_to_unit


def _at_least_one(call: Call) -> list[str]:
    if not call.sql:
        raise InvalidError(f"{call.name} takes at least 1 argument.")
    return [f"{{{index}}}" for index in range(len(call.sql))]


def _concat(call: Call) -> str:
    return fill(" || ".join(_at_least_one(call)), *call.sql)


def _null_if_any_null(call: Call) -> str:
    slots = _at_least_one(call)
    present = " AND ".join(f"{slot} IS NOT NULL" for slot in slots)
    return fill(f"CASE WHEN {present} THEN {call.name}({', '.join(slots)}) END", *call.sql)


def _floor_or_ceil(call: Call) -> str:
    if isinstance(call.nodes[-1], exp.Var):
        return round_to_unit(call)
    # DuckDB's own floor turns an integer into a double, while trunc keeps every type.
    step = "- CAST({0} <" if call.name == "FLOOR" else "+ CAST({0} >"
    return fill(f"trunc({{0}}) {step} trunc({{0}}) AS TINYINT)", *call.sql)


def _json(template: str) -> Rule:
    def translate(call: Call) -> str:
        call.expect(2)
        path = re.sub(r"^\s*(lax|strict)\s+", "", call.literal(1, "path"), flags=re.IGNORECASE)
        path = re.sub(r"\['([^']*)'\]", r'."\1"', path)
        return fill(template, call.sql[0], quote(path))

    return translate


_START = "CASE WHEN {1} = 0 THEN 1 ELSE {1} END"
_SUBSTRING = (
    f"substring({{0}}, {_START})",
    f"CASE WHEN {{2}} >= 0 THEN substring({{0}}, {_START}, {{2}}) END",
)
_DISTINCT = "list_filter(<xs>, lambda __x, __i: list_position(<xs>, __x) = __i)"

_STRINGS: dict[str, Rule] = {
    "BTRIM": ("trim({0})", "trim({0}, {1})"),
    "CHAR_LENGTH": "length({0})",
    "CHARACTER_LENGTH": "length({0})",
    "CONCAT": _concat,
    "ENDSWITH": "ends_with({0}, {1})",
    "FROM_BASE64": "decode(from_base64({0}), 'replace')",
    "INITCAP": (
        r"array_to_string(list_transform(regexp_extract_all({0}, '[\pL\pN]+|[^\pL\pN]+'),"
        " lambda __word: upper(__word[1]) || lower(__word[2:])), '')"
    ),
    "IS_ALPHA": r"coalesce(regexp_full_match({0}, '\pL+'), false)",
    "IS_DECIMAL": (
        r"coalesce(regexp_full_match({0}, '[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?'), false)"
    ),
    "IS_DIGIT": r"coalesce(regexp_full_match({0}, '\d+'), false)",
    "LEFT": "left({0}, CASE WHEN {1} < 0 THEN 0 ELSE {1} END)",
    "RIGHT": "right({0}, CASE WHEN {1} < 0 THEN 0 ELSE {1} END)",
    "LOCATE": (
        "strpos({1}, {0})",
        "CASE WHEN strpos(substring({1}, {2}), {0}) = 0 OR {2} < 1 THEN 0"
        " ELSE strpos(substring({1}, {2}), {0}) + {2} - 1 END",
    ),
    "LPAD": "CASE WHEN {1} >= 0 AND {2} <> '' THEN lpad({0}, CAST({1} AS INTEGER), {2}) END",
    "RPAD": "CASE WHEN {1} >= 0 AND {2} <> '' THEN rpad({0}, CAST({1} AS INTEGER), {2}) END",
    "REGEXP": "regexp_matches({0}, {1})",
    "REGEXP_COUNT": "len(regexp_extract_all({0}, {1}))",
    "REGEXP_EXTRACT": (
        "regexp_extract_all({0}, {1}, 0)[1]",
        "regexp_extract_all({0}, {1}, {2})[1]",
    ),
    "REGEXP_EXTRACT_ALL": ("regexp_extract_all({0}, {1}, 1)", "regexp_extract_all({0}, {1}, {2})"),
    "REGEXP_REPLACE": r"regexp_replace({0}, {1}, replace({2}, '\', '\\'), 'g')",
    "REGEXP_SUBSTR": "regexp_extract_all({0}, {1}, 0)[1]",
    "SPLIT": "CASE WHEN {1} IS NOT NULL THEN string_split({0}, {1}) END",
    "SPLIT_INDEX": (
        "CASE WHEN {0} <> '' AND {1} IS NOT NULL AND {2} >= 0"
        " THEN string_split({0}, {1})[{2} + 1] END"
    ),
    "STARTSWITH": "starts_with({0}, {1})",
    "SUBSTR": _SUBSTRING,
    "SUBSTRING": _SUBSTRING,
    "TO_BASE64": (
        "to_base64(CASE WHEN typeof({0}) = 'BLOB' THEN CAST({0} AS BLOB)"
        " ELSE encode(CAST({0} AS VARCHAR)) END)"
    ),
    "UUID": "CAST(gen_random_uuid() AS VARCHAR)",
}
_NUMBERS: dict[str, Rule] = {
    "CEIL": _floor_or_ceil,
    "FLOOR": _floor_or_ceil,
    "E": "exp(1)",
    "GREATEST": _null_if_any_null,
    "LEAST": _null_if_any_null,
    "LOG": ("ln({0})", "log({0}, {1})"),
    "RAND": "random()",
    "RAND_INTEGER": "CAST(floor(random() * {0}) AS INTEGER)",
    "TRUNCATE": ("trunc({0})", "trunc({0}, {1})"),
}
_COLLECTIONS: dict[str, Rule] = {
    "ARRAY_APPEND": "CASE WHEN {0} IS NOT NULL THEN list_append({0}, {1}) END",
    "ARRAY_PREPEND": "CASE WHEN {0} IS NOT NULL THEN list_prepend({1}, {0}) END",
    "ARRAY_CONCAT": _null_if_any_null,
    "ARRAY_CONTAINS": "CASE WHEN {0} IS NOT NULL THEN list_position({0}, {1}) IS NOT NULL END",
    "ARRAY_DISTINCT": _DISTINCT.replace("<xs>", "{0}"),
    "ARRAY_UNION": _DISTINCT.replace("<xs>", "({0} || {1})"),
    "ARRAY_JOIN": (
        "array_to_string({0}, {1})",
        "array_to_string(list_transform({0}, lambda __x: coalesce(__x, {2})), {1})",
    ),
    "ARRAY_MAX": "list_max({0})",
    "ARRAY_MIN": "list_min({0})",
    "ARRAY_POSITION": (
        "CASE WHEN {0} IS NOT NULL AND {1} IS NOT NULL"
        " THEN coalesce(list_position({0}, {1}), 0) END"
    ),
    "ARRAY_REMOVE": "list_filter({0}, lambda __x: __x IS DISTINCT FROM {1})",
    "ARRAY_SLICE": ("list_slice({0}, {1}, -1)", "list_slice({0}, {1}, {2})"),
    "ARRAY_SORT": (
        "list_sort({0}, 'ASC', 'NULLS FIRST')",
        "CASE WHEN {1} THEN list_sort({0}, 'ASC', 'NULLS FIRST')"
        " WHEN NOT {1} THEN list_sort({0}, 'DESC', 'NULLS LAST') END",
    ),
    "CARDINALITY": "CAST(cardinality({0}) AS INTEGER)",
    "ELEMENT": (
        "CASE WHEN len({0}) > 1 THEN error('ELEMENT needs an array of at most one element.')"
        " ELSE {0}[1] END"
    ),
    "MAP_FROM_ARRAYS": "map({0}, {1})",
}
_JSON: dict[str, Rule] = {
    "JSON_EXISTS": _json(
        "CASE WHEN json_valid({0}) THEN json_exists({0}, {1}) ELSE json_valid({0}) END"
    ),
    "JSON_QUERY": _json(
        "CASE WHEN json_valid({0}) THEN CASE WHEN json_type({0}, {1}) IN ('OBJECT', 'ARRAY')"
        " THEN json_extract_string({0}, {1}) END END"
    ),
    "JSON_STRING": "CAST(to_json({0}) AS VARCHAR)",
    "JSON_VALUE": _json(
        "CASE WHEN json_valid({0}) THEN json_extract_string(json_value({0}, {1}), '$') END"
    ),
}
SCALARS = _STRINGS | _NUMBERS | TIME_FUNCTIONS | _COLLECTIONS | _JSON

# {distinct} and {order} are the call's own modifiers, and {rows} its FILTER and OVER clauses.
# {non_null_rows} is the same, without the rows where the first argument is NULL.
_SUM = "sum({distinct}{0}){rows}"
_AS_BIGINT = "replace_type(<sum>, CAST(NULL AS HUGEINT), CAST(NULL AS BIGINT))"
_VALUES = "list({0}){non_null_rows}"
AGGREGATES: dict[str, str | tuple[str, ...]] = {
    "ARRAY_AGG": "list({distinct}{0}{order}){rows}",
    "AVG": _AS_BIGINT.replace("<sum>", _SUM + " // count({distinct}{0}){rows}"),
    "COLLECT": "histogram({distinct}{0}){rows}",
    "FIRST_VALUE": "first({distinct}{0}{order}){non_null_rows}",
    "LAST_VALUE": "last({distinct}{0}{order}){non_null_rows}",
    "LISTAGG": (
        "string_agg({distinct}{0}, ','{order}){rows}",
        "string_agg({distinct}{0}, {1}{order}){rows}",
    ),
    "SUM": _AS_BIGINT.replace("<sum>", _SUM),
    "RB_BUILD_AGG": "rb_build(list(DISTINCT {0}){non_null_rows})",
    "RB_OR_AGG": f"rb_or_list({_VALUES})",
    "RB_AND_AGG": f"rb_and_list({_VALUES})",
    "RB_XOR_AGG": "rb_xor_list(list({distinct}{0}){non_null_rows})",
}
