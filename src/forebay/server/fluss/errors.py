"""The protocol's error codes. A client retries some of them without end, so each is chosen."""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum

from forebay.errors import Error, ExpiredError, InvalidError, UnavailableError, UnknownOutcomeError
from forebay.server.fluss.protocol import Message


class Code(IntEnum):
    UNKNOWN = -1
    UNSUPPORTED_VERSION = 2
    DATABASE_NOT_EXIST = 4
    DATABASE_NOT_EMPTY = 5
    DATABASE_ALREADY_EXIST = 6
    TABLE_NOT_EXIST = 7
    TABLE_ALREADY_EXIST = 8
    SCHEMA_NOT_EXIST = 9
    INVALID_TABLE = 15
    INVALID_DATABASE = 16
    OFFSET_OUT_OF_RANGE = 19
    NON_PRIMARY_KEY_TABLE = 20
    UNKNOWN_TABLE_OR_BUCKET = 21  # retried, with fresh metadata
    STORAGE = 26  # retried
    OUT_OF_ORDER_SEQUENCE = 31
    INVALID_COLUMN_PROJECTION = 34
    INVALID_TARGET_COLUMN = 35
    PARTITION_NOT_EXIST = 36
    TABLE_NOT_PARTITIONED = 37
    INVALID_TIMESTAMP = 38
    INVALID_CONFIG = 39
    KV_SNAPSHOT_NOT_EXIST = 41
    PARTITION_ALREADY_EXIST = 42
    INVALID_PARTITION = 43
    AUTHENTICATION = 46
    AUTHORIZATION = 48
    LAKE_SNAPSHOT_NOT_EXIST = 53
    INVALID_ALTER_TABLE = 56
    DELETION_DISABLED = 57
    INVALID_PRODUCER_ID = 63
    UNKNOWN_SCANNER = 67
    INVALID_SCAN = 68
    TOO_MANY_SCANNERS = 69


class RefusedError(InvalidError):
    def __init__(self, code: Code, reason: str) -> None:
        super().__init__(reason)
        self.code = code


@contextmanager
def refused_as(code: Code, kind: type[InvalidError] = InvalidError) -> Iterator[None]:
    """Give a code to the refusals that have none yet."""
    try:
        yield
    except RefusedError:
        raise
    except kind as error:
        raise RefusedError(code, str(error)) from None


def tell(error: Error, outcome: Message) -> None:
    """Only here is a code set: Java takes even a zero for a failure."""
    outcome.error, outcome.reason = _code(error), str(error).encode(errors="replace")


@contextmanager
def told_in(outcome: Message) -> Iterator[None]:
    """A failure in the block is that of one bucket, and the request goes on."""
    try:
        yield
    except Error as error:
        tell(error, outcome)


def _code(error: Error) -> Code:
    if isinstance(error, RefusedError):
        return error.code
    if isinstance(error, ExpiredError):
        return Code.OFFSET_OUT_OF_RANGE
    # A client that gave up on a batch would use its sequence for the next one. If the first had
    # been committed after all, that one would pass for a repeat.
    is_passing = isinstance(error, UnavailableError | UnknownOutcomeError)
    return Code.STORAGE if is_passing else Code.UNKNOWN
