"""Workload U with skewed keys and with UUID keys, on forebay and its embedded peers."""

from collections.abc import Iterator, Sequence

from benchmarks import write
from benchmarks.runner import Run
from benchmarks.systems import PEERS

NAMES = ["forebay", *PEERS]


def sections(run: Run, names: Sequence[str]) -> Iterator[str]:
    for title in ("UUID", "Zipf"):
        yield write.section(run, names, title)
