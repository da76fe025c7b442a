"""Reads Parquet."""

import json
from collections.abc import Iterator
from functools import cache, partial

import pyarrow as pa
import pyarrow.parquet as pq

from forebay.catalog.cast import MISFITS
from forebay.catalog.values import to_text
from forebay.errors import InvalidError
from forebay.ingest.reader import Chunk, Place, Reader

_BATCH_ROWS = 65_536
_BUFFER_SIZE = 1 << 20
_PANDAS_INDEX = "__index_level_0__"  # the unnamed row labels of a filtered data frame


class ParquetReader(Reader):
    KIND = "Parquet"
    OPTIONS = ("decimal", "date_order", "ignore")
    HAS_TYPES = True
    UNIT = "row"

    def chunks(self) -> Iterator[Chunk]:
        with self._source.open() as (stream, _):
            try:
                yield from self._chunks(
                    pq.ParquetFile(
                        stream,
                        buffer_size=_BUFFER_SIZE,
                        pre_buffer=False,
                        page_checksum_verification=True,
                    )
                )
            except (pa.ArrowException, OSError) as error:
                detail = str(error).strip().rstrip(".")
                raise InvalidError(f"it cannot be read as Parquet: {detail}.") from None

    def _chunks(self, file: pq.ParquetFile) -> Iterator[Chunk]:
        given = [name for name in file.schema_arrow.names if name != _PANDAS_INDEX]
        names = dict(zip(self._names.match(given), given, strict=True))
        batches = file.iter_batches(_BATCH_ROWS, use_threads=False)
        if not file.metadata.num_rows:  # it has columns all the same
            batches = [pa.RecordBatch.from_pylist([], file.schema_arrow)]
        first = 1
        for batch in batches:
            columns = {name: batch[own] for name, own in names.items() if name is not None}
            yield Chunk(columns, cache(partial(_places, columns, first)))
            first += batch.num_rows


def _places(columns: dict[str, pa.Array], first: int) -> list[Place]:
    rows = (
        dict(zip(columns, row, strict=True))
        for row in zip(*map(_texts, columns.values()), strict=True)
    )
    return [Place(at, json.dumps(row, ensure_ascii=False)) for at, row in enumerate(rows, first)]


def _texts(array: pa.Array) -> list[str | None]:
    try:
        return list(to_text(array).to_pylist())
    except MISFITS:
        return [f"a value of type {array.type}"] * len(array)
