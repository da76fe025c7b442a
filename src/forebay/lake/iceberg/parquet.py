"""Reads the Parquet files of other engines too, which store a name like `a b` as `a_x20b`."""

import pyarrow as pa

from forebay.lake.parquet import ParquetFiles


def stored_type(scalar: pa.DataType) -> pa.DataType:
    """Iceberg has no integer below 32 bits, and counts time in microseconds."""
    if pa.types.is_timestamp(scalar):
        return pa.timestamp("us", scalar.tz)
    if pa.types.is_time(scalar):
        return pa.time64("us")
    return pa.int32() if scalar in (pa.int8(), pa.int16()) else scalar


class IcebergParquet(ParquetFiles):
    def read(self, path: str, row_group: int, schema: pa.Schema) -> pa.RecordBatch:
        if not any(map(_may_be_escaped, schema)):
            return super().read(path, row_group, schema)
        present = {field.name: field for field in self.footer(path).schema.to_arrow_schema()}
        stored = [
            present.get(field.name) or present.get(_escaped(field.name), field) for field in schema
        ]
        batch = super().read(path, row_group, pa.schema(stored))
        columns = [
            column.view(_renamed(column.type, field.type)).cast(field.type)
            for column, field in zip(batch.columns, schema, strict=True)
        ]
        return pa.RecordBatch.from_arrays(columns, schema=schema)


def _escaped(name: str) -> str:
    text = "".join(c if c.isalnum() or c == "_" else f"_x{ord(c):X}" for c in name)
    return f"_{text}" if text[:1].isdigit() else text


def _parts(arrow_type: pa.DataType) -> list[pa.Field]:
    return [arrow_type.field(at) for at in range(arrow_type.num_fields)]


def _may_be_escaped(field: pa.Field) -> bool:
    return _escaped(field.name) != field.name or any(map(_may_be_escaped, _parts(field.type)))


def _renamed(stored: pa.DataType, wanted: pa.DataType) -> pa.DataType:
    """`stored`, with the names that `wanted` has for the fields of its rows."""
    if pa.types.is_map(stored):
        return pa.map_(stored.key_type, _renamed(stored.item_type, wanted.item_type))
    pairs = zip(_parts(stored), _parts(wanted), strict=True)
    parts = [pa.field(named.name, _renamed(part.type, named.type)) for part, named in pairs]
    if pa.types.is_list(stored):
        return pa.list_(*parts)
    return pa.struct(parts) if pa.types.is_struct(stored) else stored
