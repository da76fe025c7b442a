"""Runs each measurement in a fresh process, taking turns so that noise falls on all alike."""

import multiprocessing
import sys
import tempfile
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import pyarrow as pa

from benchmarks.answers import WrongAnswerError
from benchmarks.targets import Ratios

T = TypeVar("T")
Job = Callable[[Path], T]


@dataclass(frozen=True)
class Run:
    rounds: int
    scale: float
    folder: Path
    ratios: Ratios

    def alternate(
        self,
        jobs: Mapping[str, Job[T]],
        resident: Collection[str] = (),
        beaten: Callable[[dict[str, list[T]]], Collection[str]] = lambda _: (),
    ) -> dict[str, list[T]]:
        """Calls every job once a round, with an empty folder, and returns their results.

        A `resident` job drives a warm JVM, and so stays in this process. `beaten` names, from the
        results so far, the jobs that need no further round.
        """
        results: dict[str, list[T]] = {name: [] for name in jobs}
        out: Collection[str] = ()
        for number in range(1, self.rounds + 1):
            for name in (name for name in jobs if name not in out):
                print(f"round {number} of {self.rounds}: {name}", file=sys.stderr)
                run = _in_this_process if name in resident else in_fresh_process
                with tempfile.TemporaryDirectory(dir=self.folder) as folder:
                    results[name].append(run(name, jobs[name], Path(folder)))
            out = beaten(results)
        return results

    def save(self, name: str, table: pa.Table) -> Path:
        """Stores a table for the measuring processes to `load`."""
        path = self.folder / f"{name}.arrow"
        with pa.ipc.new_file(path, table.schema) as file:
            file.write(table)
        return path


def load(path: Path) -> pa.Table:
    return pa.ipc.open_file(pa.memory_map(str(path))).read_all()


def in_fresh_process(name: str, job: Job[T], folder: Path) -> T:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_in_this_process, name, job, folder).result()


def _in_this_process(name: str, job: Job[T], folder: Path) -> T:
    try:
        return job(folder)
    except WrongAnswerError as error:
        raise WrongAnswerError(f"{name} gave a wrong answer: {error}") from None
