"""A read-only Iceberg REST catalog, through which other engines get a Union Read."""

from forebay.server.iceberg.rest import RestCatalog

__all__ = ["RestCatalog"]
