"""Makes exports when they are asked for, shares them between readers, and removes them.

They lie in the lake's folder, which other engines can already reach. An export's id is the time
at which it is removed, so nothing else has to be remembered across a crash. It is offered in the
first half of its life, and in the first half of the time for which the log after it is kept.
"""

import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

from forebay.catalog.definition import Definition
from forebay.errors import Error
from forebay.lake.store import Store
from forebay.server.fluss.export import Export
from forebay.table.view import View
from forebay.warehouse import Warehouse

_FOLDER = "fluss"
_DAY = 86_400_000  # for how long Flink leases a snapshot


@dataclass
class _Shelf:
    """Of one table."""

    writing: threading.Lock = field(default_factory=threading.Lock)
    exports: dict[int, Export] = field(default_factory=dict)
    # Only what this process has made is offered: a repair may have changed the log since.
    offered: int = 0
    made: int = 0


class Exports:
    def __init__(self, warehouse: Warehouse) -> None:
        self._warehouse, self._env = warehouse, warehouse.env
        self._shelves: dict[str, _Shelf] = {}

    def latest(self, table: Definition, check: Callable[[], None]) -> tuple[int, Export]:
        """An export and its id. With the log after it, it gives the table as it is now."""
        shelf = self._shelf(table.uuid)
        with shelf.writing:
            now, view = self._env.now(), self._warehouse.open(table).hot.pin()
            export = shelf.exports.get(shelf.offered)
            if not export or not self._serves(shelf, export, view) or not export.is_there():
                number = now + 2 * max(_DAY, table.storage.time_retained)
                while self._store(table.uuid, number).names("") or number in shelf.exports:
                    number += 1
                export = self._write(self._store(table.uuid, number), view, check)
                shelf.exports[number], shelf.offered, shelf.made = export, number, now
            return shelf.offered, export

    def _serves(self, shelf: _Shelf, export: Export, view: View) -> bool:
        age, storage = self._env.now() - shelf.made, view.plan.table.storage
        if age > (shelf.offered - shelf.made) / 2:
            return False
        if export.position == view.position:
            return True
        if storage.log_ttl and age > max(storage.log_ttl, storage.time_retained) / 2:
            return False
        # A reader holds these in memory. And so exports take at most a few times the log's space.
        ends = view.ledger.buckets.items()
        changes = sum(end - export.part(bucket).offset for bucket, (end, _) in ends)
        is_few = changes <= max(view.ledger.rows // 4, self._env.settings.slice_rows)
        return is_few and self._warehouse.open(view.plan.table).hot.log.holds(export.position)

    def _write(self, store: Store, view: View, check: Callable[[], None]) -> Export:
        try:
            return Export.write(store, view, self._env.settings, check)
        except BaseException:
            with suppress(OSError):
                store.destroy()
            raise

    def find(self, table: Definition, number: int) -> Export | None:
        exports = self._shelf(table.uuid).exports
        export = exports.get(number) or Export.read(self._store(table.uuid, number))
        if export:
            exports[number] = export
        return export

    def sweep(self) -> None:
        """Remove what no reader can use. What fails is left for the next time."""
        with suppress(OSError, Error):
            for uuid in self._store().names(""):
                table = next(
                    (t for t in self._warehouse.catalog.tables.values() if t.uuid == uuid), None
                )
                with suppress(OSError, Error):
                    self._sweep(uuid, table)

    def _sweep(self, uuid: str, table: Definition | None) -> None:
        # A table that was never seen here may belong to another warehouse with the same lake.
        shelf = self._shelf(uuid) if table or uuid in self._shelves else None
        if shelf and not shelf.writing.acquire(blocking=False):
            return
        try:
            for number in map(int, filter(str.isdecimal, self._store(uuid).names(""))):
                if number <= self._env.now() or (shelf and not self._is_usable(table, number)):
                    self._store(uuid, number).destroy()
                    if shelf:
                        shelf.exports.pop(number, None)
            if shelf and not self._store(uuid).names(""):
                self._store(uuid).destroy()
        finally:
            if shelf:
                shelf.writing.release()

    def _is_usable(self, table: Definition | None, number: int) -> bool:
        if table and (export := self.find(table, number)):
            return self._warehouse.open(table).hot.log.holds(export.position)
        return False

    def _shelf(self, uuid: str) -> _Shelf:
        return self._shelves.setdefault(uuid, _Shelf())

    def _store(self, *path: object) -> Store:
        return self._warehouse.lake_root.store("/".join(map(str, (_FOLDER, *path))))
