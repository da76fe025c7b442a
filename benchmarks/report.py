"""Markdown for the results and for the machine that they come from."""

import os
import platform
import sqlite3
from collections.abc import Iterable, Sequence
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from statistics import median

PACKAGES = ["forebay", "pyarrow", "numpy", "duckdb", "rocksdict", "deltalake", "pypaimon-rust"]


def section(title: str, note: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(cells)} |" for cells in (header, ["---"] * len(header), *rows)]
    return "\n".join([f"## {title}", "", note, "", *lines, ""])


def spread(samples: Sequence[float], digits: int = 2) -> str:
    """The median, then the range."""
    low, middle, high = (f"{pick(samples):,.{digits}f}" for pick in (min, median, max))
    return f"{middle} ({low} to {high})"


def ratio(samples: Sequence[float], baseline: Sequence[float]) -> str:
    return f"{median(samples) / median(baseline):.2f}"


def machine(rounds: int, scale: float) -> str:
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    rows = [
        ("Processor", f"{_processor()}, {os.cpu_count()} cores"),
        ("Memory", f"{memory:.0f} GiB"),
        ("System", f"{platform.system()} {platform.release()}"),
        ("Python", platform.python_version()),
        ("SQLite", sqlite3.sqlite_version),
    ]
    for package in PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            rows.append((package, metadata.version(package)))
    note = f"Rounds: {rounds}. Scale: {scale:g}. Times are medians, with their range in brackets."
    return section("Hardware and versions", note, ["Part", "Version or size"], rows)


def _processor() -> str:
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.machine()
