"""Whether write rate, memory and the time to open hold up as a table grows tenfold."""

import multiprocessing
import os
import re
import signal
import threading
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from statistics import median
from time import perf_counter, sleep

import numpy as np

import forebay
from benchmarks import report
from benchmarks.answers import WrongAnswerError
from benchmarks.runner import Run, in_fresh_process
from benchmarks.tables import create_table
from benchmarks.workloads import SCHEMA, rows_for, scaled

LAKE = {"table.datalake.enabled": "true", "table.datalake.freshness": "10s"}
TABLES = {
    "5-million-keys": (5_000_000, {}),
    "50-million-keys": (50_000_000, {}),
    "50-million-keys-lake": (50_000_000, LAKE),
}
NAMES = list(TABLES)
ROWS_PER_COMMIT, COMMITS_BEFORE_KILL = 50_000, 12
_SCATTER = 0x9E3779B1  # odd, so that multiples stay distinct


def sections(run: Run, names: Sequence[str]) -> Iterator[str]:
    rows, rates = [], []
    for name in names:
        size, options = TABLES[name]
        keys, folder = scaled(size, run.scale), run.folder / name
        job = partial(load_and_query, keys, options)
        seconds, query, peak = in_fresh_process(name, job, folder)
        clean = median(in_fresh_process(name, time_to_open, folder) for _ in range(run.rounds))
        killed = median(open_after_a_kill(name, folder) for _ in range(run.rounds))
        rates.append(keys / seconds)
        figures = [f"{rates[-1] / 1000:,.0f}", f"{rates[-1] / rates[0]:.2f}", f"{query:.1f}"]
        times = [f"{1000 * each:.0f}" for each in (clean, killed)]
        label = f"{keys:,}, with a lake" if options else f"{keys:,}"
        rows.append([label, *figures, f"{peak / 1e6:,.0f}", *times])
    note = (
        f"Distinct keys in scattered order, {ROWS_PER_COMMIT:,} to a commit, loaded once and timed "
        "until `close` returns. The query is `COUNT(*)` and `SUM` over all rows. Memory is the "
        "peak of anonymous memory over both. Opening includes the first `get`."
    )
    header = ["Keys", "Thousand rows/s", "Rate / smallest", "Query, s", "Memory, MB"]
    yield report.section("Scale", note, [*header, "Open, ms", "After a kill, ms"], rows)


class PeakMemory(threading.Thread):
    bytes = 0

    def run(self) -> None:
        while True:
            found = re.search(r"RssAnon:\s*(\d+) kB", Path("/proc/self/status").read_text())
            self.bytes = max(self.bytes, int(found[1]) * 1024)
            sleep(0.02)


def load_and_query(keys: int, options: Mapping[str, str], folder: Path) -> tuple[float, float, int]:
    memory, random, total = PeakMemory(daemon=True), np.random.default_rng(0), 0
    memory.start()
    template = rows_for(np.arange(ROWS_PER_COMMIT), random)
    with forebay.connect(folder) as db:
        db.sql(create_table(SCHEMA, "id", options))
        start = perf_counter()
        for first in range(0, keys, ROWS_PER_COMMIT):
            ids = np.arange(first, min(first + ROWS_PER_COMMIT, keys)) * _SCATTER % (1 << 32)
            rows = template[: len(ids)].set_column(0, SCHEMA.field(0), [ids])
            db.table("t").write(rows)
            total += int(rows["amount"].to_numpy().sum())
    loaded = perf_counter()
    with forebay.connect(folder) as db:
        if db.sql("SELECT COUNT(*), SUM(amount) FROM t").fetchall() != [(keys, total)]:
            raise WrongAnswerError("the table does not hold the rows that were written")
    return loaded - start, perf_counter() - loaded, memory.bytes


def time_to_open(folder: Path) -> float:
    connect, _ = forebay.connect, rows_for(np.arange(1), np.random.default_rng(0))  # the imports
    start = perf_counter()
    with connect(folder) as db:
        if db.table("t").get(0) is None:
            raise WrongAnswerError("the first key is missing")
        return perf_counter() - start


def open_after_a_kill(name: str, folder: Path) -> float:
    writer = multiprocessing.get_context("spawn").Process(target=write_and_die, args=(folder,))
    writer.start()
    writer.join()
    return in_fresh_process(name, time_to_open, folder)


def write_and_die(folder: Path) -> None:
    db, random = forebay.connect(folder), np.random.default_rng(1)
    for _ in range(COMMITS_BEFORE_KILL):
        db.table("t").write(rows_for(-random.integers(1, 1 << 40, ROWS_PER_COMMIT), random))
    os.kill(os.getpid(), signal.SIGKILL)
