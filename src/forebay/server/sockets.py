"""Opens a door's port."""

import socket

from forebay.errors import UnavailableError
from forebay.server.service import Config


def listen(config: Config, port: int, flag: str) -> socket.socket:
    """A name with several addresses gets one of IPv4 if it can."""
    try:
        family, *_, address = min(socket.getaddrinfo(config.host, port, type=socket.SOCK_STREAM))
        return socket.create_server(address, family=family, dualstack_ipv6=address[0] == "::")
    except OSError:
        raise UnavailableError(
            f"cannot listen on {config.address(port)}. Choose another {flag}."
        ) from None
