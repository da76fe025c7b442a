"""The calls on producer offsets."""

from forebay.server.fluss import names
from forebay.server.fluss.client import Client
from forebay.server.fluss.errors import Code
from forebay.server.fluss.producers import Registration
from forebay.server.fluss.protocol import Message

_DEFAULT_TTL = 86_400_000


def register_producer_offsets(client: Client, request: Message, reply: Message) -> None:
    names.check_name(request.producer, Code.INVALID_PRODUCER_ID)
    offsets = [
        (table.table, b.partition if b.HasField("partition") else None, b.bucket, b.offset)
        for table in request.tables
        for b in table.buckets
    ]
    ttl = request.ttl if request.HasField("ttl") else _DEFAULT_TTL
    expires = min(client.warehouse.env.now() + ttl, (1 << 63) - 1)
    is_first = client.shared.producers.register(request.producer, Registration(expires, offsets))
    reply.existed = int(not is_first)


def get_producer_offsets(client: Client, request: Message, reply: Message) -> None:
    if found := client.shared.producers.get(request.producer):
        reply.producer, reply.expires = request.producer, found.expires
        for table, partition, bucket, offset in found.offsets:
            if not reply.tables or reply.tables[-1].table != table:
                reply.tables.add(table=table)
            reply.tables[-1].buckets.add(partition=partition, bucket=bucket, offset=offset)


def delete_producer_offsets(client: Client, request: Message, reply: Message) -> None:
    client.shared.producers.remove(request.producer)
