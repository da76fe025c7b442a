"""Apache Iceberg's table format, version 2 with position deletes. It needs the `iceberg` extra."""

from forebay.lake.iceberg.table import IcebergLake

__all__ = ["IcebergLake"]
