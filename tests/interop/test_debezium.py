"""Debezium's embedded engine follows PostgreSQL, and its events are piped into `forebay load`."""

import json
import re
import subprocess
import sys
import time
from contextlib import contextmanager
from datetime import date, datetime
from datetime import time as time_of_day
from decimal import Decimal
from pathlib import Path

import pytest
from postgres import HOST, USER, postgres

import forebay

HERE = Path(__file__).parent
JARS = HERE.parents[1] / "build/debezium/*"  # `make interop` fetches them
LARGE = "(SELECT string_agg(md5(n::text), '') FROM generate_series(1, 300) n)"
MANY = "(SELECT array_agg(hashint4(n)) FROM generate_series(1, 3000) n)"

COLUMNS = {  # the type in PostgreSQL, the type here, a value, and how to read its JSON
    "name": ("text NOT NULL", "STRING", "'Zoë \"Z\"\n'", str),
    "price": ("numeric(30, 4)", "DECIMAL(30, 4)", "-12345678901234567890.0123", Decimal),
    "ratio": ("numeric", "DECIMAL(20, 8)", "0.00012", Decimal),
    "weight": ("float8", "DOUBLE", "1.1e-7", float),
    "sold": ("boolean", "BOOLEAN", "true", bool),
    "born": ("date", "DATE", "'1969-07-20'", date.fromisoformat),
    "opens": ("time(3)", "TIME(3)", "'23:59:58.125'", time_of_day.fromisoformat),
    "closes": ("time", "TIME(3)", "'00:00:01.5'", time_of_day.fromisoformat),
    "made": ("timestamp(3)", "TIMESTAMP(3)", "'1969-12-31 23:59:59.999'", datetime.fromisoformat),
    "seen": ("timestamp", "TIMESTAMP(6)", "'2026-03-04 05:06:07.000008'", datetime.fromisoformat),
    "paid": (
        "timestamptz",
        "TIMESTAMP_LTZ(6)",
        "'2026-03-04 05:06:07.8+08'",
        datetime.fromisoformat,
    ),
    "token": ("uuid", "STRING", "gen_random_uuid()", str),
    "body": ("text", "STRING", LARGE, str),
    "image": ("bytea", "BYTES", f"decode({LARGE}, 'hex')", lambda text: bytes.fromhex(text[2:])),
    "counts": ("int[]", "ARRAY<INT>", MANY, list),
    "tags": ("text[]", "ARRAY<STRING>", f"ARRAY[{LARGE}, NULL]", list),
}
VALUES = ", ".join(value for _, _, value, _ in COLUMNS.values())

WITH_SCHEMAS = {}
WITHOUT_SCHEMAS = {
    "converter.schemas.enable": "false",
    "decimal.handling.mode": "string",
    "time.precision.mode": "isostring",
    "provide.transaction.metadata": "true",
    "heartbeat.interval.ms": 500,
}


@pytest.fixture(scope="module")
def server():
    with postgres() as running:
        yield running


class Pipeline:
    """A table of PostgreSQL, and one of the same name that follows it."""

    def __init__(self, server, folder, name, definition):
        self.server, self.name = server, name
        self.warehouse, self.offsets = folder / "warehouse", folder / "offsets"
        with forebay.connect(self.warehouse) as db:
            db.sql(f"CREATE TABLE {name} {definition}")

    @contextmanager
    def running(self, settings):
        """Debezium is killed at the end. It never acknowledges a change to the server."""
        defaults = {
            "name": self.name,
            "connector.class": "io.debezium.connector.postgresql.PostgresConnector",
            "database.hostname": HOST,
            "database.port": self.server.port,
            "database.user": USER,
            "database.password": "unused",
            "database.dbname": "postgres",
            "plugin.name": "pgoutput",
            "slot.name": self.name,
            "topic.prefix": "shop",
            "table.include.list": f"public.{self.name}",
            "offset.storage.file.filename": self.offsets,
            "offset.flush.interval.ms": 0,
            "flush.lsn.source": "false",
            "poll.interval.ms": 20,
        }
        java = ["java", "-XX:TieredStopAtLevel=1", "-Duser.timezone=GMT", "-cp", JARS]
        java += [
            HERE / "DebeziumFeed.java",
            *(f"{k}={v}" for k, v in (defaults | settings).items()),
        ]
        load = [sys.executable, "-m", "forebay.cli", "load", self.warehouse, self.name, "-"]
        load += ["--format", "debezium"]
        with (
            subprocess.Popen(java, stdout=subprocess.PIPE) as self.debezium,
            subprocess.Popen(
                load, stdin=self.debezium.stdout, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
            ) as self.load,
        ):
            try:
                yield
            finally:
                self.debezium.kill()
                self.report = self.load.communicate()[0].decode()
                print(self.report)  # which pytest shows on a failure
        assert self.load.returncode == 0

    def rows(self):
        with forebay.connect(self.warehouse, read_only=True) as db:
            return db.sql(f"SELECT * FROM {self.name} ORDER BY id").to_arrow().to_pylist()

    def changes(self):
        with forebay.connect(self.warehouse, read_only=True) as db:
            return db.sql(f"SELECT COUNT(*) FROM {self.name}$changelog").fetchall()[0][0]

    def offsets_past_snapshot(self):
        """The file is rewritten in place, so two readings must agree."""
        for _ in range(300):
            content = self.offsets.read_bytes()
            time.sleep(0.1)
            if b"lsn_proc" in content and content == self.offsets.read_bytes():
                return content
        raise AssertionError("Debezium stored no offset")

    def assert_catches_up(self, readers):
        """While the pipe stays open."""
        text = self.server.run(f"SELECT json_agg(t ORDER BY id) FROM {self.name} t")
        expected = [
            {name: v if v is None else readers.get(name, int)(v) for name, v in row.items()}
            for row in json.loads(text, parse_float=Decimal)
        ]
        deadline = time.monotonic() + 60
        while self.rows() != expected and time.monotonic() < deadline:
            assert (self.debezium.poll(), self.load.poll()) == (None, None)
            time.sleep(0.2)
        assert self.rows() == expected


