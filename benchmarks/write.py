"""Workloads U and S on forebay and its peers."""

import os
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import NamedTuple

import pyarrow as pa

from benchmarks import answers, report
from benchmarks.runner import Run, load
from benchmarks.systems import SYSTEMS, Store, open_store
from benchmarks.workloads import WORKLOADS, Workload, commits

NAMES = list(SYSTEMS)
WARM_UP_ROWS = 100


class Timing(NamedTuple):
    write: float
    read_back: float


def sections(run: Run, names: Sequence[str]) -> Iterator[str]:
    for title, full_size in WORKLOADS.items():
        workload = full_size.scaled(run.scale)
        events = workload.events()
        files = run.save("events", events), run.save("expected", answers.merged(events))
        jobs = {name: partial(measure, name, workload.rows_per_commit, *files) for name in names}
        yield _section(title, workload, run.alternate(jobs))


def measure(name: str, rows_per_commit: int, events: Path, expected: Path, folder: Path) -> Timing:
    batches = commits(load(events), rows_per_commit)
    timing, result = time_store(partial(open_store, name), batches, folder)
    answers.check(result, load(expected))
    return timing


def time_store(
    create: Callable[[Path], Store], batches: Sequence[pa.Table], folder: Path
) -> tuple[Timing, pa.Table]:
    """Times from the first write until `close` returns, then reopens and reads every row."""
    # A throwaway store takes the lazy imports. Its second commit meets stored keys.
    _write(_create_in(folder / "warm-up", create), [batches[0][:WARM_UP_ROWS]] * 2)
    store = _create_in(folder / "measured", create)
    os.sync()
    start = perf_counter()
    _write(store, batches)
    closed = perf_counter()
    result = store.read_back()
    return Timing(closed - start, perf_counter() - closed), result


def _create_in(folder: Path, create: Callable[[Path], Store]) -> Store:
    folder.mkdir()
    return create(folder)


def _write(store: Store, batches: Sequence[pa.Table]) -> None:
    for batch in batches:
        store.commit(batch)
    store.close()


def _section(title: str, workload: Workload, timings: dict[str, list[Timing]]) -> str:
    seconds = {name: [timing.write for timing in rounds] for name, rounds in timings.items()}
    ranking = sorted(seconds, key=lambda name: median(seconds[name]))
    baseline = "forebay" if "forebay" in seconds else ranking[0]
    note = (
        f"{workload.rows:,} events on {workload.keys:,} keys, {workload.rows_per_commit:,} to a "
        "commit. Reading every row back is no part of the other columns."
    )
    header = [
        "System",
        "Seconds",
        "Thousand rows/s",
        f"Time / {baseline}",
        "Read back, s",
        "Commit",
    ]
    rows = [
        [
            name,
            report.spread(seconds[name]),
            f"{workload.rows / median(seconds[name]) / 1000:,.0f}",
            report.ratio(seconds[name], seconds[baseline]),
            f"{median(timing.read_back for timing in timings[name]):.2f}",
            SYSTEMS[name].durability,
        ]
        for name in ranking
    ]
    return report.section(f"Write: workload {title}", note, header, rows)
