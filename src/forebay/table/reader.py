"""Follows a table from its files alone, as a read-only process must."""

import threading
from pathlib import Path

from forebay.errors import ExpiredError
from forebay.fs import Environment
from forebay.log import LogReader
from forebay.merge import Plan
from forebay.table.checkpoints import Checkpoints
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
        now = self.pin()
        if time >= now.ledger.time:
            return now
        view = self.checkpoints.load(self.plan, until=time)
        if view is None:
            raise ExpiredError(
                f"table '{self.plan.table}' no longer keeps its state of that time. Ask for a "
                "later one, or raise 'snapshot.time-retained' to keep more from now on."
            )
        for record in self.log.records(view.position, now.position):
            if record.notes["time"] > time:
                break
            view = view.replay(record)
        return view

    def _replay(self, view: View, end: int) -> View:
        for record in self.log.records(view.position, end):
            view = view.replay(record)
        return view

    def close(self) -> None:
        self._followed = None
