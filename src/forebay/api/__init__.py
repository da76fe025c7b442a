"""The public classes, which `forebay` exports."""

from forebay.api.connection import Connection, connect
from forebay.api.result import Result
from forebay.api.stream import Changes, Stream
from forebay.api.table import Commit, Table

__all__ = ["Changes", "Commit", "Connection", "Result", "Stream", "Table", "connect"]
