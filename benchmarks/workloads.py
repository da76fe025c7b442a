"""The seeded input of the benchmarks."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

LABEL_LENGTH, UUID_LENGTH = 10, 36
SCHEMA = pa.schema(
    [
        pa.field("id", pa.int64(), nullable=False),
        ("amount", pa.int64()),
        ("peak", pa.float64()),
        ("label", pa.string()),
        ("stamp", pa.int64()),
    ]
)


def even(rows: int, keys: int, random: np.random.Generator) -> pa.Table:
    return rows_for(random.integers(keys, size=rows), random)


def zipf(rows: int, keys: int, random: np.random.Generator) -> pa.Table:
    """The n-th most common key has a weight of 1/n. The common keys lie scattered."""
    weights = 1 / np.arange(1, keys + 1)
    return rows_for(
        random.choice(random.permutation(keys), rows, p=weights / weights.sum()), random
    )


def uuids(rows: int, keys: int, random: np.random.Generator) -> pa.Table:
    events, characters = even(rows, keys, random), _hex_digits((keys, UUID_LENGTH), random)
    characters[:, [8, 13, 18, 23]] = ord("-")
    field = pa.field("id", pa.string(), nullable=False)
    return events.set_column(0, field, _strings(characters).take(events["id"]))


def wide(rows: int, keys: int, random: np.random.Generator) -> pa.Table:
    """The rows of Paimon's TableWriterBenchmark: an INT key and 20 strings of hex digits."""
    columns = [random.integers(min(keys, 2**31), size=rows, dtype=np.int32)]
    columns += [_strings(_hex_digits((rows, LABEL_LENGTH), random)) for _ in range(20)]
    fields = [(f"f{number}", pa.string()) for number in range(1, len(columns))]
    return pa.table(
        columns, schema=pa.schema([pa.field("id", pa.int32(), nullable=False), *fields])
    )


@dataclass(frozen=True)
class Workload:
    """How many events are drawn on how many keys, and how many of them go into a commit."""

    rows: int
    keys: int
    rows_per_commit: int
    draw: Callable[[int, int, np.random.Generator], pa.Table] = even

    def scaled(self, scale: float) -> "Workload":
        return replace(self, rows=scaled(self.rows, scale), keys=scaled(self.keys, scale))

    def events(self) -> pa.Table:
        return self.draw(self.rows, self.keys, np.random.default_rng(0))

    def __str__(self) -> str:
        per_commit = min(self.rows, self.rows_per_commit)
        return f"{self.rows:,} events on {self.keys:,} keys, {per_commit:,} to a commit"


U = Workload(rows=2_000_000, keys=1_000_000, rows_per_commit=50_000)
WORKLOADS = {
    "U": U,
    "S": Workload(rows=200_000, keys=1_000_000, rows_per_commit=1_000),
    "Zipf": replace(U, draw=zipf),
    "UUID": replace(U, draw=uuids),
    "W": Workload(rows=3_000_000, keys=2**31 - 1, rows_per_commit=3_000_000, draw=wide),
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
        _strings(letters),
        random.integers(1 << 40, size=count),
    ]
    return pa.table(columns, schema=SCHEMA)


def commits(events: pa.Table, size: int) -> list[pa.Table]:
    """Cuts `events` into tables with buffers of their own, as a stream would bring them."""
    return [
        events.take(np.arange(start, min(start + size, len(events))))
        for start in range(0, len(events), size)
    ]


def fixed_width(strings: pa.ChunkedArray, length: int) -> np.ndarray:
    """Strings that all have this length, as NumPy's bytes."""
    array = strings.combine_chunks().cast(pa.binary(length))
    return np.frombuffer(array.buffers()[1], f"S{length}", len(array), array.offset * length)


def _hex_digits(shape: tuple[int, int], random: np.random.Generator) -> np.ndarray:
    digits = random.integers(16, size=shape, dtype=np.uint8)
    return digits + np.where(digits < 10, np.uint8(ord("0")), np.uint8(ord("a") - 10))


def _strings(characters: np.ndarray) -> pa.Array:
    """One string for each row of a matrix of ASCII."""
    count, length = characters.shape
    offsets = np.arange(count + 1, dtype=np.int32) * length
    return pa.StringArray.from_buffers(count, pa.py_buffer(offsets), pa.py_buffer(characters))
