"""A Paimon table's snapshots. Creating `snapshot/snapshot-N`, if it is absent, is the commit."""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict
from functools import lru_cache, partial
from typing import Any, Self

import pyarrow as pa
import pyarrow.compute as pc

from forebay.catalog.definition import Definition
from forebay.errors import CorruptionError, InvalidError, UnavailableError
from forebay.fs import Environment
from forebay.fs.formats import FORMAT_VERSION
from forebay.kernels.changes import INSERT
from forebay.lake import avro, parquet
from forebay.lake.format import Bucket, Change, Lake, LakeFile, Progress, Snapshot
from forebay.lake.paimon import manifests
from forebay.lake.paimon.files import DataFiles
from forebay.lake.paimon.manifests import ADD, DELETE, Entry
from forebay.lake.paimon.schema import OWNER, VALUE_KIND, schema_json, total_buckets
from forebay.lake.store import Store

_PROGRESS = "forebay.progress"
_LISTS = ("baseManifestList", "deltaManifestList", "changelogManifestList")
_TOP_LEVEL = 5
_MAX_MANIFESTS = 30
_BATCH_COMMIT = (1 << 63) - 1


class PaimonLake(Lake):
    def __init__(self, env: Environment, store: Store, table: Definition) -> None:
        super().__init__(env, store, table)
        self._data_files = DataFiles(table, store)
        self._schema_id = 0
        self._avro = lru_cache(maxsize=256)(self._read_avro)

    def _read_avro(self, name: str | None) -> list[Entry]:
        return avro.decode(self.store.read(f"manifest/{name}")) if name else []

    def _numbers(self, kind: str) -> list[int]:
        names = (name.removeprefix(f"{kind}-") for name in self.store.names(kind))
        return sorted(int(name) for name in names if name.isdigit())

    def _json(self, kind: str, number: int) -> dict[str, Any]:
        body: dict[str, Any] = json.loads(self.store.read(f"{kind}/{kind}-{number}"))
        return body

    def _create(self, kind: str, body: dict[str, Any]) -> None:
        text = json.dumps(body, indent=2).encode()
        self.store.put(f"{kind}/{kind}-{body['id']}", text, exclusive=True)

    def is_ours(self) -> bool:
        numbers = self._numbers("schema")
        return (
            not numbers or self._json("schema", numbers[0])["options"].get(OWNER) == self.table.uuid
        )

    def prepare(self) -> None:
        if not self.is_ours():
            raise InvalidError(
                f"{self.store.location} already holds another table. Move it away, or choose "
                "another table name."
            )
        # An earlier round may have been cut short before this, and the next builds on its files.
        self.store.sync("schema")
        self.store.sync("snapshot")
        numbers = self._numbers("schema")
        wanted = schema_json(self.table, numbers[-1] + 1 if numbers else 0, self.env.now())
        if numbers:
            current = self._json("schema", numbers[-1])
            if len(current["fields"]) >= len(wanted["fields"]):
                self._schema_id = current["id"]
                return
            wanted["options"] = current["options"]
        self._create("schema", wanted)
        self._schema_id = wanted["id"]

    def snapshots(self) -> Iterator[Snapshot]:
        # Another engine's compaction holds the same log as our last snapshot before it.
        foreign: list[dict[str, Any]] = []
        for number in reversed(self._numbers("snapshot")):
            try:
                body = self._json("snapshot", number)
            except FileNotFoundError:  # expired just now
                return
            if _PROGRESS not in (body.get("properties") or {}):
                foreign.append(body)
                continue
            progress = self._progress(body)
            yield from (self._snapshot(other, progress) for other in foreign)
            yield self._snapshot(body, progress)
            foreign = []
        if foreign and foreign[0]["id"] == self._numbers("snapshot")[-1]:
            raise CorruptionError(
                f"another engine has expired every snapshot that forebay wrote in "
                f"{self.store.location}. Restore them, and leave snapshot expiry to forebay."
            )

    def _progress(self, body: dict[str, Any]) -> Progress:
        progress = json.loads(body["properties"][_PROGRESS])
        if progress["version"] > FORMAT_VERSION:
            raise UnavailableError(f"a newer forebay wrote {self.store.location}. Upgrade forebay.")
        return Progress(progress["position"], progress["offsets"])

    def _snapshot(self, body: dict[str, Any], progress: Progress) -> Snapshot:
        token = body["deltaManifestList"].removeprefix("manifest-list-").rpartition("-")[0]
        facts = body["id"], body["timeMillis"], body["commitKind"], body["totalRecordCount"]
        return Snapshot(*facts, progress, token, body)

    def _manifests(self, body: dict[str, Any], lists: Sequence[str] = _LISTS[:2]) -> list[Entry]:
        return [manifest for key in lists for manifest in self._avro(body.get(key))]

    def _live(self, body: dict[str, Any]) -> list[Entry]:
        live = {}
        for manifest in self._manifests(body):
            for entry in self._avro(manifest["_FILE_NAME"]):
                identity = entry["_FILE"]["_FILE_NAME"], entry["_FILE"]["_LEVEL"]
                if entry["_KIND"] == ADD:
                    live[identity] = entry
                else:
                    live.pop(identity, None)
        return list(live.values())

    def files(self, snapshot: Snapshot) -> list[LakeFile]:
        return [self._data_files.describe(entry) for entry in self._live(snapshot.entry)]

    def kinds(self, file: LakeFile, row_group: int) -> pa.Array:
        batch = self.parquet.read(file.path, row_group, pa.schema([(VALUE_KIND, pa.int8())]))
        return pc.add(batch.column(0).fill_null(0), pa.scalar(INSERT, pa.int8()))

    def write(
        self,
        bucket: Bucket,
        batches: Iterable[pa.RecordBatch],
        sequence: int,
        *,
        only: bool = False,
    ) -> list[LakeFile]:
        level = _TOP_LEVEL if only and self.table.primary_key else 0
        return list(self._write("data", bucket, batches, sequence, level))

    def write_changelog(
        self, bucket: Bucket, batch: pa.RecordBatch, sequence: int
    ) -> list[LakeFile]:
        return list(self._write("changelog", bucket, [batch], sequence, 0))

    def _write(
        self,
        role: str,
        bucket: Bucket,
        batches: Iterable[pa.RecordBatch],
        sequence: int,
        level: int,
    ) -> Iterator[LakeFile]:
        name, data_files = self.new_name(), self._data_files
        bucket = bucket if total_buckets(self.table) > 0 else (bucket[0], 0)
        stored = partial(data_files.to_file_schema, sequence=sequence)
        summarize = partial(data_files.summarize, in_key_order=role == "data")
        run = parquet.encode_run(batches, self.env.settings, stored, summarize)
        for number, (encoded, summary) in enumerate(run):
            step = (
                0 if self.table.primary_key else summary["_ROW_COUNT"]
            )  # appended rows are numbered
            facts = {
                "_FILE_NAME": f"{role}-{name}-{number}.parquet",
                "_FILE_SIZE": len(encoded),
                "_MIN_SEQUENCE_NUMBER": sequence,
                "_MAX_SEQUENCE_NUMBER": sequence + max(step - 1, 0),
                "_SCHEMA_ID": self._schema_id,
                "_LEVEL": level,
                "_CREATION_TIME": self.env.now(),
                "_FILE_SOURCE": int(level > 0),
            }
            file = data_files.describe(data_files.entry(bucket, summary | facts))
            self.store.put(file.path, encoded)
            sequence += step
            yield file

    def commit(self, parent: Snapshot | None, change: Change) -> Snapshot:
        base = self._manifests(parent.entry) if parent else []
        if parent and len(base) >= _MAX_MANIFESTS:
            base = self._write_manifest(f"{change.token}-0", self._live(parent.entry))
        delta = [{**file.entry, "_KIND": DELETE} for file in change.removed]
        delta += [file.entry for file in change.added]
        lists = [base, self._write_manifest(f"{change.token}-1", delta)]
        if change.changelog:
            entries = [file.entry for file in change.changelog]
            lists.append(self._write_manifest(f"{change.token}-2", entries))

        growth = sum(f.rows for f in change.added) - sum(f.rows for f in change.removed)
        progress = {"version": FORMAT_VERSION, **asdict(change.progress)}
        body = {
            "version": 3,
            "id": parent.id + 1 if parent else 1,
            "schemaId": self._schema_id,
            "commitUser": "forebay",
            "commitIdentifier": _BATCH_COMMIT,
            "commitKind": change.kind,
            "timeMillis": max(self.env.now(), parent.time if parent else 0),
            "totalRecordCount": (parent.records if parent else 0) + growth,
            "deltaRecordCount": growth,
            "changelogRecordCount": sum(file.rows for file in change.changelog),
            "properties": {_PROGRESS: json.dumps(progress)},
        }
        for number, (key, listed) in enumerate(zip(_LISTS, lists, strict=False)):
            body[key] = f"manifest-list-{change.token}-{number}"
            self.store.put(
                f"manifest/{body[key]}", manifests.encode(manifests.MANIFEST_LIST, listed)
            )
        self._create("snapshot", body)
        self._hint("LATEST", body["id"])
        return self._snapshot(body, change.progress)

    def _hint(self, name: str, id_: object) -> None:
        with suppress(OSError):  # readers check a hint against the folder
            self.store.put(f"snapshot/{name}", str(id_).encode())

    def _write_manifest(self, name: str, entries: list[Entry]) -> list[Entry]:
        if not entries:
            return []
        data = manifests.encode(manifests.MANIFEST, entries)
        self.store.put(f"manifest/manifest-{name}", data)
        deleted = sum(entry["_KIND"] == DELETE for entry in entries)
        manifest = {
            "_VERSION": 2,
            "_FILE_NAME": f"manifest-{name}",
            "_FILE_SIZE": len(data),
            "_NUM_ADDED_FILES": len(entries) - deleted,
            "_NUM_DELETED_FILES": deleted,
            "_PARTITION_STATS": self._data_files.partition_statistics(entries),
            "_SCHEMA_ID": self._schema_id,
        }
        return [manifest]

    def _needs(self, bodies: Sequence[dict[str, Any]]) -> set[str]:
        """The files of consecutive snapshots, given oldest first."""
        entries, names = self._live(bodies[0]), set()
        for body in bodies:
            names |= {body[key] for key in _LISTS if body.get(key)}
            names |= {manifest["_FILE_NAME"] for manifest in self._manifests(body, _LISTS)}
            for manifest in self._manifests(body, _LISTS[1:]):
                entries += [e for e in self._avro(manifest["_FILE_NAME"]) if e["_KIND"] == ADD]
        paths = {self._data_files.describe(entry).path for entry in entries}
        return paths | {f"manifest/{name}" for name in names}

    def _tagged(self) -> set[str]:
        """The files that other engines' tags keep."""
        tags = (name for name in self.store.names("tag") if name.startswith("tag-"))
        return set().union(*(self._needs([json.loads(self.store.read(f"tag/{t}"))]) for t in tags))

    def expire(self, old: Sequence[Snapshot], oldest_kept: Snapshot) -> None:
        unneeded = self._needs([snapshot.entry for snapshot in old])
        unneeded -= self._needs([oldest_kept.entry]) | self._tagged()
        for snapshot in old:
            self.store.remove(f"snapshot/snapshot-{snapshot.id}")
            self.store.sync("snapshot")  # so that none comes back without its files or successor
        self._hint("EARLIEST", oldest_kept.id)
        for path in sorted(unneeded):
            self.store.remove(path)

    def copy_to(self, other: Self) -> bool:
        # A snapshot's own file is the last of its files to come, and the first to go.
        numbers = self._numbers("snapshot")
        paths = [path for path in self.store.walk() if not path.startswith("snapshot/")]
        other.store.mirror(self.store, [*paths, *(f"snapshot/snapshot-{n}" for n in numbers)])
        return set(numbers) <= set(self._numbers("snapshot"))

    def remove_orphans(self, before: int) -> None:
        bodies = [self._json("snapshot", number) for number in self._numbers("snapshot")]
        needed = (self._needs(bodies) if bodies else set()) | self._tagged()
        for path in self.store.walk():
            written = self.written_at(path)
            if written is not None and written < before and path not in needed:
                self.store.remove(path)
