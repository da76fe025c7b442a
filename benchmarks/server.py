"""Workload U through `forebay serve`, beside a real Fluss cluster and beside embedded forebay."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from time import perf_counter

import pyarrow as pa

import forebay
from benchmarks import answers, report, write
from benchmarks.jvm import Jvm, load_records, save_records, warm_up_records
from benchmarks.runner import Run, load
from benchmarks.systems import fluss
from benchmarks.systems.served import serve
from benchmarks.tables import AGGREGATION, create_table
from benchmarks.workloads import SCHEMA, U, commits

COLUMNS = {
    "Client": {
        "forebay-server": "forebay's",
        "forebay-java": "Fluss's, in Java",
        "fluss": "Fluss's, in Java",
        "embedded": "None: forebay in the same process",
    },
    "Commit": {
        "forebay-server": "fsync",
        "forebay-java": "fsync",
        "fluss": "**no fsync**",
        "embedded": "fsync",
    },
}
NAMES = list(COLUMNS["Client"])
FLUSS_OPTIONS = {"kv.rocksdb.block.cache-size": "512mb"}  # the default of 8 MB holds few keys


def sections(run: Run, names: Sequence[str]) -> Iterator[str]:
    workload = U.scaled(run.scale)
    events, note = workload.events(), f"{workload}. Each system logs the full changelog."
    files = run.save("events", events), run.save("expected", answers.merged(events))
    jobs = {"forebay-server": partial(own_client, *files), "embedded": partial(embedded, *files)}
    with ExitStack() as running:
        if resident := {"forebay-java", "fluss"}.intersection(names):
            note += f" {fluss.versions()}"
            java = running.enter_context(fluss.java_client(run.folder))
            client = JavaClient(java, events, load(files[1]), run.folder)
            jobs["forebay-java"] = client.to_forebay
        if "fluss" in names:
            cluster = running.enter_context(fluss.cluster(run.folder / "fluss", FLUSS_OPTIONS))
            client.warm_up(cluster.address)
            jobs["fluss"] = partial(client.to_fluss, cluster.address)
        seconds = run.alternate({name: jobs[name] for name in names}, resident)
    run.ratios.record("served", seconds, "forebay-server", "fluss")
    run.ratios.record("served/embedded", seconds, "forebay-server", "embedded")
    run.ratios.record("java", seconds, "forebay-java", "fluss")
    yield report.rates("Through a server: workload U", note, workload.rows, seconds, COLUMNS)


def embedded(events: Path, expected: Path, folder: Path) -> float:
    return write.measure("forebay", U.rows_per_commit, events, expected, folder).write


def own_client(events: Path, expected: Path, folder: Path) -> float:
    batches = commits(load(events), U.rows_per_commit)
    with serve(folder) as server, forebay.connect(server.urls["flight"]) as db:
        db.sql(create_table(SCHEMA, "id", AGGREGATION))
        for _ in range(2):  # the lazy imports, on both sides
            db.table("t").write(batches[0][: write.WARM_UP_ROWS])
        db.sql("DROP TABLE t")
        db.sql(create_table(SCHEMA, "id", AGGREGATION))
        table = db.table("t")
        os.sync()
        start = perf_counter()
        for batch in batches:
            table.write(batch)
        server.close()
        seconds = perf_counter() - start
        answers.check(server.read_back(), load(expected))
    return seconds


class JavaClient:
    def __init__(self, java: Jvm, events: pa.Table, expected: pa.Table, folder: Path) -> None:
        self._java, self._expected = java, expected
        self._records = save_records(events, folder / "records")
        self._warm_up_records = warm_up_records(events, folder)

    def warm_up(self, address: str) -> None:
        self._java.call("create", address=address)
        self._java.call("write", file=self._warm_up_records, rows_per_commit=U.rows_per_commit)
        self._java.call("drop")
        self._java.call("disconnect")

    def to_forebay(self, folder: Path) -> float:
        with serve(folder, "--fluss-port", "0") as server:
            address = server.urls["fluss"].rpartition("/")[2]
            self.warm_up(address)
            start = self._write(address)
            server.close()
            seconds = perf_counter() - start
            self._java.call("disconnect")
            answers.check(server.read_back(), self._expected)
        return seconds

    def to_fluss(self, address: str, folder: Path) -> float:
        start = self._write(address)
        seconds = perf_counter() - start
        self._java.call("read", file=folder / "changelog")
        self._java.call("drop")  # so that no compaction runs on in another system's turn
        self._java.call("disconnect")
        answers.check(answers.latest(load_records(folder / "changelog", SCHEMA)), self._expected)
        return seconds

    def _write(self, address: str) -> float:
        """Fills a new table, and returns when the writing began."""
        self._java.call("create", address=address)
        os.sync()
        start = perf_counter()
        self._java.call("write", file=self._records, rows_per_commit=U.rows_per_commit)
        return start
