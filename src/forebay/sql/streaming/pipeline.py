"""One job's way from the changes of its source to the records for its target."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from sqlglot import exp

from forebay.catalog.cast import cast
from forebay.catalog.values import conform
from forebay.errors import InvalidError
from forebay.kernels import Flags, Positions
from forebay.kernels.arrays import all_of_kind, kinds_of
from forebay.kernels.changes import DELETE, UPDATE_BEFORE
from forebay.merge import Plan
from forebay.merge.plan import KIND
from forebay.merge.records import is_add, with_kind_names
from forebay.sql import dml
from forebay.sql.session import Session
from forebay.sql.streaming import shape
from forebay.sql.streaming.delivery import Delivery, choose
from forebay.sql.streaming.lookup import Lookup
from forebay.sql.streaming.projection import Projection


class Pipeline:
    def __init__(
        self,
        session: Session,
        insert: exp.Insert,
        params: Sequence[Any],
        widths: Sequence[int] = (),
    ) -> None:
        """`widths` says how many columns of each table count, if not all."""
        self._session, self._params = session, params
        self.select = select = _row_by_row(session, insert)
        self._source = shape.source_of(select).alias_or_name
        nodes = [shape.source_of(select), *(join.this for join in select.args.get("joins") or ())]
        self.tables = [
            dml.target(session, insert),
            *(shape.definition_of(session, n) for n in nodes),
        ]
        schemas = [
            pa.schema(list(table.schema)[: widths[at] if widths else None])
            for at, table in enumerate(self.tables)
        ]
        target, source = (session.warehouse.open(table).hot.plan for table in self.tables[:2])
        self.schema = schemas[1].insert(0, KIND)
        self._names = dml.written_columns(target, insert)
        if not isinstance(insert.this, exp.Schema):
            self._names = self._names[: len(schemas[0])]
        self._lookups = [
            Lookup(select, at, table, schemas[at + 2]) for at, table in enumerate(self.tables[2:])
        ]
        self._projection = Projection(session, select, params)
        nothing = pa.RecordBatch.from_pylist([], self.schema)
        width = self._projection.rows(nothing, self._joined(nothing))[0].num_columns - 1
        dml.check_width(target.table, self._names, width)
        self._copied = self._copied_columns(dict(zip(nodes, schemas[1:], strict=True)))
        self._delivery = choose(source, target, self._copied, self._doubt(source))
        self._check_columns(target)

    def _copied_columns(self, schemas: dict[exp.Table, pa.Schema]) -> dict[str, str]:
        """The source's column, for each written column that is a plain copy of one."""
        own = {name.lower(): name for name in self.schema.names[1:]}
        origins: list[str | None] = []
        for item in (item.unalias().unnest() for item in self.select.expressions):
            qualifier = item.text("table").lower()
            is_own = qualifier in ("", self._source.lower())
            if not item.is_star:
                is_plain = isinstance(item, exp.Column) and is_own
                origins.append(own.get(item.name.lower()) if is_plain else None)
                continue
            if any((item.find(exp.Star) or item).args.values()):
                shape.refuse("changing what * stands for")
            origins += own.values() if is_own else ()
            for node, schema in list(schemas.items())[1:]:
                shared = (
                    0 if qualifier or not node.parent else len(node.parent.args.get("using") or ())
                )
                if qualifier in ("", node.alias_or_name.lower()):
                    origins += [None] * (len(schema) - shared)
        return {name: origin for name, origin in zip(self._names, origins, strict=False) if origin}

    def _doubt(self, source: Plan) -> str | None:
        if self._lookups:
            return "a lookup may find another row the second time"
        if name := shape.volatile_call(self._session, self.select):
            return f"{name} gives another value the second time"
        return None if source.before_images else "the source's 'table.changelog.image' is 'WAL'"

    def _check_columns(self, target: Plan) -> None:
        for name in set(target.table.primary_key) - set(self._names):
            raise InvalidError(f"a write to '{target.table}' must include the key column '{name}'.")

    def _joined(self, changes: pa.RecordBatch) -> dict[str, pa.RecordBatch]:
        given = {self._source: changes.remove_column(0)}
        for lookup in self._lookups:
            given[lookup.alias] = lookup.rows(self._session, self._params, given)
        return given

    def records(self, changes: pa.RecordBatch) -> pa.RecordBatch:
        """What to write to the target."""
        names, delivery = [KIND.name, *self._names], self._delivery
        if delivery is Delivery.BY_KEY:
            return with_kind_names(self._by_key(changes))
        if (
            delivery is Delivery.APPEND
        ):  # as with a log table, a dropped partition takes nothing back
            changes = changes.filter(is_add(kinds_of(changes)))
        rows = self._projection.changes(changes, self._joined(changes)).rename_columns(names)
        if delivery is Delivery.APPEND:
            return rows.remove_column(0)
        kinds = kinds_of(rows)
        if delivery is Delivery.UPSERT:
            return with_kind_names(rows.filter(kinds != UPDATE_BEFORE))
        removal = UPDATE_BEFORE if delivery is Delivery.RETRACT else DELETE
        kinds = np.where(is_add(kinds), kinds, np.int8(removal))
        return with_kind_names(rows.set_column(0, KIND, pa.array(kinds)))

    def _by_key(self, changes: pa.RecordBatch) -> pa.RecordBatch:
        changes = changes.filter(kinds_of(changes) != UPDATE_BEFORE)
        adds = np.flatnonzero(is_add(kinds_of(changes)))
        added = changes.take(adds)
        rows, origins = self._projection.rows(added, self._joined(added))
        written: Positions = adds[origins].astype(np.int32)
        is_gone: Flags = np.ones(changes.num_rows, np.bool_)
        is_gone[written] = False
        gone, target = changes.filter(is_gone), self.tables[0]
        keys = {name: gone[self._copied[name]] for name in target.primary_key}
        upserts = self._typed(rows.column(0), dict(zip(self._names, rows.columns[1:], strict=True)))
        deletes = conform(self._typed(all_of_kind(DELETE, gone.num_rows), keys), upserts.schema)
        order = np.argsort(np.concatenate([written, np.flatnonzero(is_gone)]))
        return pa.concat_batches([upserts, deletes]).take(order)

    def _typed(self, kinds: pa.Array, columns: dict[str, pa.Array]) -> pa.RecordBatch:
        target, zone = self.tables[0], self._session.zone
        typed = {name: cast(array, target.column(name), zone) for name, array in columns.items()}
        return pa.record_batch({KIND.name: kinds, **typed})


def _row_by_row(session: Session, insert: exp.Insert) -> exp.Select:
    if insert.args.get("with_"):
        shape.refuse("WITH")
    select = shape.plain_select(insert.expression.copy())
    calls = shape.aggregates_in(session, select)
    if calls or select.args.get("group") or select.args.get("having"):
        raise InvalidError(
            f"a job cannot use {calls[0].name.upper() if calls else 'GROUP BY'}. Insert the rows "
            "into a table with 'merge-engine' = 'aggregation', which keeps the totals."
        )
    for join in select.args.get("joins") or ():
        if version := join.this.args.get("version"):
            if version.expression is None or version.expression.name.upper() != "PROCTIME":
                raise InvalidError("a job joins the current row. Write AS OF PROCTIME().")
            version.pop()
    return select
