"""The commands and their arguments. Each imports its work late, so that `--help` is quick."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from forebay.cli.terminal import plain_failures
from forebay.errors import InvalidError

app = typer.Typer(
    help="A streaming lakehouse: merge on write, read at once, tier to an open lake table.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


class Format(StrEnum):
    TABLE = "table"
    CSV = "csv"
    JSON = "json"


Warehouse = Annotated[str, typer.Argument(metavar="WAREHOUSE", help="The warehouse's folder.")]
FormatOption = Annotated[
    Format, typer.Option("--format", help="How to print rows. json is one object per line.")
]


def main() -> None:
    with plain_failures():
        app(prog_name="forebay")


@app.command()
def sql(
    warehouse: Warehouse,
    commands: Annotated[
        list[str] | None,
        typer.Option("--command", "-c", metavar="SQL", help="Run these statements. Repeatable."),
    ] = None,
    files: Annotated[
        list[Path] | None,
        typer.Option("--file", "-f", metavar="FILE", help="Run this script. Repeatable."),
    ] = None,
    output_format: FormatOption = Format.TABLE,
    escape_formulas: Annotated[
        bool,
        typer.Option(
            "--escape-formulas", help="In CSV, put ' before text that a spreadsheet would run."
        ),
    ] = False,
) -> None:
    """Run SQL from -c, -f or standard input, or open a shell."""
    if commands and files:
        raise InvalidError("-c and -f cannot be combined. Give one of them.")
    if escape_formulas and output_format != Format.CSV:
        raise InvalidError("--escape-formulas applies only to CSV. Add --format csv.")
    from forebay.cli.output import Printer
    from forebay.cli.sql import run_sql

    run_sql(warehouse, commands or [], files or [], Printer(output_format, escape_formulas))


@app.command()
def load(
    warehouse: Warehouse,
    table: Annotated[str, typer.Argument(metavar="TABLE", help="A table, or database.table.")],
    files: Annotated[list[Path], typer.Argument(metavar="FILE...", help="Loaded in this order.")],
    source: Annotated[
        str | None, typer.Option(metavar="NAME", help="The feed that the rows come from.")
    ] = None,
) -> None:
    """Load CSV, JSON Lines or Parquet files, one commit each.

    A file may be zipped or gzipped. A file with a bad row is not loaded at all.
    """
    from forebay.cli.load import run_load

    run_load(warehouse, table, files, source)


@app.command()
def status(warehouse: Warehouse, output_format: FormatOption = Format.TABLE) -> None:
    """Show each table's engine, rows, bytes and tiering lag."""
    from forebay.cli.output import Printer
    from forebay.cli.status import run_status

    run_status(warehouse, Printer(output_format))


@app.command()
def demo() -> None:
    """Tour the merge engines and Union Read in a temporary warehouse."""
    from forebay.cli.demo import run_demo

    run_demo()
