"""The shape of Paimon's own writer benchmark: forebay with tiering, beside Java Paimon."""

from collections.abc import Iterator, Sequence

from benchmarks import answers, lake
from benchmarks.runner import Run

COMMITS = {
    "forebay": "fsync, with the full changelog; then tiered",
    "paimon": "**no fsync, no changelog**",
}
NAMES = list(COMMITS)


def sections(run: Run, names: Sequence[str]) -> Iterator[str]:
    yield lake.section(run, names, lake.Case("W", answers.latest, {}, {}, COMMITS))
