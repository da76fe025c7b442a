"""`forebay load`."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from forebay.api import connect
from forebay.cli.terminal import harmless, plural, say
from forebay.ingest import check_file, load_file


def run_load(warehouse: str, table_name: str, files: list[Path], source: str | None) -> None:
    """Stop at the first file that fails. Those before it stay committed."""
    # A mistyped name should neither create a warehouse nor leave the job half done.
    for path in files:
        check_file(path)
    connect(warehouse, read_only=True).close()

    with connect(warehouse) as db:
        table = db.table(table_name)
        write = partial(table.write, source=source)
        for path in files:
            with _progress_bar(path) as on_progress:
                commit = load_file(path, table._definition, write, on_progress)
            say(f"{path}: {plural(commit.rows, 'row')} written to {table_name}")


@contextmanager
def _progress_bar(path: Path) -> Iterator[Callable[[float], None]]:
    with Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeRemainingColumn(),
        console=Console(stderr=True),
        transient=True,
        disable=not sys.stderr.isatty(),
    ) as progress:
        task = progress.add_task(harmless(path.name), total=1)
        yield lambda fraction: progress.update(task, completed=fraction)
