"""What tiering, compaction and Union Read need from a lake format."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Self, TypeAlias

import pyarrow as pa
from pyroaring import BitMap

from forebay.catalog.definition import Definition
from forebay.fs import Environment
from forebay.lake.parquet import ParquetFiles
from forebay.lake.store import Store
from forebay.table.ledger import Partition

Bucket: TypeAlias = tuple[Partition, int]
Hidden: TypeAlias = Mapping[str, BitMap]  # per file, the rows that are superseded or tombstones


@dataclass(frozen=True)
class LakeFile:
    path: str
    bucket: Bucket
    rows: int
    bytes: int
    run: str  # a run's files are sorted by key, and their keys do not overlap
    sequence: int  # rises with the age of the data: of two rows for one key, the higher stands
    entry: Any = field(compare=False, repr=False)  # the format's own record of the file
    in_key_order: bool = True  # another engine's file may not be, and is then a run by itself


@dataclass(frozen=True)
class Progress:
    """How much of the log a snapshot holds. It is stored in that snapshot."""

    position: int
    offsets: Sequence[Sequence[int]]  # partition id, bucket, and the first offset not held


@dataclass(frozen=True)
class Snapshot:
    id: int
    time: int
    kind: str
    records: int
    progress: Progress
    token: str  # unique, where an id can be used again after a failed commit
    entry: Any = field(compare=False, repr=False)


@dataclass(frozen=True)
class Change:
    kind: Literal["APPEND", "COMPACT", "OVERWRITE"]
    progress: Progress
    token: str
    added: Sequence[LakeFile]
    removed: Sequence[LakeFile] = ()
    changelog: Sequence[LakeFile] = ()
    hidden: Hidden = field(default_factory=dict)  # of all files in the new snapshot


class Lake(ABC):
    """Batches that go in or come out hold a change kind, and then the table's columns."""

    # Whether the format's readers keep each key's newest row, and so need tombstones. If they do
    # not, the format stores the hidden positions.
    merges_by_key = True

    def __init__(self, env: Environment, store: Store, table: Definition) -> None:
        self.env, self.store, self.table = env, store, table
        self.parquet = ParquetFiles(store)

    @abstractmethod
    def prepare(self) -> None:
        """Create the lake table, or add the columns that it lacks. Refuse another table's."""

    @abstractmethod
    def is_ours(self) -> bool: ...

    @abstractmethod
    def snapshots(self) -> Iterator[Snapshot]:
        """Those that are kept, newest first."""

    @abstractmethod
    def files(self, snapshot: Snapshot) -> list[LakeFile]: ...

    @abstractmethod
    def kinds(self, file: LakeFile, row_group: int) -> pa.Array: ...

    @abstractmethod
    def write(
        self,
        bucket: Bucket,
        batches: Iterable[pa.RecordBatch],
        sequence: int,
        *,
        only: bool = False,
    ) -> list[LakeFile]:
        """Write one run. With `only`, the bucket will have no other."""

    def write_changelog(
        self, bucket: Bucket, batch: pa.RecordBatch, sequence: int
    ) -> list[LakeFile]:
        """Write a key table's changes for the format's own streaming readers, if it has any."""
        return []

    @abstractmethod
    def commit(self, parent: Snapshot | None, change: Change) -> Snapshot:
        """Raise FileExistsError if `parent` is no longer the newest snapshot."""

    @abstractmethod
    def expire(self, old: Sequence[Snapshot], oldest_kept: Snapshot) -> None:
        """Remove snapshots, given oldest first, and the files that only they need."""

    @abstractmethod
    def remove_orphans(self, before: int) -> None:
        """Remove the files that forebay wrote before a time and no snapshot needs."""

    @abstractmethod
    def copy_to(self, other: Self) -> bool:
        """Bring a copy up to the snapshots that there are now. False if one expired meanwhile."""

    def deleted(self, snapshot: Snapshot) -> Hidden:
        """The hidden positions that the format itself stores."""
        return {}

    def location(self) -> str:
        """What another engine opens to read the table."""
        return self.store.location

    def destroy(self) -> None:
        self.store.destroy()

    def latest(self) -> Snapshot | None:
        return next(self.snapshots(), None)

    def new_name(self) -> str:
        """A UUID that tells when, and for which table, a file was written."""
        text = f"{self.env.now():012x}{self.table.uuid[:8]}{self.env.unique_name()[:12]}"
        return "-".join([text[:8], text[8:12], text[12:16], text[16:20], text[20:]])

    def written_at(self, path: str) -> int | None:
        """The time in a name that `new_name` gave, or None for any other name."""
        mark = f"-{self.table.uuid[:4]}-{self.table.uuid[4:8]}-"
        head, found, _ = path.rpartition("/")[2].partition(mark)
        return int(head[-13:].replace("-", ""), 16) if found else None


def by_bucket(files: Iterable[LakeFile]) -> dict[Bucket, list[list[LakeFile]]]:
    """Each bucket's runs, newest first."""
    runs: dict[tuple[Bucket, str], list[LakeFile]] = {}
    for file in files:
        runs.setdefault((file.bucket, file.run), []).append(file)
    result: dict[Bucket, list[list[LakeFile]]] = {}
    for run in sorted(runs.values(), key=lambda run: -max(file.sequence for file in run)):
        result.setdefault(run[0].bucket, []).append(run)
    return result
