"""Flink SQL. forebay runs definitions and writes itself, and hands queries to DuckDB."""
