"""The seeded input of the benchmarks."""

from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

LABEL_LENGTH = 10
SCHEMA = pa.schema(
    [
        pa.field("id", pa.int64(), nullable=False),
        ("amount", pa.int64()),
        ("peak", pa.float64()),
        ("label", pa.string()),
        ("stamp", pa.int64()),
    ]
)


@dataclass(frozen=True)
class Workload:
    """Events on evenly drawn keys, and how many of them go into a commit."""

    rows: int
    keys: int
    rows_per_commit: int

    def scaled(self, scale: float) -> "Workload":
        return replace(self, rows=scaled(self.rows, scale), keys=scaled(self.keys, scale))

    def events(self) -> pa.Table:
        random = np.random.default_rng(0)
        return rows_for(random.integers(self.keys, size=self.rows), random)


WORKLOADS = {
    "U": Workload(rows=2_000_000, keys=1_000_000, rows_per_commit=50_000),
    "S": Workload(rows=200_000, keys=1_000_000, rows_per_commit=1_000),
}


def scaled(count: int, scale: float) -> int:
    return max(1, round(count * scale))


def rows_for(ids: np.ndarray, random: np.random.Generator) -> pa.Table:
    count = len(ids)
    letters = random.integers(ord("a"), ord("z") + 1, (count, LABEL_LENGTH), dtype=np.uint8)
    columns = [
        ids,
        random.integers(1_000, size=count),
        random.random(count),
        pa.array(letters.view(f"S{LABEL_LENGTH}").ravel(), pa.string()),
        random.integers(1 << 40, size=count),
    ]
    return pa.table(columns, schema=SCHEMA)


def commits(events: pa.Table, size: int) -> list[pa.Table]:
    """Cuts `events` into tables with buffers of their own, as a stream would bring them."""
    return [
        events.take(np.arange(start, min(start + size, len(events))))
        for start in range(0, len(events), size)
    ]
