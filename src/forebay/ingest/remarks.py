"""Notices about rows that are loaded as they stand, though they may not be meant so."""

import re

import pyarrow as pa
import pyarrow.compute as pc

from forebay.catalog.definition import Definition
from forebay.ingest.convert import Batch
from forebay.ingest.reader import texts_of

_TOTAL = re.compile(r"(?i)\s*((grand |sub)?totals?|sum|summe|gesamt)\s*:?\s*")
_UNSEEN = r"^\s|\s$|[\x{a0}\x{200b}\x{feff}\x{300}-\x{36f}]"


class Remarks:
    def __init__(self, table: Definition) -> None:
        self._key = table.primary_key
        self._odd_key: str | None = None
        self._last_label: str | None = None

    def see(self, batch: Batch) -> None:
        first = next(iter(batch[-1])) if isinstance(batch, list) else batch.schema.names[0]
        self._last_label = _texts(batch[-1:], first)[0].as_py()
        for name in self._key:
            if not self._odd_key:
                texts = _texts(batch, name)
                odd = texts.filter(pc.match_substring_regex(texts, _UNSEEN))
                self._odd_key = odd[0].as_py() if len(odd) else None

    def notices(self) -> list[str]:
        notices = []
        if self._odd_key:
            notices.append(
                f"the key {self._odd_key!a} has spaces or marks that do not show. "
                "They are kept, so it is not the same key as one without them."
            )
        if self._last_label and _TOTAL.fullmatch(self._last_label):
            notices.append(
                f"its last row, {self._last_label!r}, looks like totals, and was loaded as data."
            )
        return notices


def _texts(batch: Batch, name: str) -> pa.Array:
    if isinstance(batch, list):
        return texts_of([row.get(name) for row in batch])
    return texts_of(batch[name] if name in batch.schema.names else [])
