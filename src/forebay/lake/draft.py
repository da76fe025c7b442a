"""The next snapshot, while its files are being written."""

from collections.abc import Iterable, Iterator
from typing import Literal

import numpy as np
import pyarrow as pa
from pyroaring import BitMap

from forebay.lake.format import Bucket, Change, Lake, LakeFile, Progress, Snapshot
from forebay.lake.hidden import HiddenStore, is_tombstone, positions


class Draft:
    def __init__(self, lake: Lake, store: HiddenStore, parent: Snapshot | None) -> None:
        self.lake, self._store, self.parent = lake, store, parent
        self._inherited = lake.files(parent) if parent else []
        self.files: dict[Bucket, list[LakeFile]] = {}
        for file in self._inherited:
            self.files.setdefault(file.bucket, []).append(file)
        self.hidden: dict[str, BitMap] = dict(store.load(parent)) if parent else {}
        self.changelog: list[LakeFile] = []

    def add_run(
        self,
        bucket: Bucket,
        batches: Iterable[pa.RecordBatch],
        sequence: int,
        *,
        only: bool = False,
    ) -> None:
        """Write a bucket's newest run, and hide its tombstones."""
        tombstones = [np.zeros(0, np.bool_)]

        def watched() -> Iterator[pa.RecordBatch]:
            for batch in batches:
                tombstones.append(is_tombstone(batch.column(0)))
                yield batch

        files = self.lake.write(bucket, watched(), sequence, only=only)
        flags, start = np.concatenate(tombstones), 0
        for file in files:
            self.files.setdefault(file.bucket, []).append(file)
            self.hidden[file.path] = positions(flags[start : start + file.rows])
            start += file.rows

    def remove(self, files: Iterable[LakeFile]) -> None:
        for file in list(files):
            self.files[file.bucket].remove(file)
            self.hidden.pop(file.path, None)

    def commit(
        self, kind: Literal["APPEND", "COMPACT", "OVERWRITE"], progress: Progress
    ) -> Snapshot:
        before = set(self._inherited)
        after = [file for files in self.files.values() for file in files]
        added, gone = [file for file in after if file not in before], before.difference(after)
        removed = [file for file in self._inherited if file in gone]
        change = Change(kind, progress, self.lake.new_name(), added, removed, self.changelog)
        self._store.save(change.token, self.hidden)
        return self.lake.commit(self.parent, change)
