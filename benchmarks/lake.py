"""Writing until every row is in a Paimon table: forebay with tiering, beside Java Paimon."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import NamedTuple

import pyarrow as pa

from benchmarks import answers, report
from benchmarks.jvm import Jvm, jvm, load_records, save_records, version, warm_up_records
from benchmarks.runner import Run, load
from benchmarks.systems.tiered import Tiered
from benchmarks.tables import PAIMON_AGGREGATION, SQL_TYPES
from benchmarks.workloads import WORKLOADS, commits
from benchmarks.write import time_store

COMMITS = {
    "forebay": "fsync, with the full changelog; tiered each second and at the end",
    "forebay-each-commit": "fsync, with the full changelog; tiered before the next",
    "paimon": "**no fsync**; the lookup changelog follows in the background",
}
NAMES = list(COMMITS)
# As Paimon's docs advise for throughput, no commit waits for the lookup or for compaction.
LOOKUP_CHANGELOG = {
    "changelog-producer": "lookup",
    "lookup-wait": "false",
    "num-sorted-run.stop-trigger": str(2**31 - 1),
    "sort-spill-threshold": "10",
    "lookup.cache-spill-compression": "none",
}


class Case(NamedTuple):
    workload: str
    answer: Callable[[pa.Table], pa.Table]
    options: Mapping[str, str]
    paimon_options: Mapping[str, str]
    commits: Mapping[str, str]


def sections(run: Run, names: Sequence[str]) -> Iterator[str]:
    case = Case("U", answers.merged, PAIMON_AGGREGATION, LOOKUP_CHANGELOG, COMMITS)
    yield section(run, names, case)


def section(run: Run, names: Sequence[str], case: Case) -> str:
    workload = WORKLOADS[case.workload].scaled(run.scale)
    events, note = workload.events(), f"{workload}."
    inputs, expected = run.save("events", events), run.save("expected", case.answer(events))
    ours = partial(with_forebay, case.options, workload.rows_per_commit, inputs, expected)
    jobs = {"forebay": partial(ours, False), "forebay-each-commit": partial(ours, True)}
    with ExitStack() as running:
        if "paimon" in names:
            note += f" Java Paimon is {version('paimon-java', 'paimon-bundle')}."
            java = running.enter_context(jvm("PaimonWriter.java", "paimon-java", run.folder))
            options = {"bucket": "1", **case.options, **case.paimon_options}
            paimon = JavaPaimon(java, events.schema, options, workload.rows_per_commit)
            paimon.write(warm_up_records(events, run.folder), run.folder / "warm-up")
            records = save_records(events, run.folder / "records")
            jobs["paimon"] = partial(paimon.measure, records, expected)
        seconds = run.alternate({name: jobs[name] for name in names}, resident=["paimon"])
    run.ratios.record(f"lake {case.workload}", seconds, "forebay", "paimon")
    title = f"Into the lake: workload {case.workload}"
    return report.rates(title, note, workload.rows, seconds, {"Commit": case.commits})


def with_forebay(
    options: Mapping[str, str],
    rows_per_commit: int,
    events: Path,
    expected: Path,
    each_commit: bool,
    folder: Path,
) -> float:
    create = partial(Tiered, options=options, each_commit=each_commit)
    timing, result = time_store(create, commits(load(events), rows_per_commit), folder)
    answers.check(result, load(expected))
    return timing.write


class JavaPaimon(NamedTuple):
    java: Jvm
    schema: pa.Schema
    options: Mapping[str, str]
    rows_per_commit: int

    def write(self, records: Path, folder: Path) -> float:
        columns = {field.name: SQL_TYPES[field.type] for field in self.schema}
        self.java.call("create", warehouse=folder, columns=columns, options=self.options)
        os.sync()
        start = perf_counter()
        self.java.call("write", file=records, rows_per_commit=self.rows_per_commit)
        return perf_counter() - start

    def measure(self, records: Path, expected: Path, folder: Path) -> float:
        seconds = self.write(records, folder)
        # pypaimon-rust would count twice the sums that a lookup has already merged.
        self.java.call("read", file=folder / "rows")
        answers.check(load_records(folder / "rows", self.schema), load(expected))
        return seconds
