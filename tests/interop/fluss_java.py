"""Drives Fluss's Java client, through FlussClient.java.

A row is a list. Dates are days, times are milliseconds and timestamps are nanoseconds, since the
epoch or midnight. Decimals are text, bytes are hexadecimal, and a map is a list of pairs. Floats
that JSON lacks are "NaN", "Infinity" and "-Infinity".
"""

import json
import math
import subprocess
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import pyarrow as pa

HERE = Path(__file__).parent
BUILD = HERE.parents[1] / "build"
JAVA = ["java", "-Xmx512m", "-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC"]
JAVA += ["--add-opens=java.base/java.nio=ALL-UNNAMED"]
JAVA += ["-Dorg.slf4j.simpleLogger.defaultLogLevel=error"]
_PACE = {"client.lookup.batch-timeout": "5ms", "client.writer.batch-timeout": "5ms"}
_NANOS = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}


class JavaError(Exception):
    """Has a line for each of the causes, with its class and message."""


class Client:
    """Each verb of FlussClient.java is a method, which takes a table's name and keywords."""

    def __init__(self, java, address, database="fluss", options=None):
        self._java, self.database = java, database
        self._options = {
            "bootstrap.servers": address.rpartition("/")[2],
            **_PACE,
            **(options or {}),
        }

    def __getattr__(self, verb):
        return partial(self._call, verb)

    def _call(self, verb, table="", **arguments):
        request = {"client": self._options, "database": self.database, "table": table}
        print(json.dumps({"verb": verb, **request, **arguments}), file=self._java.stdin, flush=True)
        line = self._java.stdout.readline()
        assert line, "Java has stopped; `make interop` sets up what it needs"
        answer = json.loads(line)
        if "error" in answer:
            raise JavaError(answer["error"])
        return answer["value"]

    def upsert(self, table, rows, **arguments):
        return self.write(table, changes=[["upsert", row] for row in rows], **arguments)

    def delete(self, table, rows, **arguments):
        return self.write(table, changes=[["delete", row] for row in rows], **arguments)

    def changes(self, table, **arguments):
        """Each bucket's change types and rows."""
        log = self.log(table, **arguments)
        return {bucket: [record[2:] for record in records] for bucket, records in log.items()}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


@contextmanager
def java_clients(folder, plugins=()):
    """Yields `Client` without its first argument. One JVM serves them all."""
    jars = ":".join(f"{BUILD / name}/*" for name in ("fluss", *plugins))
    command = [*JAVA, f"-Djava.io.tmpdir={folder}", "-cp", jars, HERE / "FlussClient.java"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "encoding": "utf-8"}
    with subprocess.Popen(command, **pipes) as java:
        yield partial(Client, java)


def unordered(rows):
    """Comparable whatever their order. As text, -0.0 differs from 0.0."""
    return sorted(map(json.dumps, rows))


def joined(buckets):
    return [row for rows in buckets.values() for row in rows]


def rows_of(result):
    """What forebay has read, as the Java client would show it."""
    return [_shown(row) for row in result.to_arrow().to_struct_array()]


def _shown(scalar):
    kind = scalar.type
    if not scalar.is_valid:
        return None
    if pa.types.is_struct(kind):
        return [_shown(value) for value in scalar.values()]
    if pa.types.is_nested(kind):
        return [_shown(value) for value in scalar.values]
    if pa.types.is_timestamp(kind):
        return scalar.value * _NANOS[kind.unit]
    if pa.types.is_time(kind):
        return scalar.value * _NANOS[kind.unit] // _NANOS["ms"]
    if pa.types.is_date(kind):
        return scalar.value
    value = scalar.as_py()
    if pa.types.is_decimal(kind):
        return f"{value:f}"
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)
    return value.hex() if isinstance(value, bytes) else value
