"""Follows a table from its files alone, as a read-only process must."""

import threading
from collections.abc import Callable
from pathlib import Path

from forebay.errors import ExpiredError
from forebay.fs import Environment
from forebay.log import LogReader
from forebay.merge import Plan
from forebay.table.checkpoints import Checkpoints
from forebay.table.ledger import Ledger
from forebay.table.view import View


class TableReader:
    def __init__(self, env: Environment, folder: Path, plan: Plan) -> None:
        self.env, self.folder, self.plan = env, folder, plan
        self.log = LogReader(env.files, folder / "log")
        self.checkpoints = Checkpoints(env, folder / "state")
        self._lock = threading.Lock()
        self._followed: tuple[View, View] | None = None  # a checkpoint, and the view built on it

    def pin(self) -> View:
        """The table as of its last durable commit."""
        with self._lock:
            if self._followed:
                checkpoint, view = self._followed
                end = self.log.durable_end()
                behind = view.ledger.weight_since(checkpoint.ledger) + end - view.position
                # Past this much the writer has a newer checkpoint, which frees our memory too.
                if behind < 2 * self.env.settings.memtable_bytes:
                    try:
                        self._followed = checkpoint, self._replay(view, end)
                        return self._followed[1]
                    except ExpiredError:
                        pass
            checkpoint = self.checkpoints.newest(self.plan)
            self._followed = checkpoint, self._replay(checkpoint, self.log.durable_end())
            return self._followed[1]

    def pin_at(self, time: int) -> View:
        """The table as of its last commit at or before a time."""
        view = self._pin_last(lambda ledger: ledger.time <= time)
        if view is None:
            raise ExpiredError(
                f"table '{self.plan.table}' no longer keeps its state of that time. Ask for a "
                "later one, or raise 'snapshot.time-retained' to keep more from now on."
            )
        return view

    def pin_position(self, position: int) -> View | None:
        """The table as of the commit that ends there, if it can still be rebuilt."""
        return self._pin_last(lambda ledger: ledger.position <= position)

    def _pin_last(self, fits: Callable[[Ledger], bool]) -> View | None:
        now = self.pin()
        view = now if fits(now.ledger) else self.checkpoints.load(self.plan, fits)
        if view is None:
            return None
        for record in self.log.records(view.position, now.position):
            if not fits(view.ledger.after(record.notes, record.end)):
                break
            view = view.replay(record)
        return view

    def end(self) -> int:
        """Where the last durable commit ends. Unlike `pin`, this replays nothing."""
        return self.log.durable_end()

    def pulse(self) -> int | None:
        """A number that changes with each commit, and costs next to nothing to ask for."""
        try:
            return self.log.mark()
        except OSError:
            return None

    def _replay(self, view: View, end: int) -> View:
        for record in self.log.records(view.position, end):
            view = view.replay(record)
        return view

    def close(self) -> None:
        self._followed = None
