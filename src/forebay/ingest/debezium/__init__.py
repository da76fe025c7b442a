"""Applies Debezium's JSON change events to a table, each once."""

from forebay.ingest.debezium.load import Counts, load_debezium

__all__ = ["Counts", "load_debezium"]
