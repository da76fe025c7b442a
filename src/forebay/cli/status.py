"""`forebay status`."""

from forebay.api import connect
from forebay.cli.output import Printer


def run_status(warehouse: str, printer: Printer) -> None:
    with connect(warehouse, read_only=True) as db:
        status = db._status()
    printer.rows(status.schema, status.to_batches())
