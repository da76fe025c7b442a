"""The counters that a group keeps, from which COUNT, SUM and AVG follow. All is DuckDB's SQL."""

import pyarrow as pa

from forebay.kernels.changes import INSERT, UPDATE_AFTER
from forebay.merge.plan import KIND

ROWS = "n"  # the counter of a group's rows

_IS_ADD = f'"{KIND.name}" IN ({INSERT}, {UPDATE_AFTER})'


class Counters:
    def __init__(self) -> None:
        self.deltas: dict[str, str] = {}  # by how much a group's changes move each counter
        self._count(ROWS, "true")

    def total(self, function: str, column: str, kind: pa.DataType) -> str:
        """Add the counters of one aggregate, and return its value in terms of them."""
        count = self._count(f"{column}_n", f"{column} IS NOT NULL")
        if function == "COUNT":
            return count
        is_float = pa.types.is_floating(kind)
        value = self._sum(column, f"isfinite({column})" if is_float else "true")
        if function == "AVG":
            value = f"{value} // nullif({count}, 0)"
        if is_float:
            value = self._unless_infinite(column, value)
        elif not pa.types.is_decimal(kind):
            value = f"CAST({value} AS BIGINT)"
        return f"CASE WHEN {count} > 0 THEN {value} END"

    def _unless_infinite(self, column: str, value: str) -> str:
        """An infinity or a NaN cannot be taken back out of a sum, so they are counted beside it."""
        nan = self._count(f"{column}_nan", f"isnan({column})")
        high = self._count(f"{column}_high", f"{column} = 'inf'")
        low = self._count(f"{column}_low", f"{column} = '-inf'")
        return (
            f"CASE WHEN {nan} > 0 OR ({high} > 0 AND {low} > 0) THEN 'nan' "
            f"WHEN {high} > 0 THEN 'inf' WHEN {low} > 0 THEN '-inf' ELSE {value} END"
        )

    def _count(self, name: str, condition: str) -> str:
        signs = f"sum(CASE WHEN {_IS_ADD} THEN 1 ELSE -1 END) FILTER ({condition})"
        self.deltas[name] = f"CAST(coalesce({signs}, 0) AS BIGINT)"
        return name

    def _sum(self, column: str, condition: str) -> str:
        name = f"{column}_sum"
        added = f"sum({column}) FILTER ({condition} AND {_IS_ADD})"
        taken = f"sum({column}) FILTER ({condition} AND NOT {_IS_ADD})"
        self.deltas[name] = f"coalesce({added}, 0) - coalesce({taken}, 0)"
        return name
