"""Restates forebay's errors as the exceptions that pyarrow turns into gRPC statuses."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from pyarrow import flight

from forebay.errors import Error, InvalidError, NotFoundError, UnavailableError
from forebay.server.flightsql.protocol import UnsupportedError


class ReadOnlyError(InvalidError):
    """The token may not write."""


class _Untraced:
    """pyarrow has no Flight error for some statuses, and picks those by built-in class. It then
    sends the client a traceback, unless formatting one fails, as it does for these."""

    args: tuple[object, ...]

    @property
    def __suppress_context__(self) -> NoReturn:
        raise AttributeError

    def __str__(self) -> str:
        return str(self.args[0])


class InvalidArgument(_Untraced, ValueError): ...  # type: ignore[misc]


class NotFound(_Untraced, KeyError): ...  # type: ignore[misc]


class Unimplemented(_Untraced, NotImplementedError): ...  # type: ignore[misc]


_STATUSES: dict[type, type[Exception]] = {
    UnsupportedError: Unimplemented,
    ReadOnlyError: flight.FlightUnauthorizedError,
    NotFoundError: NotFound,
    InvalidError: InvalidArgument,
    UnavailableError: flight.FlightUnavailableError,
    Error: flight.FlightInternalError,
}


def status_of(error: Error) -> Exception:
    status = next(_STATUSES[kind] for kind in type(error).mro() if kind in _STATUSES)
    return status(str(error).removesuffix("."))  # Arrow adds a full stop, and more


@contextmanager
def statuses() -> Iterator[None]:
    try:
        yield
    except Error as error:
        raise status_of(error) from None
