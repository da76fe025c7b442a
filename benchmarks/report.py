"""Markdown for the results and for the machine that they come from."""

import os
import platform
import sqlite3
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from statistics import median

PACKAGES = ["forebay", "pyarrow", "numpy", "duckdb", "rocksdict", "deltalake", "pypaimon-rust"]
MEMORY_BYTES = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def section(title: str, note: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(cells)} |" for cells in (header, ["---"] * len(header), *rows)]
    return "\n".join([f"## {title}", "", note, "", *lines, ""])


def spread(samples: Sequence[float], digits: int = 2) -> str:
    """The median, then the range. A single sample has none."""
    if len(samples) == 1:
        return f"{samples[0]:,.{digits}f}"
    low, middle, high = (f"{pick(samples):,.{digits}f}" for pick in (min, median, max))
    return f"{middle} ({low} to {high})"


def ratio(samples: Sequence[float], baseline: Sequence[float]) -> str:
    return f"{median(samples) / median(baseline):.2f}"


def rates(
    title: str,
    note: str,
    rows: int,
    seconds: Mapping[str, Sequence[float]],
    columns: Mapping[str, Mapping[str, str]],
) -> str:
    """Systems that wrote the same rows, the fastest first. `columns` have a cell for each."""
    ranking = sorted(seconds, key=lambda name: median(seconds[name]))
    baseline = next((name for name in seconds if name.startswith("forebay")), ranking[0])
    header = ["System", "Seconds", "Thousand rows/s", f"Time / {baseline}", *columns]
    table = [
        [
            name,
            spread(seconds[name]),
            f"{rows / median(seconds[name]) / 1000:,.0f}",
            ratio(seconds[name], seconds[baseline]),
            *(cells[name] for cells in columns.values()),
        ]
        for name in ranking
    ]
    return section(title, note, header, table)


def machine(scale: float) -> str:
    rows = [
        ("Processor", processor()),
        ("Memory", f"{MEMORY_BYTES / 2**30:.0f} GiB"),
        ("System", f"{platform.system()} {platform.release()}"),
        ("Python", platform.python_version()),
        ("SQLite", sqlite3.sqlite_version),
    ]
    for package in PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            rows.append((package, metadata.version(package)))
    note = f"Scale: {scale:g}. Figures are medians, and several rounds add their range."
    return section("Hardware and versions", note, ["Part", "Version or size"], rows)


def processor() -> str:
    return f"{_model()}, {os.cpu_count()} cores"


def _model() -> str:
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.machine()
