"""The HTTP port: health, metrics, the page and the Iceberg REST catalog."""

from forebay.server.http.door import HttpDoor

__all__ = ["HttpDoor"]
