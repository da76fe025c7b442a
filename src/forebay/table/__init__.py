"""The write path of one table, and the views of it that readers pin.

write -> cast to schema -> find old rows -> merge -> log (one fsync) -> state
"""

from forebay.table.reader import TableReader
from forebay.table.view import View
from forebay.table.writer import TableWriter

__all__ = ["TableReader", "TableWriter", "View"]
