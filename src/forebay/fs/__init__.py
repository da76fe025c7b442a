"""The world outside: files, clock and randomness. Tests replace all three."""

from forebay.fs.environment import Environment, Settings
from forebay.fs.files import Bytes, File, Files

__all__ = ["Bytes", "Environment", "File", "Files", "Settings"]
