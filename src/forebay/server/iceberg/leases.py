"""The files that are written for other engines, each of which stays until its lease ends."""

import threading
from collections.abc import Iterable

from forebay.fs import Environment
from forebay.lake.store import Store


class Leases:
    def __init__(self, env: Environment, store: Store, folder: str, seconds: float) -> None:
        self._env, self._store, self._folder, self._grace = env, store, folder, seconds * 1000
        self._ends: dict[str, float] = {}
        self._lock = threading.Lock()
        self._has_adopted = False

    def new_path(self, suffix: str) -> str:
        """Leased before it is written, so that a load that fails leaves nothing for good."""
        path = f"{self._folder}/{self._env.unique_name()}.{suffix}"
        self.renew([path])
        return path

    def covers(self, path: str) -> bool:
        return path.rpartition("/")[0] == self._folder

    def renew(self, paths: Iterable[str]) -> float:
        """Return when the lease ends."""
        end = self._env.now() + self._grace
        with self._lock:
            self._ends.update(dict.fromkeys(paths, end))
        return end

    def adopt(self) -> None:
        """Lease what a killed server has left, which an engine may still be reading."""
        if not self._has_adopted:
            found = (f"{self._folder}/{name}" for name in self._store.names(self._folder))
            self.renew([path for path in found if path not in self._ends])
            self._has_adopted = True

    def ended(self, time: float) -> list[str]:
        with self._lock:
            return [path for path, end in self._ends.items() if end <= time]

    def remove(self, paths: Iterable[str]) -> None:
        for path in paths:
            self._store.remove(path)
            with self._lock:
                self._ends.pop(path, None)
