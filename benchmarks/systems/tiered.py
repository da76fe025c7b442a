"""forebay with a Paimon lake, which holds every row by the time that `close` returns."""

from collections.abc import Mapping
from pathlib import Path

import pyarrow as pa

from benchmarks.systems.forebay import Forebay

LAKE = {"table.datalake.enabled": "true", "table.datalake.freshness": "1s"}


class Tiered(Forebay):
    def __init__(
        self, folder: Path, schema: pa.Schema, options: Mapping[str, str], each_commit: bool
    ) -> None:
        super().__init__(folder, schema, options={**options, **LAKE})
        self._each_commit = each_commit

    def commit(self, batch: pa.Table) -> None:
        super().commit(batch)
        if self._each_commit:
            self._table.tier()

    def close(self) -> None:
        self._table.tier()
        super().close()

    def read_back(self) -> pa.Table:
        """The lake alone, as another engine finds it."""
        from benchmarks.systems.paimon import read_lake  # only now that the timer has stopped

        return read_lake(Path(self.warehouse, "lake", "paimon"))
