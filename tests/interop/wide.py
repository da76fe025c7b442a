"""A few tables that each hold many types, for engines that take long over every query."""

from dataclasses import replace

import pyarrow as pa
from lakes import ID, PAIR, REGION, Case, added_column, both, typed
from samples import AWKWARD_TEXTS, BLANK_TEXTS, NESTED, SCALARS

ICEBERG = [kind for kind in SCALARS if not kind.endswith("(9)")]
SPARK_ICEBERG = [kind for kind in ICEBERG if not kind.startswith("TIME(")]  # its connector has none


def one_of_each(kinds):
    return {f"c{number}": typed(kind) for number, kind in enumerate(kinds)}


def evolved(lake):
    """Updates and deletes on either side of added columns."""
    added_column(lake)
    if lake.case.key:
        lake.delete(8)
    lake.write(4)
    lake.tier()


def evolved_and_compacted(lake):
    evolved(lake)
    lake.db.sql("CALL sys.compact('t')")


def few_rows(lake):
    for _ in range(2):
        lake.write(5)
        lake.tier()


def wide_cases(lake_format, scalars=tuple(SCALARS)):
    columns = {"p": REGION, "id": ID, **one_of_each([*scalars, *NESTED])}
    # Java Iceberg cannot read a partition value of fixed length, also one that pyiceberg wrote.
    unfit = ("DECIMAL", "BINARY") if lake_format == "iceberg" else ("DECIMAL",)
    parts = one_of_each(kind for kind in scalars if not kind.startswith(unfit))
    awkward = ("STRING", pa.concat_arrays([AWKWARD_TEXTS, BLANK_TEXTS]))
    cases = {
        **both("all types", columns, ("p",), history=evolved),
        **both("all types, compacted", columns, ("p",), history=evolved_and_compacted),
        "partitions of all types": Case(parts | PAIR, ("id", *parts), (*parts,), history=few_rows),
        "awkward partitions": Case({"p": awkward, **PAIR}, ("p", "id"), ("p",)),
    }
    return {name: replace(case, format=lake_format) for name, case in cases.items()}


def has_nanoseconds(kind):
    return pa.types.is_timestamp(kind) and kind.unit == "ns"


def in_spark(row, schema):
    """Paimon's connector gives a TIME as a number of milliseconds, and no nanoseconds."""

    def convert(value, kind):
        if value is not None and pa.types.is_time(kind):
            return value // 10**6
        return value - value % 1000 if value is not None and has_nanoseconds(kind) else value

    return list(map(convert, row, schema.types))
