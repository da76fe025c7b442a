"""What a call can reach: the warehouse's tables, and the state of its connection."""

import threading
from dataclasses import dataclass, field
from math import inf
from typing import Any
from weakref import WeakKeyDictionary

from forebay.catalog.definition import Definition
from forebay.errors import NotFoundError
from forebay.read import OpenTable
from forebay.server.fluss import names
from forebay.server.fluss.commits import Committer
from forebay.server.fluss.errors import Code, RefusedError, refused_as
from forebay.server.fluss.exports import Exports
from forebay.server.fluss.listener import Link
from forebay.server.fluss.log_index import LogIndex
from forebay.server.fluss.producers import Producers
from forebay.server.fluss.protocol import Message
from forebay.server.fluss.sequences import WriterIds
from forebay.server.service import Service
from forebay.table import TableReader
from forebay.warehouse import Warehouse


class Shared:
    """By all connections."""

    def __init__(self, service: Service) -> None:
        self.service = service
        self.committer = Committer(service)
        self.writer_ids = WriterIds(service.warehouse.env)
        self.producers = Producers(service.warehouse.env, service.warehouse.folder / "fluss")
        self.exports = Exports(service.warehouse)
        self._indexes: WeakKeyDictionary[TableReader, LogIndex] = WeakKeyDictionary()
        self._lock = threading.Lock()

    def index(self, table: OpenTable) -> LogIndex:
        with self._lock:
            if table.hot not in self._indexes:
                self._indexes[table.hot] = LogIndex(table.hot.log)
            return self._indexes[table.hot]


@dataclass
class Client:
    shared: Shared
    link: Link
    address: tuple[str, int]  # at which it is told to find the server
    may_write: bool = False
    was_behind: float = -inf  # when a fetch last left changes for the next
    scanners: dict[bytes, Any] = field(default_factory=dict)

    @property
    def warehouse(self) -> Warehouse:
        return self.shared.service.warehouse

    def check_may_write(self) -> None:
        if not self.may_write:
            raise RefusedError(Code.AUTHORIZATION, "this token is read-only. Use a write token.")

    def database(self, name: str) -> str:
        with refused_as(Code.DATABASE_NOT_EXIST):
            return self.warehouse.catalog.database(name)

    def definition(self, path: Message) -> Definition:
        with refused_as(Code.TABLE_NOT_EXIST):
            table = self.warehouse.catalog.table(path.database, path.table)
        names.check_name(table.database, Code.INVALID_DATABASE)
        names.check_name(table.name, Code.INVALID_TABLE)
        return table

    def table(self, path: Message) -> OpenTable:
        with refused_as(Code.TABLE_NOT_EXIST, NotFoundError):
            return self.warehouse.open(self.definition(path))

    def table_by_id(self, table: int, code: Code = Code.TABLE_NOT_EXIST) -> OpenTable:
        with refused_as(code, NotFoundError):
            return self.warehouse.open(self.warehouse.catalog.by_id(table))
