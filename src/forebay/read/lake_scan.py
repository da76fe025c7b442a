"""Scans a snapshot's files, pruned by partition, bucket and statistics."""

from collections.abc import Callable, Iterator
from functools import cache, partial

import pyarrow as pa

from forebay.catalog.definition import Definition
from forebay.errors import ExpiredError
from forebay.lake.format import Bucket, Hidden, Lake, LakeFile
from forebay.lake.hidden import unhidden
from forebay.lake.keeper import lake_errors
from forebay.read.scan import Constraints, Scan, count, in_parallel, listed
from forebay.table.ledger import Partition
from forebay.table.routing import buckets_of, partition_values


def bucket_filter(table: Definition, known: Constraints) -> Callable[[Bucket], bool]:
    """Whether a bucket can hold rows within the constraints."""
    keys = listed(table, table.storage.bucket_key, known) if table.storage.buckets > 1 else None
    buckets = None if keys is None else set(buckets_of(table, keys).tolist())
    names = [name for name in table.partition_key if name in known]

    @cache
    def is_wanted(partition: Partition) -> bool:
        values = partition_values(table, [partition]).select(names).to_pylist()[0]
        return all(known[name].overlaps(value, value) for name, value in values.items())

    def may_hold(bucket: Bucket) -> bool:
        return (buckets is None or bucket[1] in buckets) and (not names or is_wanted(bucket[0]))

    return may_hold


def scan_files(
    lake: Lake, files: list[LakeFile], hidden: Hidden, schema: pa.Schema, known: Constraints
) -> Scan:
    """Statistics may prune on any column: a row that is not hidden is its key's merged row."""
    may_hold = bucket_filter(lake.table, known)

    def in_bounds(path: str, number: int) -> bool:
        bounds = (
            (domain, lake.parquet.bounds(path, number, name)) for name, domain in known.items()
        )
        return all(pair is None or domain.overlaps(*pair) for domain, pair in bounds)

    with lake_errors(lake):
        groups = [
            (file.path, number, rows)
            for file in files
            if may_hold(file.bucket) and len(hidden.get(file.path, ())) < file.rows
            for number, rows in enumerate(lake.parquet.row_groups(file.path))
            if in_bounds(file.path, number)
        ]

    def read(path: str, number: int, rows: range) -> pa.RecordBatch:
        with lake_errors(lake):
            try:
                batch = lake.parquet.read(path, number, schema)
            except FileNotFoundError:
                raise ExpiredError(
                    f"{path} is gone from the lake, as happens to a read that takes longer than "
                    "'snapshot.time-retained'. Read again, or raise that option."
                ) from None
        keep = unhidden(hidden.get(path), rows)
        return batch if keep is None else batch.filter(keep)

    def batches() -> Iterator[pa.RecordBatch]:
        return in_parallel([partial(read, *group) for group in groups])

    def explain() -> str:
        paths, rows = {path for path, _, _ in groups}, sum(len(rows) for _, _, rows in groups)
        skipped = sum(
            hidden[p].range_cardinality(r.start, r.stop) for p, _, r in groups if p in hidden
        )
        read = f"{len(paths)} of {count(len(files), 'lake file')}"
        return f"{read} ({count(rows, 'row')}, {skipped:,} hidden)"

    return Scan(schema, batches, explain)
