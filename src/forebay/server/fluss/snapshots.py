"""Where a full read of a table with a primary key, and no lake, begins."""

from forebay.server.fluss import names, partitions
from forebay.server.fluss.buckets import check_keyed
from forebay.server.fluss.client import Client
from forebay.server.fluss.errors import Code, RefusedError
from forebay.server.fluss.offsets import earliest
from forebay.server.fluss.protocol import Message


def get_latest_kv_snapshots(client: Client, request: Message, reply: Message) -> None:
    """With no snapshot named, a client replays the changelog, which must then be whole."""
    pinned = client.table(request.path).pin()
    table, own = pinned.definition, 0
    check_keyed(table)
    reply.table = table.id
    if table.partition_key or request.HasField("name"):
        own = partitions.named(pinned.view, request.name)
        reply.partition = names.partition_id(table, own)
    for bucket in range(table.storage.buckets):
        if earliest(client, pinned, (own, bucket)):
            raise RefusedError(
                Code.KV_SNAPSHOT_NOT_EXIST,
                f"the start of the changelog of '{table}' has expired, so a full read would miss "
                "rows. Set 'table.datalake.enabled' to 'true', and read it through its lake.",
            )
        reply.snapshots.add(bucket=bucket)
