"""Streaming mode: queries that follow a table, and jobs that write what they find."""
