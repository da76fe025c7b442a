"""An Iceberg table's snapshots.

Iceberg's readers do not merge by key. So data files hold no tombstones, and the positions that
forebay hides are the table's position deletes: one live delete file for each data file.
"""

# pyiceberg's models take Python names as well as Iceberg's hyphenated ones; mypy sees only those.
# mypy: disable-error-code="call-arg"

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import pyarrow as pa
from pyiceberg.manifest import DataFile, DataFileContent, FileFormat
from pyiceberg.schema import Schema
from pyiceberg.serializers import FromInputFile
from pyiceberg.table import Table, update
from pyiceberg.table import snapshots as iceberg
from pyiceberg.table.metadata import TableMetadata
from pyiceberg.table.refs import MAIN_BRANCH, SnapshotRefType
from pyroaring import BitMap

from forebay.catalog.definition import Definition
from forebay.errors import CorruptionError, InvalidError, UnavailableError
from forebay.fs import Environment
from forebay.kernels.arrays import all_of_kind
from forebay.kernels.changes import INSERT
from forebay.lake.format import Bucket, Change, Hidden, Lake, LakeFile, Snapshot
from forebay.lake.iceberg import schema, summary
from forebay.lake.iceberg.catalog import CatalogEntry
from forebay.lake.iceberg.files import DataFiles, target_of
from forebay.lake.iceberg.io import ForeignFileError, StoreIO
from forebay.lake.iceberg.manifests import Delta, Manifests
from forebay.lake.iceberg.parquet import IcebergParquet
from forebay.lake.store import Store

_OWNER = "forebay.table-uuid"
_PROPERTIES = {
    "format-version": "2",
    "write.metadata.delete-after-commit.enabled": "true",
    "write.metadata.previous-versions-max": "20",
}


