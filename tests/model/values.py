"""Equality and order of values. NaN equals itself and is highest; -0.0 is below 0.0."""

import math
from collections import Counter


def identity(value):
    """Return a hashable stand-in that is equal exactly when the values are."""
    if isinstance(value, float):
        return repr(value)
    if isinstance(value, dict):
        return identity(list(value.items()))
    if isinstance(value, list | tuple):
        return tuple(map(identity, value))
    return value


def same(left, right):
    return identity(left) == identity(right)


def bag(values):
    """Return an identity that ignores order."""
    return frozenset(Counter(map(identity, values)).items())


def rank(value):
    """Return a sort key with NULL lowest. Python's order of strings is that of their UTF-8."""
    if value is None:
        return (0,)
    if isinstance(value, float):
        return (2,) if math.isnan(value) else (1, value, math.copysign(1, value))
    return (1, value)


def compare(left, right, descending=False):
    """Compare two sequences left to right. NULL is lowest in either direction."""
    for a, b in zip(left, right, strict=True):
        if rank(a) != rank(b):
            order = 1 if rank(a) > rank(b) else -1
            return -order if descending and a is not None and b is not None else order
    return 0
