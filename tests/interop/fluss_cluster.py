"""A real Fluss cluster on loopback: ZooKeeper, a coordinator and one tablet server."""

import socket
import subprocess
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

JARS = Path(__file__).parents[2] / "build/fluss-server"  # `make interop` fetches them
HOST = "127.0.0.1"
QUICK_START = ("-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC")  # for tests, not for measuring
_ZOOKEEPER = "org.apache.fluss.shaded.zookeeper3.org.apache.zookeeper.server.ZooKeeperServerMain"
_SERVER = "org.apache.fluss.server"


class Cluster(NamedTuple):
    address: str  # for `bootstrap.servers`
    processes: dict[str, subprocess.Popen]


@contextmanager
def fluss_cluster(
    folder,
    *,
    tablet_heap="512m",
    coordinator_heap="256m",
    zookeeper_heap="128m",
    java_options=QUICK_START,
    options=None,
):
    """Yields a `Cluster` that takes writes. `options` go into its `server.yaml`."""
    folder = Path(folder).absolute()
    folder.mkdir(parents=True, exist_ok=True)
    zookeeper, coordinator, tablet = _free_ports(3)
    config = {"dataDir": folder / "zookeeper", "clientPortAddress": HOST, "clientPort": zookeeper}
    _write(folder / "zoo.cfg", "=", {**config, "admin.enableServer": "false"})
    config = {
        "zookeeper.address": f"{HOST}:{zookeeper}",
        "data.dir": folder / "data",
        "remote.data.dir": folder / "remote",
        "tablet-server.id": 0,
    }
    _write(folder / "server.yaml", ": ", config | (options or {}))
    processes = {}

    def start(name, heap, *arguments):
        command = ["java", f"-Xmx{heap}", *java_options, f"-Djava.io.tmpdir={folder}"]
        command += ["--add-opens=java.base/java.nio=ALL-UNNAMED", "-cp", JARS / "*", *arguments]
        with (folder / f"{name}.log").open("w") as log:
            process = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
        processes[name] = running.enter_context(process)
        running.callback(process.kill)

    def server(port):
        return "--configDir", folder, f"-Dbind.listeners=FLUSS://{HOST}:{port}"

    def wait_for(name, words):
        deadline = time.monotonic() + 300
        while words not in (folder / f"{name}.log").read_text():
            for other, process in processes.items():
                if process.poll() is not None or time.monotonic() > deadline:
                    log = (folder / f"{other}.log").read_text()
                    raise RuntimeError(f"the Fluss cluster did not start. {other}: {log[-3000:]}")
            time.sleep(0.1)

    with ExitStack() as running:
        start("zookeeper", zookeeper_heap, _ZOOKEEPER, folder / "zoo.cfg")
        wait_for("zookeeper", "binding to port")
        main = f"{_SERVER}.coordinator.CoordinatorServer"
        start("coordinator", coordinator_heap, main, *server(coordinator))
        wait_for("coordinator", "End initializing coordinator context")
        start("tablet", tablet_heap, f"{_SERVER}.tablet.TabletServer", *server(tablet))
        wait_for("coordinator", "New tablet server callback")
        yield Cluster(f"{HOST}:{coordinator}", processes)


def _free_ports(count):
    with ExitStack() as probes:
        sockets = [probes.enter_context(socket.create_server((HOST, 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in sockets]


def _write(path, separator, values):
    path.write_text("".join(f"{name}{separator}{value}\n" for name, value in values.items()))
