"""The `forebay` command."""

from forebay.cli.app import main

__all__ = ["main"]
