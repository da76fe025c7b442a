"""`forebay serve`."""

import logging
import re
import signal
import threading
from collections.abc import Mapping
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from forebay.api import connect
from forebay.cli.terminal import note, say
from forebay.errors import InvalidError
from forebay.server.access import Tls, Tokens, is_loopback
from forebay.server.run import Opener, serving
from forebay.server.service import Config, Limits

_EXTRA_MODULES = ("google.protobuf", "prometheus_client", "tornado")


def configured(
    host: str,
    tokens: Path | None,
    insecure: bool,
    cert: Path | None,
    key: Path | None,
    limits: Limits,
) -> Config:
    if bool(cert) != bool(key):
        raise InvalidError("--tls-cert and --tls-key go together. Give both.")
    config = Config(host, Tokens.load(tokens), Tls(cert, key) if cert and key else None, limits)
    if config.tls:
        config.tls.context()
    if is_loopback(host):
        return config
    if not (config.tokens.are_needed or insecure):
        raise InvalidError(
            f"on {host}, anyone who reaches this machine could read and change everything. Give "
            "--tokens FILE or set FOREBAY_WRITE_TOKEN, or else say --insecure."
        )
    if config.tokens.are_needed and not config.tls:
        note("warning: without --tls-cert, tokens and rows cross the network as plain text.")
    return config


def run_serve(
    warehouse: str, config: Config, ports: Mapping[str, int], advertised: str | None
) -> None:
    if "://" in warehouse:
        raise InvalidError("serve takes the folder of a warehouse, not a URL.")
    if advertised and "fluss" not in ports:
        raise InvalidError("--advertised-address is for Fluss clients. Give --fluss-port too.")
    doors = _doors(ports, _address(advertised) if advertised else None)
    if "fluss" in ports and config.tls and not is_loopback(config.host):
        note("warning: Fluss clients have no TLS, so their tokens and rows are plain text.")
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    stop = threading.Event()

    def end(number: int, _: object) -> None:
        signal.signal(number, signal.SIG_DFL)  # a second one is as safe as any crash
        stop.set()

    signal.signal(signal.SIGINT, end)
    signal.signal(signal.SIGTERM, end)
    with connect(warehouse) as db, serving(db, config, doors) as urls:
        say("".join(f"{name}: {url}\n" for name, url in urls.items()) + "Ready.")
        stop.wait()


def _address(text: str) -> tuple[str, int]:
    match = re.fullmatch(r"(?:\[([0-9A-Fa-f:.]+)\]|([\w.-]+)):([0-9]{1,5})", text, re.ASCII)
    if not match or not 0 < int(match[3]) < 1 << 16:
        raise InvalidError(f"--advertised-address is '{text}', but must be like example.org:9123.")
    return match[1] or match[2], int(match[3])


def _doors(ports: Mapping[str, int], advertised: tuple[str, int] | None) -> dict[str, Opener]:
    try:
        is_installed = all(map(find_spec, _EXTRA_MODULES))
    except ImportError:
        is_installed = False
    if not is_installed:
        raise InvalidError("serve needs the extra `server`. Install forebay[server].")
    from forebay.server.flight import FlightDoor
    from forebay.server.http import HttpDoor

    doors: dict[str, Opener] = {
        "flight": partial(FlightDoor, port=ports["flight"]),
        "http": partial(HttpDoor, port=ports["http"]),
    }
    if "fluss" in ports:
        from forebay.server.fluss.door import FlussDoor

        doors["fluss"] = partial(FlussDoor, port=ports["fluss"], advertised=advertised)
    return doors
