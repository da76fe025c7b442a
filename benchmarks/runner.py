"""Runs each measurement in a fresh process, taking turns so that noise falls on all alike."""

import multiprocessing
import sys
import tempfile
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import pyarrow as pa

from benchmarks.answers import WrongAnswerError

T = TypeVar("T")


@dataclass(frozen=True)
class Run:
    rounds: int
    scale: float
    folder: Path

    def alternate(self, jobs: Mapping[str, Callable[[Path], T]]) -> dict[str, list[T]]:
        """Calls every job once a round, with an empty folder, and returns their results."""
        results: dict[str, list[T]] = {name: [] for name in jobs}
        for number in range(1, self.rounds + 1):
            for name, job in jobs.items():
                print(f"round {number} of {self.rounds}: {name}", file=sys.stderr)
                with tempfile.TemporaryDirectory(dir=self.folder) as folder:
                    results[name].append(in_fresh_process(name, job, Path(folder)))
        return results

    def save(self, name: str, table: pa.Table) -> Path:
        """Stores a table for the measuring processes to `load`."""
        path = self.folder / f"{name}.arrow"
        with pa.ipc.new_file(path, table.schema) as file:
            file.write(table)
        return path


def load(path: Path) -> pa.Table:
    return pa.ipc.open_file(pa.memory_map(str(path))).read_all()


def in_fresh_process(name: str, job: Callable[[Path], T], folder: Path) -> T:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        try:
            return process.submit(job, folder).result()
        except WrongAnswerError as error:
            raise WrongAnswerError(f"{name} gave a wrong answer: {error}") from None
