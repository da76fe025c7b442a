"""The calls that write. Each bucket's batch is decoded here, and answered for once durable."""

import threading
from collections.abc import Callable
from functools import partial

from forebay.errors import Error, InvalidError
from forebay.server.fluss import formats
from forebay.server.fluss.buckets import bucket_of, check_keyed, outcome_for
from forebay.server.fluss.client import Client
from forebay.server.fluss.commits import Batch
from forebay.server.fluss.errors import Code, RefusedError, tell
from forebay.server.fluss.protocol import Message
from forebay.table import View
from forebay.table.ledger import Partition

_MERGE, _OVERWRITE = 0, 1


def init_writer(client: Client, request: Message, reply: Message) -> None:
    reply.writer = client.shared.writer_ids.next()


def produce_log(client: Client, request: Message, reply: Message, send: Callable[[], None]) -> None:
    view = client.table_by_id(request.table).hot.pin()
    table = view.plan.table
    if table.primary_key:
        reason = f"table '{table}' has a primary key, so it takes upserts and no appends."
        raise RefusedError(Code.INVALID_TABLE, reason)

    def decode(data: bytes, _: Partition) -> formats.Batch:
        return formats.decode_log_batch(table, data)

    _submit(client, view, request, _Answer(reply, send), decode, overwrites=False)


def put_kv(client: Client, request: Message, reply: Message, send: Callable[[], None]) -> None:
    view = client.table_by_id(request.table).hot.pin()
    table, columns = view.plan.table, list(request.columns)
    check_keyed(table)
    if request.mode not in (_MERGE, _OVERWRITE):
        raise InvalidError(f"forebay has no aggregation mode {request.mode}.")
    if columns and not set(map(table.schema.get_field_index, table.primary_key)) <= set(columns):
        reason = f"a partial update of '{table}' must include its primary key."
        raise RefusedError(Code.INVALID_TARGET_COLUMN, reason)
    decode = partial(formats.decode_kv_batch, table, target_columns=columns)
    _submit(client, view, request, _Answer(reply, send), decode, request.mode == _OVERWRITE)


class _Answer:
    """Sends the reply once all that was expected has come."""

    def __init__(self, reply: Message, send: Callable[[], None]) -> None:
        self._reply, self._send, self._lock = reply, send, threading.Lock()
        self._missing = 1

    def expect(self, wanted: Message) -> Callable[[int | Error], None]:
        self._missing += 1
        return partial(self._fill, outcome_for(wanted, self._reply.buckets))

    def _fill(self, outcome: Message, result: int | Error) -> None:
        if isinstance(result, Error):
            tell(result, outcome)
        else:
            outcome.offset = result
        self.count_down()

    def count_down(self) -> None:
        with self._lock:
            self._missing -= 1
            if not self._missing:
                self._send()


def _submit(
    client: Client,
    view: View,
    request: Message,
    answer: _Answer,
    decode: Callable[[bytes, Partition], formats.Batch],
    overwrites: bool,
) -> None:
    batches = []
    for wanted in request.buckets:
        done = answer.expect(wanted)
        try:
            bucket = bucket_of(view, wanted)
            sent = decode(wanted.records, view.ledger.partitions.get(bucket[0], ()))
        except Error as error:
            done(error)
        else:
            batches.append(Batch(bucket, sent.writer, sent.sequence, sent.rows, overwrites, done))
    client.shared.committer.submit(request.table, batches)
    answer.count_down()
