"""forebay in a server of its own, written to by forebay's client on the same machine."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa

import forebay
from benchmarks.tables import AGGREGATION, create_table
from benchmarks.workloads import SCHEMA, rows_for


class Server:
    """`forebay serve` on free ports of loopback. `urls` has each door's."""

    def __init__(self, warehouse: Path, *arguments: str) -> None:
        command = [sys.executable, "-m", "forebay.cli", "serve", str(warehouse)]
        command += ["--flight-port", "0", "--http-port", "0", *arguments]
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
        self.urls = {}
        for line in self.process.stdout:
            if line == "Ready.\n":
                break
            self.urls |= dict([line.strip().split(": ")])

    def stop(self) -> None:
        self.process.terminate()
        self.process.communicate()


class Served:
    def __init__(self, folder: Path) -> None:
        self._warehouse = folder / "warehouse"
        self._server = Server(self._warehouse)
        db = forebay.connect(self._server.urls["flight"])
        for is_warm_up in (True, False):  # which takes the server's lazy imports
            db.sql(create_table(SCHEMA, "id", AGGREGATION))
            self._table = db.table("t")
            if is_warm_up:
                self._table.write(rows_for(np.arange(100), np.random.default_rng(0)))
                db.sql("DROP TABLE t")

    def commit(self, batch: pa.Table) -> None:
        self._table.write(batch)

    def close(self) -> None:
        self._server.stop()

    def read_back(self) -> pa.Table:
        with forebay.connect(self._warehouse, read_only=True) as db:
            return db.table("t").scan().to_arrow()
