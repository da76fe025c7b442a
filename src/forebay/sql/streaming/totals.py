"""COUNT, SUM and AVG, kept up to date from changes alone.

Three steps. A projection computes each change's group and the aggregates' arguments. Those are
added to a table of counters per group. A second projection computes the select list and HAVING
from the totals before and after. It needs no grouping, since each group keeps one of its rows.
"""

from collections.abc import Sequence
from typing import Any

import pyarrow as pa
from sqlglot import exp

from forebay.kernels.changes import DELETE, INSERT, UPDATE_AFTER, UPDATE_BEFORE
from forebay.merge.plan import KIND
from forebay.sql.duck import duck_errors
from forebay.sql.session import Session
from forebay.sql.streaming.projection import Projection, run_over
from forebay.sql.streaming.shape import aggregates_in, refuse, source_of

_IS_ADD = f'"{KIND.name}" IN ({INSERT}, {UPDATE_AFTER})'
# An infinity or a NaN cannot be taken back out of a sum, so they are counted beside it.
_NOT_FINITE = {"nan": "isnan({})", "high": "{} = 'inf'", "low": "{} = '-inf'"}


class Totals:
    def __init__(
        self, session: Session, select: exp.Select, params: Sequence[Any], nothing: pa.RecordBatch
    ) -> None:
        """`nothing` is an empty batch of the source's changes."""
        alias, rows = source_of(select).alias_or_name, nothing.remove_column(0)
        outer, calls = _without_aggregates(session, select)
        self.schema = run_over(session, select, params, {alias: rows}).schema.insert(0, KIND)
        groups = _groups(select, rows.schema)
        named = {name.name.lower() for name in outer.find_all(exp.Identifier)}
        is_starred = outer.find(exp.Star) is not None
        self._kept = [name for name in rows.schema.names if is_starred or name.lower() in named]
        items = {f"g{at}": group for at, group in enumerate(groups)}
        items |= {f"k{at}": exp.column(n, alias, quoted=True) for at, n in enumerate(self._kept)}
        items |= {f"a{at}": argument for at, (_, argument) in enumerate(calls)}
        inner = exp.Select(
            expressions=[item.copy().as_(f"${name}", quoted=True) for name, item in items.items()],
            from_=select.args["from_"].copy(),
            where=select.args.get("where") and select.args["where"].copy(),
        )
        self._names = [KIND.name, *items]
        self._inner = Projection(session, inner, params)
        self._outer = Projection(session, outer, params)

        example = self._inner.rows(nothing)[0].rename_columns(self._names)
        self._counters = {"n": _net_count("true")}
        totals = [self._total(f, f"a{at}", example.schema) for at, (f, _) in enumerate(calls)]
        self._cursor = session.duck.get().cursor("", session.zone)
        self._prepare([f"g{at}" for at in range(len(groups))], totals, example)

    def _total(self, function: str, argument: str, schema: pa.Schema) -> str:
        """Add the counters of one aggregate, and return its value in terms of them."""
        count, total, kind = f"{argument}_n", f"{argument}_sum", schema.field(argument).type
        self._counters[count] = _net_count(f"{argument} IS NOT NULL")
        if function == "COUNT":
            return count
        counted, value = "true", total if function == "SUM" else f"{total} // nullif({count}, 0)"
        if pa.types.is_floating(kind):
            counted, nan, high, low = f"isfinite({argument})", *(argument + n for n in _NOT_FINITE)
            for name, test in _NOT_FINITE.items():
                self._counters[argument + name] = _net_count(test.format(argument))
            value = (
                f"CASE WHEN {nan} > 0 OR ({high} > 0 AND {low} > 0) THEN 'nan' WHEN {high} > 0 "
                f"THEN 'inf' WHEN {low} > 0 THEN '-inf' ELSE {value} END"
            )
        elif not pa.types.is_decimal(kind):
            value = f"CAST({value} AS BIGINT)"
        added, taken = (
            f"coalesce(sum({argument}) FILTER ({counted} AND {side}), 0)"
            for side in (_IS_ADD, f"NOT {_IS_ADD}")
        )
        self._counters[total] = f"{added} - {taken}"
        return f"CASE WHEN {count} > 0 THEN {value} END"

    def _prepare(self, groups: list[str], totals: list[str], example: pa.RecordBatch) -> None:
        kept, counters = [f"k{at}" for at in range(len(self._kept))], self._counters
        firsts = (f"first({name}) AS {name}" for name in kept)
        sums = (f"{sql} AS {name}" for name, sql in counters.items())
        delta = f"SELECT {', '.join([*groups, *firsts, *sums])} FROM changes GROUP BY ALL"
        same = " AND ".join(f"d.{g} IS NOT DISTINCT FROM t.{g}" for g in groups) or "true"

        def side(kind: int, counter: str) -> str:
            items = [*(f"d.{k}" for k in kept), *(f"{counter.format(c)} AS {c}" for c in counters)]
            return (
                f"SELECT d.rowid AS id, {kind} AS kind, {', '.join(items)} "
                f"FROM delta d LEFT JOIN totals t ON {same}"
            )

        sides = side(UPDATE_BEFORE, "t.{0}"), side(UPDATE_AFTER, "d.{0} + coalesce(t.{0}, 0)")
        self._pairs = f"""
            CREATE OR REPLACE TEMP TABLE delta AS {delta};
            SELECT CAST(CASE WHEN count(*) OVER (PARTITION BY id) = 2 THEN kind
                WHEN kind = {UPDATE_AFTER} THEN {INSERT} ELSE {DELETE} END AS TINYINT),
                {", ".join([*kept, *totals])}
            FROM ({" UNION ALL ".join(sides)}) WHERE n {">" if groups else ">="} 0
            QUALIFY count(*) OVER (PARTITION BY {", ".join(["id", *totals])}) = 1 ORDER BY id, kind
        """
        self._merge = f"""
            MERGE INTO totals t USING delta d ON {same}
            WHEN MATCHED AND {bool(groups)} AND t.n + d.n = 0 THEN DELETE
            WHEN MATCHED THEN UPDATE SET {", ".join(f"{c} = t.{c} + d.{c}" for c in counters)}
            WHEN NOT MATCHED AND ({not groups} OR d.n > 0) THEN INSERT
        """
        self._results = [KIND.name, *self._kept, *(f"$total{at}" for at in range(len(totals)))]
        with duck_errors():
            self._cursor.register("changes", example)
            self._cursor.execute(f"CREATE TEMP TABLE totals AS {delta} LIMIT 0")

    def changes(self, changes: pa.RecordBatch) -> pa.RecordBatch:
        """What these changes of the source do to the result."""
        with duck_errors():
            self._cursor.register(
                "changes", self._inner.rows(changes)[0].rename_columns(self._names)
            )
            pairs = self._cursor.sql(self._pairs).to_arrow_table()
            self._cursor.execute(self._merge)
        batches = [pa.RecordBatch.from_pylist([], pairs.schema), *pairs.to_batches()]
        result = self._outer.changes(pa.concat_batches(batches).rename_columns(self._results))
        return result.rename_columns(self.schema.names).cast(self.schema)


