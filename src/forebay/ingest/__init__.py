"""Loads files into tables: one commit per file, in bounded memory."""

from forebay.ingest.load import check_file, load_file

__all__ = ["check_file", "load_file"]
