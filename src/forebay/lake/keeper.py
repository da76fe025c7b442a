"""One table's lake: what readers pin, and the rounds of work that the writer runs on it."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import pyarrow as pa

from forebay.errors import CorruptionError, UnavailableError
from forebay.lake.compaction import compact
from forebay.lake.draft import Draft
from forebay.lake.format import Lake, Snapshot
from forebay.lake.hidden import HiddenStore
from forebay.lake.tiering import tier
from forebay.log import START
from forebay.table import TableReader

_ATTEMPTS = 3
_ORPHAN_AGE = 3_600_000


@contextmanager
def lake_errors(lake: Lake) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, ValueError, KeyError, EOFError) as error:
        raise CorruptionError(f"a file in {lake.store.location} is damaged: {error}") from error
    except OSError as error:
        raise UnavailableError(f"cannot use the lake at {lake.store.location}: {error}") from error


class LakeKeeper:
    def __init__(self, lake: Lake, table: TableReader) -> None:
        self.lake, self._table = lake, table
        self.hidden = HiddenStore(lake, table.folder / "hidden")
        self.lock = threading.RLock()  # one round at a time
        self.retired = False
        self._swept = 0

    def retire(self) -> None:
        """Wait for this round and allow no other: the table is altered, dropped or closed."""
        with self.lock:
            self.retired = True

    def prepare(self) -> None:
        self._round(lambda parent: None)

    def untiered_since(self) -> int | None:
        """The time of the oldest commit that the lake lacks."""
        with lake_errors(self.lake):
            return self._untiered_since(self.lake.latest())

    def _untiered_since(self, snapshot: Snapshot | None) -> int | None:
        log, view = self._table.log, self._table.pin()
        start = snapshot.progress.position if snapshot else START
        if start > view.position + START and snapshot:
            raise CorruptionError(
                f"the lake at {self.lake.store.location} is ahead of the log of its table. "
                "Restore both from one backup."
            )
        if not log.holds(start):
            if view.trees:
                return log.time_before(log.segments()[0])
            start = log.segments()[0]
        for record in log.records(start, view.position):
            if record.notes["spans"] or "dropped" in record.notes:
                return int(record.notes["time"])
        return None

    def _round(self, work: Callable[[Snapshot | None], Snapshot | None]) -> Snapshot | None:
        """Each attempt starts from the lake's newest snapshot, so no row is committed twice."""
        with self.lock, lake_errors(self.lake):
            if self.retired:
                raise UnavailableError(f"table '{self.lake.table}' has just changed. Try again.")
            self.lake.prepare()
            for _ in range(_ATTEMPTS - 1):
                try:
                    return work(self.lake.latest())
                except FileExistsError:
                    continue  # another engine has committed meanwhile
            return work(self.lake.latest())

    def tier(self) -> Snapshot | None:
        """Return the new snapshot, or None if there was nothing to tier."""

        def work(parent: Snapshot | None) -> Snapshot | None:
            if self._untiered_since(parent) is None:
                return None
            return tier(Draft(self.lake, self.hidden, parent), self._table, self._table.pin())

        return self._round(work)

    def catch_up(self) -> None:
        """Let go of a long stretch of log with no change in it, such as of dropped writes."""

        def work(parent: Snapshot | None) -> Snapshot | None:
            view, start = self._table.pin(), parent.progress.position if parent else START
            if view.position - start <= self.lake.env.settings.segment_bytes:
                return None
            if self._untiered_since(parent) is not None:
                return None
            return tier(Draft(self.lake, self.hidden, parent), self._table, view)

        self._round(work)

    def compact(self, *, fully: bool) -> Snapshot | None:
        def work(parent: Snapshot | None) -> Snapshot | None:
            draft = Draft(self.lake, self.hidden, parent)
            if parent and compact(draft, fully=fully):
                return draft.commit("COMPACT", parent.progress)
            return None

        return self._round(work)

    def expire(self, *, remove: bool, held: int | None = None) -> int:
        """Return the log position that the oldest snapshot within the retention covers.

        A snapshot is within it until its successor is `snapshot.time-retained` old and lies at or
        before the position `held`. With `remove`, older snapshots go, and so do files that a
        failed round left behind.
        """
        lake = self.lake
        with self.lock, lake_errors(lake):
            now = lake.env.now()
            cutoff = now - lake.table.storage.time_retained
            snapshots = list(lake.snapshots())
            if not snapshots:
                return START
            # The oldest that stays must be forebay's own, which tells how far the lake is.
            ours = [at for at, s in enumerate(snapshots) if lake.written_at(s.token) is not None]
            ours = [at for at in ours if held is None or snapshots[at].progress.position <= held]
            last = next((at for at in ours if snapshots[at].time <= cutoff), len(snapshots) - 1)
            kept, old = snapshots[: last + 1], snapshots[:last:-1]
            if remove and old:
                lake.expire(old, kept[-1])
            self.hidden.keep_only(kept)
            if remove and now - self._swept >= _ORPHAN_AGE:
                lake.remove_orphans(now - _ORPHAN_AGE)
                self._swept = now
            return kept[-1].progress.position
