"""Turns a batch of new events into the records that the table's merge engine needs."""

from collections.abc import Callable, Sequence
from itertools import compress
from typing import NamedTuple

import pyarrow as pa

from forebay.catalog.definition import CHANGE_TYPE
from forebay.errors import InvalidError
from forebay.ingest.debezium.events import (
    CREATE,
    DELETE,
    SNAPSHOT,
    TRUNCATE,
    UNCHANGED,
    UPDATE,
    Event,
    Row,
)
from forebay.ingest.debezium.rows import plain, spelled, typed
from forebay.merge import Plan
from forebay.merge.functions import Method
from forebay.merge.plan import Reaction


class Translated(NamedTuple):
    records: list[Row]
    repeats: int  # snapshot rows that the table already has
    deleted: Row | None  # the row that the last event deleted


class _Change(NamedTuple):
    op: str
    before: Row
    after: Row


class Translator:
    def __init__(self, plan: Plan, lookup: Callable[[pa.Table], pa.Table]) -> None:
        self._plan, self._table, self._lookup = plan, plan.table, lookup
        self._key = plan.table.primary_key
        adding = [rule for rule in plan.rules if rule.function.method is not Method.PICK]
        # The columns that a record would change again if it came twice.
        self.accumulating = {rule.name for rule in adding}
        self._retracts = plan.on_update_before is Reaction.RETRACT and any(
            not rule.ignores_retraction for rule in adding
        )

    def translate(self, events: Sequence[Event], deleted: Row | None) -> Translated:
        """`deleted` is the row that the event before these deleted."""
        changes = list(map(self._decode, events))
        keys, rows = self._stored(changes)
        records: list[Row] = []
        rereads: dict[int, Row] = {}  # for a snapshot's record, the row that its key had
        for (op, before, after), (old_key, key) in zip(changes, keys, strict=True):
            known = rows.get(old_key)
            if op == DELETE or old_key != key:
                records.append(self._removal(op, before, known))
                rows.pop(old_key, None)
            elif op == UPDATE and self._retracts:
                records.append(self._retraction("update_before", before, known))
            if op == DELETE:
                deleted = known
                continue
            if op == SNAPSHOT and known:
                rereads[len(records)] = known
            if op == CREATE and UNCHANGED in after.values():  # the second half of a key change
                known = self._require_old_row(deleted or known)
            record = self._filled(after, known, "update_after" if op == UPDATE else "insert")
            records.append(record)
            rows[key], deleted = record, None
        news = self._without_repeats(records, rereads)
        deleted = deleted and {n: v for n, v in deleted.items() if n != CHANGE_TYPE}
        return Translated(news, len(records) - len(news), deleted)

    def _decode(self, event: Event) -> _Change:
        if event.op == TRUNCATE:
            raise InvalidError(
                "the source table was truncated, which a load cannot repeat. Empty "
                f"'{self._table}' yourself, and load the events after this one."
            )
        # Outside the replica identity, `before` holds NULLs and zeros in place of values.
        before = event.columns.decode(event.before, None if self._retracts else self._key)
        after = event.columns.decode(event.after)
        image = before if event.op == DELETE else after
        for name in self._key:
            if image.get(name) is UNCHANGED:  # a large key, which `before` then has
                image[name] = before.get(name)
            if image.get(name) in (None, UNCHANGED):
                raise InvalidError(
                    f"the event has no value for the key column '{name}'. Give '{self._table}' the "
                    "source table's primary key, or set REPLICA IDENTITY FULL on the source."
                )
        return _Change(event.op, before, after)

    def _stored(self, changes: list[_Change]) -> tuple[list[tuple[str, str]], dict[str, Row]]:
        """Each change's key before and after it, and the stored rows that the changes need."""
        moves = [c.op == UPDATE and self._may_move(c) for c in changes]
        needy = [
            move
            or c.op in (SNAPSHOT, DELETE)
            or UNCHANGED in (*c.before.values(), *c.after.values())
            for c, move in zip(changes, moves, strict=True)
        ]
        if not any(needy):
            return [("", "")] * len(changes), {}
        images = [c.before if c.op == DELETE else c.after for c in changes]
        old = [c.before if move else i for c, move, i in zip(changes, moves, images, strict=True)]
        old_keys = typed(self._table, old, self._key)
        before = spelled(old_keys)
        after = spelled(typed(self._table, images, self._key)) if any(moves) else before
        found = self._lookup(old_keys.filter(needy))
        stored = dict(zip(spelled(found.select(self._key)), plain(found), strict=True))
        return list(zip(before, after, strict=True)), stored

    def _may_move(self, change: _Change) -> bool:
        """Debezium sends a change of its own key as two events, but the table's may be wider."""
        old = [change.before.get(name) for name in self._key]
        return None not in old and old != [change.after[name] for name in self._key]

    def _removal(self, op: str, before: Row, known: Row | None) -> Row:
        if self._retracts:
            return self._retraction("delete" if op == DELETE else "update_before", before, known)
        # A bare key has no sequence, and would lose to the row that it is meant to remove.
        ordered = known if self._plan.sequence or self._plan.groups else None
        return {**(ordered or before), CHANGE_TYPE: "delete"}

    def _retraction(self, kind: str, before: Row, known: Row | None) -> Row:
        def is_blank(row: Row) -> bool:
            values = (row.get(rule.name) for rule in self._plan.rules)
            return not any(str(value or "").strip("0.") for value in values)

        if not before or (kind == "delete" and known and is_blank(before) and not is_blank(known)):
            raise InvalidError(
                f"table '{self._table}' takes old values back out of its aggregates, and this "
                "event has none. Set REPLICA IDENTITY FULL on the source table."
            )
        return self._filled(before, known, kind)

    def _filled(self, image: Row, known: Row | None, kind: str) -> Row:
        """The record for an image. NULL is what leaves an accumulating column as it is."""
        record = {**image, CHANGE_TYPE: kind}
        for name in [name for name, value in image.items() if value is UNCHANGED]:
            record[name] = known.get(name) if known and name not in self.accumulating else None
        return record

    def _require_old_row(self, row: Row | None) -> Row:
        if row is None:
            raise InvalidError(
                f"a key has changed, and neither the event nor '{self._table}' has the row's large "
                "values. Load a snapshot of the source table."
            )
        return row

    def _without_repeats(self, records: list[Row], rereads: dict[int, Row]) -> list[Row]:
        if not rereads:
            return records
        again = [records[at] for at in rereads]
        names = {name for record in again for name in record} - {CHANGE_TYPE}
        new, old = (spelled(typed(self._table, r, names)) for r in (again, [*rereads.values()]))
        if self.accumulating and new != old:
            raise InvalidError(
                f"table '{self._table}' aggregates, and has another row for the key of this "
                "snapshot row, which it may or may not include. Load the events into a table that "
                "mirrors the source, and aggregate from that."
            )
        keep = [True] * len(records)
        for at, ours, theirs in zip(rereads, new, old, strict=True):
            keep[at] = ours != theirs
        return list(compress(records, keep))
