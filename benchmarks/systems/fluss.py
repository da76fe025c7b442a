"""A real Fluss cluster, and Fluss's Java client."""

from contextlib import AbstractContextManager
from pathlib import Path

from benchmarks.jvm import Jvm, jvm, version
from benchmarks.report import MEMORY_BYTES
from tests.interop.fluss_cluster import Cluster, fluss_cluster

# The distribution sets no heap size, which leaves each JVM up to a quarter of the memory.
HEAPS = dict.fromkeys(["tablet_heap", "coordinator_heap", "zookeeper_heap"], str(MEMORY_BYTES // 4))


def cluster(folder: Path, options: dict[str, str] | None = None) -> AbstractContextManager[Cluster]:
    return fluss_cluster(folder, **HEAPS, java_options=["-XX:+UseG1GC"], options=options)


def java_client(folder: Path) -> AbstractContextManager[Jvm]:
    return jvm("FlussWriter.java", "fluss", folder)


def versions() -> str:
    server, client = version("fluss-server", "fluss-server"), version("fluss", "fluss-client")
    return f"Fluss's server is {server}, and its Java client is {client}."