def interleave(server, first, second):
    """`first` is written before `second`, and committed after it."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(server.psql(), **pipes) as slow:
        print(f"BEGIN; {first}; SELECT 'written';", file=slow.stdin, flush=True)
        assert slow.stdout.readline() == "written\n"
        server.run(second)
        slow.communicate("COMMIT;")
    assert slow.returncode == 0


@pytest.mark.parametrize(
    ("name", "settings"), [("enveloped", WITH_SCHEMAS), ("bare", WITHOUT_SCHEMAS)]
)
def test_a_table_ends_equal_to_its_source(server, tmp_path, name, settings):
    theirs, ours = (", ".join(f"{n} {c[side]}" for n, c in COLUMNS.items()) for side in (0, 1))
    readers = {column: read for column, (*_, read) in COLUMNS.items()}
    server.run(f"""
        CREATE TABLE {name} (id bigint PRIMARY KEY, {theirs});
        INSERT INTO {name} SELECT id, {VALUES} FROM generate_series(1, 6) id;
        INSERT INTO {name} (id, name) VALUES (7, '');
    """)
    pipeline = Pipeline(server, tmp_path, name, f"(id BIGINT PRIMARY KEY NOT ENFORCED, {ours})")
    with pipeline.running(settings):
        pipeline.assert_catches_up(readers)
        copied = "".join(f"{key}\tcopy\n" for key in range(100, 600))
        server.run(f"""
            UPDATE {name} SET price = 0.5, born = '2026-12-31' WHERE id = 1;
            UPDATE {name} SET body = NULL, seen = NULL WHERE id = 2;
            UPDATE {name} SET id = 30 WHERE id = 3;
            DELETE FROM {name} WHERE id = 4;
            BEGIN;
            INSERT INTO {name} VALUES (8, {VALUES});
            UPDATE {name} SET sold = false WHERE id = 8;
            UPDATE {name} SET id = 4 WHERE id = 8;
            COMMIT;
            COPY {name} (id, name) FROM STDIN;\n{copied}\\.
        """)
        interleave(
            server,
            f"UPDATE {name} SET name = 'slow' WHERE id = 5",
            f"UPDATE {name} SET name = 'fast' WHERE id = 6",
        )
        pipeline.assert_catches_up(readers)


def test_sums_stay_exact_when_debezium_is_killed_and_sends_events_again(server, tmp_path):
    server.run("""
        CREATE TABLE sums (id bigint PRIMARY KEY, amount numeric(12, 2));
        ALTER TABLE sums REPLICA IDENTITY FULL;
        INSERT INTO sums SELECT id, id * 1.25 FROM generate_series(1, 20) id;
    """)
    definition = """(id BIGINT PRIMARY KEY NOT ENFORCED, amount DECIMAL(12, 2)) WITH (
        'merge-engine' = 'aggregation', 'fields.amount.aggregate-function' = 'sum',
        'aggregation.remove-record-on-delete' = 'true')"""
    pipeline, readers = Pipeline(server, tmp_path, "sums", definition), {"amount": Decimal}
    with pipeline.running(WITH_SCHEMAS):
        pipeline.assert_catches_up(readers)
        server.run("UPDATE sums SET amount = 0.5 WHERE id = 20")
        pipeline.assert_catches_up(readers)
        early = pipeline.offsets_past_snapshot()
        server.run("UPDATE sums SET amount = amount + 1")
        server.run("COPY sums FROM STDIN;\n21\t5\n22\t5\n\\.\nDELETE FROM sums WHERE id = 1")
        interleave(
            server,
            "UPDATE sums SET id = 40 WHERE id = 2",
            "UPDATE sums SET amount = 7 WHERE id = 3",
        )
        pipeline.assert_catches_up(readers)

    def assert_restart_skips(key, events):
        before = pipeline.changes()
        server.run(f"INSERT INTO sums VALUES ({key}, 0.01)")
        with pipeline.running(WITH_SCHEMAS):
            pipeline.assert_catches_up(readers)
        assert pipeline.changes() == before + 1
        assert re.findall(r"\d+", pipeline.report) == ["1", str(events)]

    pipeline.offsets.write_bytes(early)  # so it sends the changes since then again
    assert_restart_skips(50, events=26)
    pipeline.offsets.unlink()  # so it takes another snapshot
    assert_restart_skips(51, events=22)
