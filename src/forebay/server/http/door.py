"""The routes of the HTTP port, and who may use them."""

import threading
from importlib import import_module
from typing import Any
from urllib.parse import parse_qsl, unquote

from forebay.server.http.guards import SiteGuard
from forebay.server.http.listener import Listener
from forebay.server.http.messages import RefusedError, Request, Response
from forebay.server.service import BusyError, Service


class HttpDoor:
    def __init__(self, service: Service, port: int) -> None:
        self._service, config = service, service.config
        self._guard = SiteGuard(config)
        self._catalog: Any = None
        self._lock = threading.Lock()
        self._listener = Listener(config, port, self._answer)
        self.url = f"{'https' if config.tls else 'http'}://{config.address(self._listener.port)}"

    def _answer(self, request: Request) -> Response:
        self._guard.check(request.headers)
        if self._service.is_stopping:
            raise BusyError("the server is stopping.")
        path, _, query = request.target.partition("?")
        if path == "/health":
            return Response.of_json({"status": "ok"})
        scheme, _, token = request.headers.get("Authorization", "").partition(" ")
        self._service.config.tokens.may_write(token.strip() if scheme.lower() == "bearer" else None)
        if path == "/iceberg" or path.startswith("/iceberg/"):
            return self._iceberg(request.method, path, query)
        raise RefusedError(404, "no such path. There are /, /health, /metrics and /iceberg.")

    def _iceberg(self, method: str, path: str, query: str) -> Response:
        with self._lock:
            if self._catalog is None:
                self._catalog = import_module("forebay.server.iceberg").RestCatalog(self._service)
        segments = [unquote(segment) for segment in path.split("/")[2:] if segment]
        parameters = dict(parse_qsl(query, keep_blank_values=True))
        status, content = self._catalog.answer(method, segments, parameters)
        return Response(status) if content is None else Response.of_json(content, status)

    def stop(self) -> None:
        self._listener.stop()
        with self._lock:
            if self._catalog:
                self._catalog.close()
