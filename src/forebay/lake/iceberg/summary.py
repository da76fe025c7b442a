"""An Iceberg snapshot's summary: what it changed, and how much of the log it holds."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

from pyiceberg.manifest import DataFile, DataFileContent
from pyiceberg.table import snapshots as iceberg
from pyiceberg.table.metadata import TableMetadata
from pyiceberg.table.snapshots import Operation, Summary, UpdateMetrics

from forebay.errors import CorruptionError, UnavailableError
from forebay.fs.formats import FORMAT_VERSION
from forebay.lake.format import Change, Progress, Snapshot
from forebay.lake.iceberg.manifests import Delta

# In the summary of each of forebay's snapshots. The table's properties repeat the newest, since
# another engine may compact the table and then expire all snapshots but its own.
PROGRESS = "forebay.progress"

_KINDS = {Operation.APPEND: "APPEND", Operation.REPLACE: "COMPACT"}


def progress_note(change: Change, sequence_number: int) -> str:
    facts = {"version": FORMAT_VERSION, "sequence-number": sequence_number, "kind": change.kind}
    return json.dumps(facts | asdict(change.progress))


def summarize(change: Change, delta: Delta, live: Sequence[DataFile], note: str) -> Summary:
    """Other engines trust the operation when they look for conflicts with their own commits."""
    changed = UpdateMetrics()
    for file in delta.added:
        changed.add_file(file)
    for file in delta.removed:
        changed.remove_file(file)
    data = [file.record_count for file in live if file.content == DataFileContent.DATA]
    totals = {
        iceberg.TOTAL_DATA_FILES: len(data),
        iceberg.TOTAL_DELETE_FILES: len(live) - len(data),
        iceberg.TOTAL_RECORDS: sum(data),
        iceberg.TOTAL_POSITION_DELETES: sum(file.record_count for file in live) - sum(data),
        iceberg.TOTAL_EQUALITY_DELETES: 0,
        iceberg.TOTAL_FILE_SIZE: sum(file.file_size_in_bytes for file in live),
    }
    operation = Operation.OVERWRITE if delta.removed or changed.added_delete_files else None
    operation = Operation.REPLACE if change.kind == "COMPACT" else operation or Operation.APPEND
    texts = {name: str(total) for name, total in totals.items()}
    return Summary(operation, **changed.to_dict(), **texts, **{PROGRESS: note})


def ancestors(metadata: TableMetadata, id_: int | None) -> Iterator[iceberg.Snapshot]:
    """A snapshot and those that it descends from, newest first."""
    by_id = {snapshot.snapshot_id: snapshot for snapshot in metadata.snapshots}
    while id_ is not None and (snapshot := by_id.pop(id_, None)):
        yield snapshot
        id_ = snapshot.parent_snapshot_id


def history(metadata: TableMetadata) -> Iterator[Snapshot]:
    """Newest first. Another engine's compaction holds the same log as our last commit before it."""
    foreign: list[iceberg.Snapshot] = []
    any_ours = False
    for snapshot in ancestors(metadata, metadata.current_snapshot_id):
        foreign.append(snapshot)
        if note := _property(snapshot, PROGRESS):
            yield from (describe(each, note) for each in foreign)
            foreign, any_ours = [], True
    if foreign and not any_ours:
        note = metadata.properties.get(PROGRESS)
        if not note or json.loads(note)["sequence-number"] > (foreign[-1].sequence_number or 0):
            raise CorruptionError(
                f"no snapshot in {metadata.location} descends from one that forebay wrote. "
                "Roll the table back to one that does."
            )
        yield from (describe(each, note) for each in foreign)


def describe(snapshot: iceberg.Snapshot, note: str) -> Snapshot:
    facts = json.loads(note)
    if facts["version"] > FORMAT_VERSION:
        raise UnavailableError(f"a newer forebay wrote {snapshot.manifest_list}. Upgrade forebay.")
    ours = facts["sequence-number"] == snapshot.sequence_number
    return Snapshot(
        snapshot.snapshot_id,
        snapshot.timestamp_ms,
        facts["kind"] if ours else _KINDS.get(_property(snapshot, "operation"), "OVERWRITE"),
        int(_property(snapshot, iceberg.TOTAL_RECORDS) or 0),
        Progress(facts["position"], facts["offsets"]),
        snapshot.manifest_list.rpartition("/")[2].removeprefix("snap-").removesuffix(".avro"),
        snapshot,
    )


def _property(snapshot: iceberg.Snapshot, name: str) -> Any:
    return None if snapshot.summary is None else snapshot.summary[name]
