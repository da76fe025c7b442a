"""The systems that take workload U and its variants, each in the fastest form found for it.

All keep one row per `id`: the sum of `amount`, the greatest `peak`, the last `label` and `stamp`.
"""

from importlib import import_module
from pathlib import Path
from typing import NamedTuple, Protocol

import pyarrow as pa


class Store(Protocol):
    """An empty table, created in the folder and with the schema that its constructor is given."""

    def commit(self, batch: pa.Table) -> None: ...

    def close(self) -> None:
        """Returns when the background work has ended too."""

    def read_back(self) -> pa.Table:
        """Reopens the closed table and returns its merged rows."""


class System(NamedTuple):
    module: str
    store: str
    durability: str


SYSTEMS = {
    "forebay": System("forebay", "Forebay", "fsync, with the full changelog"),
    "duckdb": System("duckdb", "DuckDB", "fsync of the WAL"),
    "sqlite": System("sqlite", "SQLite", "fsync of the WAL"),
    "rocksdb": System("rocksdb", "RocksDB", "fsync of the WAL"),
    "delta-rs": System("delta", "Delta", "**no fsync**"),
    "pypaimon-rust": System(
        "paimon", "Paimon", "fsync of files, not folders; **merges only when read**"
    ),
    "append": System("append", "Append", "fsync; **the limit**, merges nothing"),
}


PEERS = ["duckdb", "sqlite", "rocksdb", "delta-rs", "pypaimon-rust"]


def open_store(name: str, folder: Path, schema: pa.Schema) -> Store:
    """Imports the system only now, so that a process holds no other peer."""
    system = SYSTEMS[name]
    return getattr(import_module(f"{__name__}.{system.module}"), system.store)(folder, schema)
