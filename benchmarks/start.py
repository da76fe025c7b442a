"""From launching a server to its first acknowledged write, and its memory when idle after that."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from subprocess import Popen
from time import perf_counter, sleep
from typing import NamedTuple

import numpy as np

import forebay
from benchmarks import answers, report
from benchmarks.jvm import Jvm, load_records, save_records
from benchmarks.runner import Run
from benchmarks.systems import fluss
from benchmarks.systems.served import serve
from benchmarks.tables import AGGREGATION, create_table
from benchmarks.workloads import SCHEMA, rows_for

NAMES = ["forebay-server", "fluss"]
IDLE_SECONDS = 2
ROW = rows_for(np.arange(1), np.random.default_rng(0))


class Start(NamedTuple):
    seconds: float
    megabytes: float


def sections(run: Run, names: Sequence[str]) -> Iterator[str]:
    note = (
        "From launching the server on an empty folder, through creating a table, until one row is "
        f"acknowledged. Memory is the resident set of its processes {IDLE_SECONDS} s later."
    )
    with ExitStack() as running:
        jobs = {"forebay-server": start_forebay}
        if "fluss" in names:
            note += f" {fluss.versions()}"
            jobs["fluss"] = partial(
                start_fluss, running.enter_context(fluss.java_client(run.folder))
            )
        for name in names:  # warms the client and the page cache
            (run.folder / name).mkdir()
            jobs[name](run.folder / name, idle=0)
        starts = run.alternate({name: jobs[name] for name in names}, resident=names)
    seconds = {name: [each.seconds for each in starts[name]] for name in names}
    memory = {name: [each.megabytes for each in starts[name]] for name in names}
    run.ratios.record("start", seconds, *NAMES)
    run.ratios.record("memory", memory, *NAMES)
    rows = [[name, report.spread(seconds[name]), report.spread(memory[name], 0)] for name in names]
    yield report.section("Start and idle memory", note, ["Server", "Seconds", "MB"], rows)


def start_forebay(folder: Path, idle: float = IDLE_SECONDS) -> Start:
    start = perf_counter()
    with serve(folder) as server, forebay.connect(server.urls["flight"]) as db:
        db.sql(create_table(SCHEMA, "id", AGGREGATION))
        db.table("t").write(ROW)
        found = Start(perf_counter() - start, _megabytes_after(idle, [server.process]))
        answers.check(db.table("t").lookup([0]), ROW)
    return found


def start_fluss(java: Jvm, folder: Path, idle: float = IDLE_SECONDS) -> Start:
    records = save_records(ROW, folder / "records")
    start = perf_counter()
    with fluss.cluster(folder) as cluster:
        java.call("create", address=cluster.address)
        java.call("write", file=records, rows_per_commit=1)
        found = Start(perf_counter() - start, _megabytes_after(idle, cluster.processes.values()))
        java.call("read", file=folder / "changelog")
        java.call("disconnect")
    answers.check(load_records(folder / "changelog", SCHEMA), ROW)
    return found


def _megabytes_after(seconds: float, processes: Iterable[Popen]) -> float:
    sleep(seconds)
    statuses = [Path(f"/proc/{process.pid}/status").read_text() for process in processes]
    return sum(int(re.search(r"VmRSS:\s*(\d+) kB", text)[1]) for text in statuses) * 1024 / 1e6
