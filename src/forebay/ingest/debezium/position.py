"""Tells new events from those that were sent before, by their place in the source's log.

PostgreSQL sends transactions in the order of their commits, so an event's LSN may lie below that
of the one before. `source.sequence` adds the LSN of the previous commit, which lies above every
change sent earlier. The higher of the two never falls, and the event's own LSN breaks ties:

    previous commit   LSN   order
    none              110   (110, 110)
    120               100   (120, 100)   this transaction began first, and committed second
    120               130   (130, 130)

The pair as it stands would not do: after a restart within the first transaction, Debezium gives
the last LSN that it stored in place of "none".

Several events may share a place: the rows of a COPY or of a binlog event, and the two halves of a
key change. A resend can begin among them, so those at the last place are remembered one by one.
"""

import hashlib
import json
import re
from dataclasses import dataclass, field
from typing import Any, Self, TypeAlias

from forebay.ingest.debezium.events import SNAPSHOT, Event

Order: TypeAlias = list[int]

_SEQUENCE = re.compile(r'\[(?:null|"(\d{1,20})"), ?"(\d{1,20})"]')
_BINLOG = re.compile(r"\.(\d{1,20})$")


def order_of(source: dict[str, Any]) -> Order | None:
    match source:
        case {"sequence": str(sequence)} if lsns := _SEQUENCE.fullmatch(sequence):
            return [max(int(lsns[1] or 0), int(lsns[2])), int(lsns[2])]
        case {"lsn": int(lsn)}:
            return [lsn, lsn]
        case {"file": str(file), "pos": int(offset)} if number := _BINLOG.search(file):
            return [int(number[1]), offset]
    return None


@dataclass
class Position:
    """How far a table has followed one source table. It is stored as a bookmark."""

    change: Order = field(default_factory=list)  # of the last change
    seen: set[str] = field(default_factory=set)  # digests of the events at that place
    snapshot: Order = field(default_factory=list)  # of the last snapshot
    overtaken: bool = False  # a change has followed that snapshot
    deleted: str | None = None  # the row that the last event deleted, for a key change

    @classmethod
    def from_text(cls, text: str | None) -> Self:
        stored = json.loads(text or "{}")
        return cls(**stored | {"seen": set(stored.get("seen", ()))})

    def text(self) -> str:
        return json.dumps(vars(self), separators=(",", ":"), default=sorted)

    def advance(self, event: Event, order: Order) -> bool:
        """Move past the event, unless it is an old one.

        A snapshot's rows share one place and have no order, so until a change has followed them,
        only the table can tell which of them it has had.
        """
        if order < self.change:
            return False
        if event.op == SNAPSHOT:
            if order < self.snapshot or (order == self.snapshot and self.overtaken):
                return False
            self.snapshot, self.overtaken = order, False
            return True
        if order > self.change:
            self.change, self.seen = order, set()
        content = repr((event.op, event.source.get("row"), event.before, event.after))
        digest = hashlib.blake2b(content.encode(), digest_size=8).hexdigest()
        if digest in self.seen:
            return False
        self.seen.add(digest)
        self.overtaken = True
        return True
