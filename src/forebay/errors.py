"""Errors, grouped by what the caller does next."""

import difflib
from collections.abc import Iterable


class Error(Exception):
    """Base of every error that forebay raises."""


class InvalidError(Error):
    """The statement, option or data was refused, and nothing changed. Fix the call."""


class NotFoundError(InvalidError):
    """A database, table, column or partition does not exist."""


class UnavailableError(Error):
    """The warehouse, the disk or the lake cannot do this now, and nothing changed. Retry."""


class UnknownOutcomeError(Error):
    """A commit is there whole or not at all. Reopen the warehouse and look."""


class ExpiredError(Error):
    """Retention has removed what a reader still needed. Read again from a newer point."""


class CorruptionError(Error):
    """A stored file is damaged or missing. Restore it."""


class OptionWarning(UserWarning):
    """A tuning option of Fluss, Paimon or Flink was accepted but has no meaning here."""


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """Return a sentence that suggests the closest known name, or an empty string."""
    by_lower = {candidate.lower(): candidate for candidate in known}
    close = difflib.get_close_matches(name.lower(), by_lower, n=1, cutoff=0.6)
    return f" Did you mean '{by_lower[close[0]]}'?" if close else ""