class IcebergLake(Lake):
    merges_by_key = False

    def __init__(
        self,
        env: Environment,
        store: Store,
        table: Definition,
        warehouse: Path,
        options: Mapping[str, str],
    ) -> None:
        super().__init__(env, store, table)
        self.parquet = IcebergParquet(store)
        self._io = StoreIO.of(store)
        self._entry = CatalogEntry(table, self._io, env.files, warehouse, options)
        self._manifests = Manifests(self._io)
        self._data_files = DataFiles(self, self._io)
        self._schema = Schema()  # with the catalog's field ids, once `prepare` has run

    def _metadata_files(self) -> dict[str, int]:
        """The paths of the metadata files in the folder, and their versions."""
        names = (name for name in self.store.names("metadata") if name.endswith(".metadata.json"))
        versions = {name: name.partition("-")[0] for name in names}
        return {f"metadata/{n}": int(v) if v.isdigit() else 0 for n, v in versions.items()}

    def _uncatalogued(self) -> TableMetadata | None:
        """The table that the folder holds, for when the catalog knows none."""
        if not (versions := self._metadata_files()):
            return None
        newest = self._io.location(max(versions, key=versions.__getitem__))
        return FromInputFile.table_metadata(self._io.new_input(newest))

    def _owns(self, metadata: TableMetadata) -> bool:
        return bool(metadata.properties.get(_OWNER) == self.table.uuid)

    def is_ours(self) -> bool:
        try:
            table = self._entry.load()
        except ForeignFileError:
            return False
        metadata = table.metadata if table else self._uncatalogued()
        return metadata is None or self._owns(metadata)

    def _load(self) -> Table | None:
        """None until the table has been created."""
        table = self._entry.load()
        metadata = table.metadata if table else self._uncatalogued()
        if metadata and not self._owns(metadata):
            raise InvalidError(
                f"another Iceberg table has taken the place of '{self.table}' at "
                f"{metadata.location}. Move it away, or choose another table name."
            )
        if not table and metadata and metadata.snapshots and not (table := self._entry.load()):
            raise UnavailableError(
                f"the Iceberg catalog does not list table '{self.table}'. Connect with the "
                f"`lake_options` that it was created with, or register {self.store.location} again."
            )
        return table

    def _current(self) -> Table:
        if table := self._load():
            return table
        raise UnavailableError(f"table '{self.table}' has no Iceberg table yet. Tier it first.")

    def location(self) -> str:
        return self._current().metadata_location

    def prepare(self) -> None:
        table = self._load() or self._create()
        metadata, current = table.metadata, table.schema()
        updates: list[update.TableUpdate] = []
        present = {field.name for field in current.fields}
        if missing := [column for column in self.table.columns if column.name not in present]:
            id_ = max(each.schema_id for each in metadata.schemas) + 1
            wider = schema.with_columns(current, missing, id_, metadata.last_column_id)
            updates += [update.AddSchemaUpdate(schema=wider)]
            updates += [update.SetCurrentSchemaUpdate(schema_id=-1)]
        if metadata.location != self.store.location:  # the warehouse has been moved
            updates += [update.SetLocationUpdate(location=self.store.location)]
        if updates:
            same_schema = update.AssertCurrentSchemaId(current_schema_id=current.schema_id)
            self._entry.commit(table, updates, same_schema)
            table = self._current()
        self._schema = table.schema()

    def _create(self) -> Table:
        fields = schema.new_schema(self.table)
        properties = {**_PROPERTIES, _OWNER: self.table.uuid}
        if self.table.comment:
            properties["comment"] = self.table.comment
        return self._entry.create(fields, schema.new_spec(self.table, fields), properties)

    def destroy(self) -> None:
        self._entry.drop()
        super().destroy()

    def snapshots(self) -> Iterator[Snapshot]:
        table = self._load()
        return summary.history(table.metadata) if table else iter(())

    def _live(self, snapshot: Snapshot | None, content: DataFileContent) -> list[DataFile]:
        files = self._manifests.live(snapshot.entry if snapshot else None)
        readable = {DataFileContent.DATA}
        readable |= {DataFileContent.POSITION_DELETES} if self.table.primary_key else set()
        for file in files:
            if (
                file.content not in readable
                or file.spec_id
                or file.file_format != FileFormat.PARQUET
            ):
                raise CorruptionError(
                    f"another engine has added {file.file_path}, which forebay cannot read. Roll "
                    "that commit back: others may compact the table as Parquet, but not change it."
                )
        return [file for file in files if file.content == content]

    def files(self, snapshot: Snapshot) -> list[LakeFile]:
        files = map(self._data_files.describe, self._live(snapshot, DataFileContent.DATA))
        return sorted(files, key=lambda file: file.sequence)

    def deleted(self, snapshot: Snapshot) -> Hidden:
        hidden = {file.file_path: BitMap() for file in self._live(snapshot, DataFileContent.DATA)}
        for deletes in self._live(snapshot, DataFileContent.POSITION_DELETES):
            for location, positions in self._data_files.read_deletes(deletes):
                if location in hidden:  # a delete file may outlive the data file that it is for
                    hidden[location] |= positions
        return {self._io.path(location): positions for location, positions in hidden.items()}

    def kinds(self, file: LakeFile, row_group: int) -> pa.Array:
        return all_of_kind(INSERT, self.parquet.footer(file.path).row_group(row_group).num_rows)

    def write(
        self,
        bucket: Bucket,
        batches: Iterable[pa.RecordBatch],
        sequence: int,
        *,
        only: bool = False,
    ) -> list[LakeFile]:
        return list(self._data_files.write(self._schema, bucket, batches, sequence))

    def _delta(self, parent: Snapshot | None, change: Change) -> Delta:
        added, removed = ([file.entry for file in each] for each in (change.added, change.removed))
        data = {*self._live(parent, DataFileContent.DATA), *added}.difference(removed)
        pairs = ((file, change.hidden.get(self._io.path(file.file_path))) for file in data)
        lacking = {file.file_path: (file, positions) for file, positions in pairs if positions}
        for deletes in self._live(parent, DataFileContent.POSITION_DELETES):
            target = target_of(deletes)
            # A file's hidden positions only grow, so the same number means the same positions.
            if target in lacking and len(lacking[target][1]) == deletes.record_count:
                del lacking[target]
            else:
                removed.append(deletes)
        added += [self._data_files.write_deletes(*lacking[target]) for target in sorted(lacking)]
        return Delta(added, removed)

    def commit(self, parent: Snapshot | None, change: Change) -> Snapshot:
        delta, table = self._delta(parent, change), self._current()
        previous = parent.entry if parent else None
        live = {*self._manifests.live(previous), *delta.added}.difference(delta.removed)
        number = table.metadata.next_sequence_number()
        note = summary.progress_note(change, number)
        snapshot = iceberg.Snapshot(
            snapshot_id=number,
            parent_snapshot_id=parent.id if parent else None,
            sequence_number=number,
            timestamp_ms=max(self.env.now(), parent.time if parent else 0),
            manifest_list=self._io.location(f"metadata/snap-{change.token}.avro"),
            summary=summary.summarize(change, delta, list(live), note),
            schema_id=table.metadata.current_schema_id,
        )
        self._manifests.write(table.metadata, previous, snapshot, delta)
        branch = SnapshotRefType.BRANCH
        updates = (
            update.AddSnapshotUpdate(snapshot=snapshot),
            update.SetSnapshotRefUpdate(ref_name=MAIN_BRANCH, type=branch, snapshot_id=number),
            update.SetPropertiesUpdate(updates={summary.PROGRESS: note}),
        )
        unmoved = update.AssertRefSnapshotId(
            ref=MAIN_BRANCH, snapshot_id=snapshot.parent_snapshot_id
        )
        self._entry.commit(table, updates, unmoved)
        return summary.describe(snapshot, note)

    def expire(self, old: Sequence[Snapshot], oldest_kept: Snapshot) -> None:
        """Snapshots that another engine has tagged, or put on a branch, stay with their files."""
        table = self._current()
        metadata = table.metadata
        named = {ref.snapshot_id for ref in metadata.refs.values()}
        older = summary.ancestors(metadata, oldest_kept.entry.parent_snapshot_id)
        gone = {s.snapshot_id: s for s in older if s.snapshot_id not in named}
        if not gone:
            return
        # A file that a newer snapshot shares with an expired one is in the oldest kept one too.
        line = {s.snapshot_id for s in summary.ancestors(metadata, metadata.current_snapshot_id)}
        aside = [
            s for s in metadata.snapshots if s.snapshot_id in named or s.snapshot_id not in line
        ]
        unneeded = self._manifests.needs(gone.values())
        unneeded -= self._manifests.needs([oldest_kept.entry, *aside])
        unmoved = (
            update.AssertRefSnapshotId(ref=name, snapshot_id=ref.snapshot_id)
            for name, ref in metadata.refs.items()
        )
        self._entry.commit(table, [update.RemoveSnapshotsUpdate(snapshot_ids=list(gone))], *unmoved)
        for path in unneeded:
            self.store.remove(path)

    def remove_orphans(self, before: int) -> None:
        table = self._current()
        needed = self._manifests.needs(table.metadata.snapshots)
        for path in self.store.walk():
            written = self.written_at(path)
            if written is not None and written < before and path not in needed:
                self.store.remove(path)
        # A metadata file's name tells no time, but one below the catalog's can never be committed.
        logged = [table.metadata_location, *(e.metadata_file for e in table.metadata.metadata_log)]
        needed, versions = set(map(self._io.path, logged)), self._metadata_files()
        for path, version in versions.items():
            if path not in needed and version < versions.get(self._io.path(logged[0]), 0):
                self.store.remove(path)
