"""The public classes, which `forebay` exports."""

from forebay.api.connection import Connection, connect
from forebay.api.result import Result
from forebay.api.table import Commit, Table

__all__ = ["Commit", "Connection", "Result", "Table", "connect"]
