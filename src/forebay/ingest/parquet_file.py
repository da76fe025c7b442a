"""Reads Parquet."""

from collections.abc import Iterator
from typing import IO

import pyarrow as pa
import pyarrow.parquet as pq

from forebay.catalog.definition import Definition
from forebay.errors import InvalidError
from forebay.ingest.reader import Batch, match_columns

_BATCH_ROWS = 65_536
_BUFFER_SIZE = 1 << 20
_PANDAS_INDEX = "__index_level_0__"  # the unnamed row labels of a filtered data frame


class ParquetReader:
    def __init__(self, table: Definition) -> None:
        self._table = table

    def batches(self, stream: IO[bytes]) -> Iterator[Batch]:
        try:
            file = pq.ParquetFile(
                stream, buffer_size=_BUFFER_SIZE, pre_buffer=False, page_checksum_verification=True
            )
            given = [name for name in file.schema_arrow.names if name != _PANDAS_INDEX]
            names = [column.name for column in match_columns(given, self._table)]
            for batch in file.iter_batches(_BATCH_ROWS, use_threads=False):
                yield batch.select(given).rename_columns(names)
        except (pa.ArrowException, OSError) as error:
            detail = str(error).strip().rstrip(".")
            raise InvalidError(f"it cannot be read as Parquet: {detail}.") from None

    def locate(self, stream: IO[bytes], row: int) -> str:
        return f"row {row + 1}"
