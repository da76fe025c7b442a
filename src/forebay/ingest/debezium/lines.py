"""Cuts a stream that may never end into batches of whole lines."""

import select
import time
from collections.abc import Iterator
from typing import IO

from forebay.errors import InvalidError

BATCH_BYTES = 8 << 20
MAX_LINE_BYTES = 256 << 20
_READ_BYTES = 1 << 20
_PAUSE_MILLISECONDS = 20
_MAX_WAIT_SECONDS = 0.5


def line_batches(stream: IO[bytes]) -> Iterator[list[bytes]]:
    """A batch ends when it is full, when its first line has waited too long, or at a pause."""
    read = getattr(stream, "read1", stream.read)  # which returns what has arrived
    held, complete, deadline = bytearray(), 0, 0.0
    while chunk := read(_READ_BYTES):
        if not complete:
            deadline = time.monotonic() + _MAX_WAIT_SECONDS
        if end := chunk.rfind(b"\n") + 1:
            complete = len(held) + end
        held += chunk
        if not complete and len(held) > MAX_LINE_BYTES:
            raise InvalidError(f"it is longer than {MAX_LINE_BYTES >> 20} MiB, which no event is.")
        if complete and (
            len(held) >= BATCH_BYTES or time.monotonic() > deadline or _pauses(stream)
        ):
            yield bytes(held[: complete - 1]).split(b"\n")
            del held[:complete]
            complete = 0
    if held:
        yield bytes(held).removesuffix(b"\n").split(b"\n")


def _pauses(stream: IO[bytes]) -> bool:
    poll = select.poll()
    try:
        poll.register(stream, select.POLLIN)
    except (OSError, TypeError):  # it has no descriptor, and so never waits
        return False
    return not poll.poll(_PAUSE_MILLISECONDS)
