"""A stream from a server. After a lost connection it goes on from its position."""

import threading
from datetime import datetime
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from forebay.api.remote.channel import Lost, Reply
from forebay.api.stream import Changes, Stream

if TYPE_CHECKING:
    from forebay.api.remote.table import RemoteTable


class RemoteStream(Stream):
    def __init__(self, table: "RemoteTable", start: str | datetime, follow: bool) -> None:
        self._table, self._closed = table, threading.Event()
        self._from: dict[str, Any] = {"follow": follow}
        self._from |= {"start": start} if isinstance(start, str) else {"time": start.isoformat()}
        self._reply: Reply | None = self._open()

    def _open(self) -> Reply:
        def read(reply: Reply) -> Reply:
            self._from = next(reply)  # a position, and where the stream ends
            return reply

        reply: Reply = self._table._call(
            "stream", self._from, read=read, may_block=True, stop=self._closed
        )
        return reply

    @property
    def position(self) -> str:
        return str(self._from["start"])

    def __next__(self) -> Changes:
        while not self._closed.is_set():
            try:
                self._table._connection._check_open()
                reply = self._reply = self._reply or self._open()
                if self._closed.is_set():  # meanwhile, when there was nothing to cancel
                    break
                head, data = next(reply), next(reply)
            except Lost:
                self._reply = None
                continue
            except BaseException as error:
                self._reply = self._reply if isinstance(error, StopIteration) else None
                raise
            self._from = self._from | {"start": head["position"]}
            return Changes(data=pa.Table.from_batches([data]), position=self.position)
        raise StopIteration

    def close(self) -> None:
        self._closed.set()
        if reply := self._reply:
            reply.cancel()
