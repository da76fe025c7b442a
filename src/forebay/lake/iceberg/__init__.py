"""Apache Iceberg's table format, version 2 with position deletes."""

from forebay.lake.iceberg.table import IcebergLake

__all__ = ["IcebergLake"]
