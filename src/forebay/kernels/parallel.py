"""Lets a second core help with kernels, which mostly wait for memory."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache
from typing import Any, TypeVar

T = TypeVar("T")

_WORTHWHILE_ROWS = 1 << 13


@cache
def _helpers(process: int) -> ThreadPoolExecutor:
    """Threads do not survive a fork, so each process has its own."""
    return ThreadPoolExecutor(os.cpu_count(), "forebay-helper")


def together(tasks: Sequence[Callable[[], T]], rows: int) -> list[T]:
    """Run independent tasks over that many rows each.

    The first runs on the caller's thread. Only it may change a file or shared state, since after
    a Ctrl-C another may still be finishing when this returns.
    """
    if rows < _WORTHWHILE_ROWS or len(tasks) < 2:
        return [task() for task in tasks]
    results: list[Any] = [None] * len(tasks)
    queue = enumerate(tasks[1:], 1)

    def work() -> None:
        for number, task in queue:
            results[number] = task()

    try:
        helper = _helpers(os.getpid()).submit(work)
    except RuntimeError:  # the interpreter is shutting down
        return together(tasks, 0)
    try:
        results[0] = tasks[0]()
        work()
    finally:
        if not helper.cancel():
            wait([helper])
    if not helper.cancelled():
        helper.result()
    return results