def _net_count(condition: str) -> str:
    signs = f"sum(CASE WHEN {_IS_ADD} THEN 1 ELSE -1 END) FILTER ({condition})"
    return f"CAST(coalesce({signs}, 0) AS BIGINT)"


def _without_aggregates(
    session: Session, select: exp.Select
) -> tuple[exp.Select, list[tuple[str, exp.Expr]]]:
    """The query over totals, and each total's function and argument."""
    outer, calls = select.copy(), list[tuple[str, exp.Expr]]()
    having = outer.args.get("having")
    outer.set("where", having and exp.Where(this=having.this))
    outer.set("having", None)
    outer.set("group", None)
    for call in aggregates_in(session, outer):
        function = call.name.upper()
        whole = call.parent if isinstance(call.parent, exp.Filter) else call
        if function not in ("COUNT", "SUM", "AVG") or len(call.expressions) > 1:
            refuse(f"the aggregate function {function}")
        argument = next((a for a in call.expressions if not a.is_star), exp.true())
        if whole is not call:
            argument = exp.case().when(whole.expression.this, argument)
        whole.replace(exp.column(f"$total{len(calls)}", quoted=True))
        calls.append((function, argument))
    return outer, calls


def _groups(select: exp.Select, source: pa.Schema) -> list[exp.Expr]:
    """The GROUP BY list, with each position or alias replaced by what it stands for."""
    group = select.args.get("group") or exp.Group()
    if group.args.get("all"):
        refuse("GROUP BY ALL")
    columns = {name.lower() for name in source.names}
    items: list[exp.Expr] = [item.unalias() for item in select.expressions]
    aliased = {item.alias.lower(): items[at] for at, item in enumerate(select.expressions)}

    def resolved(item: exp.Expr) -> exp.Expr:
        if item.is_int:
            if any(each.is_star for each in select.expressions):
                refuse("GROUP BY a position beside *")
            return items[int(item.name) - 1]
        if isinstance(item, exp.Column) and not item.table and item.name.lower() not in columns:
            return aliased.get(item.name.lower(), item)
        return item

    lists = (e.expressions if isinstance(e, exp.Tuple) else [e] for e in group.expressions)
    return [resolved(item) for each in lists for item in each]
