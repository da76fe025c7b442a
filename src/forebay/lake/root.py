"""Where a warehouse keeps its lake tables."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from forebay.catalog.definition import Definition
from forebay.fs import Environment
from forebay.lake.format import Lake
from forebay.lake.paimon import PaimonLake
from forebay.lake.store import Store


@dataclass(frozen=True)
class LakeRoot:
    env: Environment
    warehouse: Path
    location: str
    options: Mapping[str, str] = field(repr=False)  # they may hold credentials

    def store(self, folder: str) -> Store:
        return Store(self.env.files, Path(self.location) / folder)

    def open(self, table: Definition) -> Lake:
        store = self.store(f"{table.storage.lake_format}/{table.database}.db/{table.name}")
        return PaimonLake(self.env, store, table)
