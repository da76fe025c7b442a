"""The Arrow Flight port, for forebay's own client and for Flight SQL drivers."""

from typing import Any

import pyarrow as pa
from pyarrow import flight

from forebay.api.remote import wire
from forebay.errors import UnavailableError
from forebay.server import native
from forebay.server.access import DeniedError, Tokens
from forebay.server.service import Service


class _Access(flight.ServerMiddleware):  # type: ignore[misc]
    def __init__(self, may_write: bool) -> None:
        self.may_write = may_write


class _Gate(flight.ServerMiddlewareFactory):  # type: ignore[misc]
    def __init__(self, tokens: Tokens) -> None:
        self._tokens = tokens

    def start_call(self, info: Any, headers: dict[str, list[str]]) -> _Access:
        _, _, token = headers.get("authorization", [""])[0].partition(" ")
        try:
            return _Access(self._tokens.may_write(token))
        except DeniedError as error:
            raise flight.FlightUnauthenticatedError(str(error)) from None


class FlightDoor(flight.FlightServerBase):  # type: ignore[misc]
    def __init__(self, service: Service, port: int) -> None:
        self._service, config = service, service.config
        scheme, tls = "grpc+tls" if config.tls else "grpc", config.tls
        try:
            super().__init__(
                f"{scheme}://{config.address(port)}",
                tls_certificates=tls and [(tls.certificate.read_bytes(), tls.key.read_bytes())],
                middleware={"access": _Gate(config.tokens)},
            )
        except pa.ArrowException:
            raise UnavailableError(
                f"cannot listen on {config.address(port)}. Choose another --flight-port."
            ) from None
        self.url = f"{scheme}://{config.address(self.port)}"

    def do_exchange(self, context: Any, descriptor: Any, reader: Any, writer: Any) -> None:
        command = descriptor.command or b""
        if not command.startswith(wire.PREFIX):
            raise NotImplementedError("this server has no such exchange")
        may_write = context.get_middleware("access").may_write
        native.answer(
            self._service, may_write, context, command[len(wire.PREFIX) :], reader, writer
        )

    def stop(self) -> None:
        self.shutdown()
