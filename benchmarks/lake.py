"""Writing until every row is in a Paimon table: forebay with tiering, beside Java Paimon."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import NamedTuple

import pyarrow as pa

from benchmarks import answers, report
from benchmarks.jvm import WARM_UP_SHARE, Jvm, jvm, load_records, save_records, version
from benchmarks.runner import Run, load
from benchmarks.systems.tiered import Tiered
from benchmarks.tables import PAIMON_AGGREGATION, SQL_TYPES
from benchmarks.workloads import WORKLOADS, commits
from benchmarks.write import time_store

NAMES = ["forebay", "forebay-each-commit", "paimon"]
# As Paimon's docs advise for throughput, no commit waits for the lookup or for compaction.
LOOKUP_CHANGELOG = {
    "changelog-producer": "lookup",
    "lookup-wait": "false",
    "num-sorted-run.stop-trigger": str(2**31 - 1),
    "sort-spill-threshold": "10",
}


class Case(NamedTuple):
    answer: Callable[[pa.Table], pa.Table]
    options: Mapping[str, str]
    paimon_options: Mapping[str, str]
    commit: Mapping[str, str]  # of each system that takes part


CASES = {
    "U": Case(
        answers.merged,
        PAIMON_AGGREGATION,
        LOOKUP_CHANGELOG,
        {
            "forebay": "fsync, with the full changelog; tiered each second and at the end",
            "forebay-each-commit": "fsync, with the full changelog; tiered before the next",
            "paimon": "**no fsync**; the lookup changelog follows in the background",
        },
    ),
    "W": Case(
        answers.latest,
        {},
        {},
        {
            "forebay": "fsync, with the full changelog; then tiered",
            "paimon": "**no fsync, no changelog**",
        },
    ),
}


def sections(run: Run, names: Sequence[str]) -> Iterator[str]:
    with ExitStack() as running:
        java, versions = None, ""
        if "paimon" in names:
            java = running.enter_context(jvm("PaimonWriter.java", "paimon-java", run.folder))
            versions = f" Java Paimon is {version('paimon-java', 'paimon-bundle')}."
        for title, case in CASES.items():
            workload = WORKLOADS[title].scaled(run.scale)
            if systems := [name for name in names if name in case.commit]:
                jobs = _jobs(run, case, workload.events(), workload.rows_per_commit, java)
                seconds = run.alternate({name: jobs[name] for name in systems}, ["paimon"])
                run.ratios.record(f"lake {title}", seconds, "forebay", "paimon")
                heading, note = f"Into the lake: workload {title}", f"{workload}.{versions}"
                yield report.rates(heading, note, workload.rows, seconds, {"Commit": case.commit})


def _jobs(
    run: Run, case: Case, events: pa.Table, rows_per_commit: int, java: Jvm | None
) -> dict[str, Callable[[Path], float]]:
    inputs, expected = run.save("events", events), run.save("expected", case.answer(events))
    ours = partial(with_forebay, case.options, rows_per_commit, inputs, expected)
    jobs = {"forebay": partial(ours, False), "forebay-each-commit": partial(ours, True)}
    if java:
        options = {"bucket": "1", **case.options, **case.paimon_options}
        paimon, records = (
            JavaPaimon(java, events.schema, options, rows_per_commit),
            run.folder / "records",
        )
        with TemporaryDirectory(dir=run.folder) as folder:
            paimon.write(
                save_records(events[: len(events) // WARM_UP_SHARE], records), Path(folder)
            )
        jobs["paimon"] = partial(paimon.measure, save_records(events, records), expected)
    return jobs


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
