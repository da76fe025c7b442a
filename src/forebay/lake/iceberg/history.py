"""An Iceberg table's snapshots, and how much of the log each holds."""

import json
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from forebay.errors import CorruptionError, UnavailableError
from forebay.fs.formats import FORMAT_VERSION
from forebay.lake.format import Change, Progress, Snapshot
from forebay.lake.iceberg.metadata import Metadata

# In the summary of each of forebay's snapshots. The table's properties repeat the newest, since
# another engine may compact the table and then expire all snapshots but its own.
PROGRESS = "forebay.progress"

_KINDS = {"append": "APPEND", "replace": "COMPACT"}


def progress_note(change: Change, sequence_number: int) -> str:
    facts = {"version": FORMAT_VERSION, "sequence-number": sequence_number, "kind": change.kind}
    return json.dumps(facts | asdict(change.progress))


def history(metadata: Metadata) -> Iterator[Snapshot]:
    """Newest first. Another engine's compaction holds the same log as our last commit before it."""
    foreign: list[dict[str, Any]] = []
    unseen, id_, any_ours = dict(metadata.snapshots), metadata.current_snapshot, False
    while id_ is not None and (snapshot := unseen.pop(id_, None)):
        foreign.append(snapshot)
        if note := snapshot["summary"].get(PROGRESS):
            yield from (describe(each, note) for each in foreign)
            foreign, any_ours = [], True
        id_ = snapshot.get("parent-snapshot-id")
    if foreign and not any_ours:
        note = metadata.properties.get(PROGRESS)
        if not note or json.loads(note)["sequence-number"] > foreign[-1]["sequence-number"]:
            raise CorruptionError(
                f"no snapshot in {metadata.location} descends from one that forebay wrote. "
                "Roll the table back to one that does."
            )
        yield from (describe(each, note) for each in foreign)


def describe(snapshot: dict[str, Any], note: str) -> Snapshot:
    facts, summary, manifests = json.loads(note), snapshot["summary"], snapshot["manifest-list"]
    if facts["version"] > FORMAT_VERSION:
        raise UnavailableError(f"a newer forebay wrote {manifests}. Upgrade forebay.")
    ours = facts["sequence-number"] == snapshot["sequence-number"]
    return Snapshot(
        snapshot["snapshot-id"],
        snapshot["timestamp-ms"],
        facts["kind"] if ours else _KINDS.get(summary["operation"], "OVERWRITE"),
        int(summary.get("total-records", 0)),
        Progress(facts["position"], facts["offsets"]),
        manifests.rpartition("/")[2].removeprefix("snap-").removesuffix(".avro"),
        snapshot,
    )
