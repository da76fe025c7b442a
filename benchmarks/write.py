"""Workloads U and S on forebay and its embedded peers."""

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
from benchmarks.systems import PEERS, SYSTEMS, Store, open_store
from benchmarks.workloads import WORKLOADS, commits

NAMES = ["forebay", *PEERS, "append"]
WARM_UP_ROWS = 100
FAR_BEHIND = 1.5  # times the fastest peer's time

Create = Callable[[Path, pa.Schema], Store]


class Timing(NamedTuple):
    write: float
    read_back: float


def sections(run: Run, names: Sequence[str]) -> Iterator[str]:
    for title in ("U", "S"):
        yield section(run, names, title)


def section(run: Run, names: Sequence[str], title: str) -> str:
    workload = WORKLOADS[title].scaled(run.scale)
    events = workload.events()
    files = run.save("events", events), run.save("expected", answers.merged(events))
    jobs = {name: partial(measure, name, workload.rows_per_commit, *files) for name in names}
    timings = run.alternate(jobs, beaten=_far_behind)
    seconds = {name: [each.write for each in timings[name]] for name in names}
    run.ratios.record(title, seconds, "forebay", *PEERS)
    columns = {
        "Read back, s": {n: f"{median(each.read_back for each in timings[n]):.2f}" for n in names},
        "Commit": {name: SYSTEMS[name].durability for name in names},
    }
    note = f"{workload}. Reading every row back is no part of the other columns."
    return report.rates(f"Write: workload {title}", note, workload.rows, seconds, columns)


def measure(name: str, rows_per_commit: int, events: Path, expected: Path, folder: Path) -> Timing:
    batches = commits(load(events), rows_per_commit)
    timing, result = time_store(partial(open_store, name), batches, folder)
    answers.check(result, load(expected))
    return timing


def time_store(
    create: Create, batches: Sequence[pa.Table], folder: Path
) -> tuple[Timing, pa.Table]:
    """Times from the first write until `close` returns, then reopens and reads every row."""
    schema = batches[0].schema
    # A throwaway store takes the lazy imports. Its second commit meets stored keys.
    _write(_create_in(folder / "warm-up", create, schema), [batches[0][:WARM_UP_ROWS]] * 2)
    store = _create_in(folder / "measured", create, schema)
    os.sync()
    start = perf_counter()
    _write(store, batches)
    closed = perf_counter()
    result = store.read_back()
    return Timing(closed - start, perf_counter() - closed), result


def _create_in(folder: Path, create: Create, schema: pa.Schema) -> Store:
    folder.mkdir()
    return create(folder, schema)


def _write(store: Store, batches: Sequence[pa.Table]) -> None:
    for batch in batches:
        store.commit(batch)
    store.close()


def _far_behind(timings: dict[str, list[Timing]]) -> list[str]:
    best = {name: min(each.write for each in timings[name]) for name in timings if name in PEERS}
    return [name for name in best if best[name] > FAR_BEHIND * min(best.values())]
