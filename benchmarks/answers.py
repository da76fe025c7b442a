"""The answer that merging must give, computed by one DuckDB query over the whole input."""

import duckdb
import numpy as np
import pyarrow as pa


class WrongAnswerError(Exception):
    """A system's result differs from the one computed from its input."""


def last(column: str, order: str = "arrival", where: str = "true") -> str:
    """SQL for the last value of `column` that is not NULL."""
    return f"last({column} ORDER BY {order}) FILTER ({column} IS NOT NULL AND {where})"


AGGREGATED = f"sum(amount), max(peak), {last('label')}, {last('stamp')}"


def merged(events: pa.Table, values: str = AGGREGATED, key: str = "id") -> pa.Table:
    """One row per key, in key order. `values` may use `arrival`, an event's place in the input."""
    with duckdb.connect() as db:
        db.register("events", events.append_column("arrival", [np.arange(len(events))]))
        query = f"SELECT {key}, {values} FROM events GROUP BY {key} ORDER BY {key}"
        rows = db.sql(query).to_arrow_table()
    return rows.rename_columns(events.column_names).cast(events.schema)


def latest(events: pa.Table) -> pa.Table:
    """Each key's last event, in key order."""
    places = pa.table({"id": events["id"], "place": np.arange(len(events))})
    return events.take(merged(places, "max(place)")["place"])


def check(result: pa.Table, expected: pa.Table, key: str = "id") -> None:
    """Requires every cell of `result`, whatever its row order, to be as `expected`."""
    if len(result) != len(expected):
        raise WrongAnswerError(f"{len(result):,} rows, where {len(expected):,} are expected")
    order = [(column, "ascending") for column in key.split(", ")]
    result = result.cast(expected.schema).sort_by(order)
    for column in expected.column_names:
        if result[column].equals(expected[column]):
            continue
        row = next(i for i in range(len(result)) if result[column][i] != expected[column][i])
        found, wanted = (table.slice(row, 1).to_pylist()[0] for table in (result, expected))
        raise WrongAnswerError(f"'{column}' differs: found {found}, expected {wanted}")
