"""Commits that add and drop partitions, and the one that purges a key's conflicts."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from forebay.catalog.definition import Definition
from forebay.catalog.values import from_python, one_nan, to_text
from forebay.errors import InvalidError, NotFoundError
from forebay.fs.formats import disk_errors
from forebay.kernels import Flags
from forebay.table.routing import group, partition_name, partition_values
from forebay.table.writer import TableWriter


def _spec(table: Definition, values: Mapping[str, object], zone: str) -> dict[str, str]:
    """The text of each partition column that a PARTITION clause names."""
    spec = {}
    for name, value in zip(table.resolve(values, "PARTITION"), values.values(), strict=True):
        if name not in table.partition_key or value is None:
            raise InvalidError(f"'{name}' must be a partition column of '{table}', and not NULL.")
        spec[name] = to_text(one_nan(from_python([value], table.column(name), zone)))[0].as_py()
    return spec


def add_partition(
    writer: TableWriter, values: Mapping[str, object], zone: str, quiet: bool
) -> None:
    table = writer.plan.table
    spec = _spec(table, values, zone)
    if len(spec) < len(table.partition_key):
        raise InvalidError(f"a new partition needs a value for {', '.join(table.partition_key)}.")
    partition = tuple(spec[name] for name in table.partition_key)
    with writer.transaction() as transaction:
        ledger = transaction.view.ledger
        if partition not in ledger.partition_ids:
            transaction.note(created=[(ledger.last_partition + 1, partition)])
        elif not quiet:
            raise InvalidError(f"partition {partition_name(table, partition)} already exists.")


def drop_partitions(
    writer: TableWriter, values: Mapping[str, object], zone: str, quiet: bool
) -> None:
    """Drop every partition that has these values, which may be of some of its columns."""
    table = writer.plan.table
    spec = _spec(table, values, zone).items()
    with writer.transaction() as transaction:
        partitions = {
            id_: partition
            for id_, partition in transaction.view.ledger.partitions.items()
            if spec <= dict(zip(table.partition_key, partition, strict=True)).items()
        }
        if not partitions:
            if quiet:
                return
            wanted = "/".join(f"{name}={value}" for name, value in spec)
            raise NotFoundError(f"table '{table}' has no partition {wanted}. See SHOW PARTITIONS.")
        dropped = partition_values(table, list(partitions.values()))

        def holds(batch: pa.RecordBatch) -> Flags:
            both = pa.concat_batches([dropped, batch.select(table.partition_key)])
            return np.less(group(both, table.partition_key)[0][len(dropped) :], len(dropped))

        transaction.drop_partitions(partitions, holds)


def purge_conflicts(writer: TableWriter, key: pa.RecordBatch) -> int:
    """Return how many there were."""
    if not writer.plan.lineage:
        raise InvalidError(f"table '{writer.plan.table}' keeps no lineage, so it has no conflicts.")
    with writer.transaction() as transaction:
        conflicts, _ = transaction.view.trees["conflicts"].find_prefixes(key)
        transaction.erase("conflicts", [conflicts])
    with disk_errors(f"rewrite the state of '{writer.plan.table}'"):
        writer.rewrite()
    return int(conflicts.num_rows)
