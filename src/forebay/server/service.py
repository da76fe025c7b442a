"""What every door shares: the warehouse, the rules of access, and the requests under way."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Protocol

from forebay.api import Connection
from forebay.errors import Error, UnavailableError
from forebay.server.access import Tls, Tokens
from forebay.sql.caller import Caller
from forebay.warehouse import Warehouse

MIB = 1 << 20
_TICK, _DRAIN_SECONDS = 0.05, 20
_logger = logging.getLogger("forebay")


@dataclass(frozen=True)
class Limits:
    request_bytes: int = 1024 * MIB  # all the data of one write
    query_bytes: int = 2048 * MIB  # the memory of all queries together
    query_seconds: float = 600
    connections: int = 256  # of each port, and the requests of all together


@dataclass(frozen=True)
class Config:
    host: str = "127.0.0.1"
    tokens: Tokens = field(default_factory=Tokens)
    tls: Tls | None = None
    limits: Limits = field(default_factory=Limits)

    def address(self, port: int) -> str:
        return f"[{self.host}]:{port}" if ":" in self.host else f"{self.host}:{port}"


class Door(Protocol):
    """Listens from the moment that it is made."""

    url: str

    def stop(self) -> None: ...


class BusyError(UnavailableError):
    """The request was not started, or was a stream, so the client may simply ask again."""


class _Running(NamedTuple):
    caller: Caller
    deadline: float
    is_gone: Callable[[], bool]


class Service:
    def __init__(self, db: Connection, config: Config) -> None:
        self.db, self.config = db, config
        self.warehouse: Warehouse = db._session.warehouse
        self.errors = 0  # requests that have failed
        self._running: dict[int, _Running] = {}
        self._changed = threading.Condition()
        self.is_stopping = False
        threading.Thread(target=self._watch, name="forebay-watch", daemon=True).start()

    @contextmanager
    def request(
        self, caller: Caller, is_gone: Callable[[], bool] = lambda: False
    ) -> Iterator[Connection]:
        """A handle for one request, which is cancelled when its client or its time is gone.

        Whatever goes wrong inside comes out as a `forebay.Error`.
        """
        limits = self.config.limits
        with self._changed:
            if self.is_stopping:
                raise BusyError("the server is stopping.")
            if len(self._running) >= limits.connections:
                raise BusyError(f"the server is at its limit of {limits.connections} requests.")
            deadline = time.monotonic() + limits.query_seconds
            self._running[id(caller)] = _Running(caller, deadline, is_gone)
            if len(self._running) == 1:
                self._changed.notify_all()
        try:
            yield Connection(replace(self.db._session, settings={}, caller=caller), self.db)
        except Exception as error:
            self.errors += not (caller.is_endless and caller.reason)
            if isinstance(error, Error):
                raise
            caller.check()
            if is_gone():
                raise UnavailableError("the client has gone away.") from None
            _logger.exception("a request failed")
            raise Error(f"internal error in the server: {type(error).__name__}.") from None
        finally:
            with self._changed:
                del self._running[id(caller)]
                if self.is_stopping:
                    self._changed.notify_all()

    def _watch(self) -> None:
        seconds = self.config.limits.query_seconds
        while True:
            with self._changed:  # a request cannot end meanwhile, so `is_gone` is safe to ask
                self._changed.wait_for(lambda: self._running or self.is_stopping)
                if not self._running:
                    return
                for caller, deadline, is_gone in self._running.values():
                    if is_gone():
                        caller.cancel(UnavailableError("the client has gone away."))
                    elif self.is_stopping and caller.is_endless:
                        caller.cancel(BusyError("the server is stopping."))
                    elif time.monotonic() > deadline and not caller.is_endless:
                        advice = "Ask for less, or raise --max-query-seconds."
                        caller.cancel(
                            UnavailableError(f"the query took over {seconds:g} s. {advice}")
                        )
            time.sleep(_TICK)

    def drain(self) -> None:
        """Take no new request, end the streams, and give the others some time to finish."""
        with self._changed:
            self.is_stopping = True
            self._changed.notify_all()
            self._changed.wait_for(lambda: not self._running, _DRAIN_SECONDS)
            for _ in range(round(2 / _TICK)):
                for running in self._running.values():
                    running.caller.cancel(UnavailableError("the server has stopped."))
                self._changed.wait_for(lambda: not self._running, _TICK)
