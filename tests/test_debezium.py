"""Change events in the shapes that Debezium gives them. tests/interop runs Debezium itself."""

import io
import json
import os
import random
import threading
import time
from base64 import b64encode
from datetime import UTC, date, datetime
from datetime import time as time_of_day
from decimal import Decimal

import pytest

import forebay
from forebay.ingest.debezium import lines, load_debezium

PLACEHOLDER = "__debezium_unavailable_value"
LAST_ROW = "'bucket.num' = '1'"
FLUSS_SUM = "'table.merge-engine' = 'aggregation', 'fields.n.agg' = 'sum'"
PAIMON_SUM = "'merge-engine' = 'aggregation', 'fields.n.aggregate-function' = 'sum'"
DECIMAL = {"type": "bytes", "name": "org.apache.kafka.connect.data.Decimal"}


@pytest.fixture
def db(tmp_path):
    with forebay.connect(tmp_path / "w") as connection:
        yield connection


def create(db, columns="n INT", options=LAST_ROW, name="t"):
    db.sql(f"CREATE TABLE {name} (id INT PRIMARY KEY NOT ENFORCED, {columns}) WITH ({options})")
    return db.table(name)


def event(op, lsn, after=None, before=None, commit=None, **source):
    sequence = json.dumps([commit and str(commit), str(lsn)])
    source = {"name": "shop", "table": "t", "lsn": lsn, "sequence": sequence, **source}
    return {"before": before, "after": after, "source": source, "op": op, "ts_ms": 1}


def enveloped(payload, **columns):
    fields = [{"field": name, **schema} for name, schema in columns.items()]
    images = [{"type": "struct", "fields": fields, "field": n} for n in ("before", "after")]
    return {"schema": {"type": "struct", "fields": images}, "payload": payload}


def text(*events):
    def line(each):
        return each if isinstance(each, bytes) else json.dumps(each, separators=(",", ":")).encode()

    return b"".join(line(each) + b"\n" for each in events)


def load(table, *events, source=None):
    return load_debezium(table, io.BytesIO(text(*events)), "feed", source)


def rows(table):
    return sorted(tuple(row.values()) for row in table.scan().to_arrow().to_pylist())


def base64(number, size=16):
    return b64encode(number.to_bytes(size, signed=True)).decode()


def named(name, kind="int64"):
    return {"type": kind, "name": f"io.debezium.{name}"}


@pytest.mark.parametrize("wrap", [lambda e: e, lambda e: enveloped(e, id={"type": "int32"})])
@pytest.mark.parametrize("options", [LAST_ROW, "'bucket' = '1'", "'sequence.field' = 'n'"])
def test_a_table_follows_snapshot_creates_updates_deletes_and_key_changes(db, wrap, options):
    table = create(db, "n INT NOT NULL", options)
    events = [
        event("r", 10, {"id": 1, "n": 1}),
        event("r", 10, {"id": 2, "n": 2}),
        event("c", 10, {"id": 3, "N": 3}),
        event("u", 20, {"id": 1, "n": 10}),
        event("d", 30, before={"id": 2, "n": 0}),
        None,
        event("d", 40, before={"id": 3, "n": 0}),
        None,
        event("c", 40, {"id": 4, "n": 3}),
        event("u", 50, {"id": 5, "n": 3}, {"id": 4, "n": 3}),
    ]
    assert load(table, *map(wrap, events)) == (8, 0)
    assert rows(table) == [(1, 10), (5, 3)]


def test_lines_that_change_no_row_are_passed_over(db):
    table = create(db)
    others = [
        b"",
        None,
        {"schema": None, "payload": None},
        {"ts_ms": 5},
        {"status": "BEGIN", "id": "7:8", "event_count": None},
        {"op": "m", "source": {}, "message": {}},
        {"source": {}, "ddl": "CREATE TABLE t (id INT)"},
    ]
    first = b"\xef\xbb\xbf" + json.dumps(event("c", 1, {"id": 1, "n": 1})).encode() + b"\r"
    assert load(table, first, *others) == (1, 0)


def test_a_delete_removes_the_whole_row_of_a_wider_table(db):
    table = create(db, "n INT, note STRING")
    table.write([{"id": 1, "n": 1, "note": "ours"}])
    load(table, event("d", 1, before={"id": 1, "n": 1}))
    assert rows(table) == []


HISTORY = [
    event("r", 100, {"id": 1, "n": 1}),
    event("r", 100, {"id": 2, "n": 2}),
    event("r", 100, {"id": 3, "n": 4}),
    event("u", 90, {"id": 1, "n": 8}, {"id": 1, "n": 1}),  # it began before the snapshot
    event("u", 110, {"id": 1, "n": 16}, {"id": 1, "n": 8}),
    event("u", 105, {"id": 2, "n": 32}, {"id": 2, "n": 2}, commit=120),  # began first
    *(event("c", 130, {"id": key, "n": 64}, commit=120) for key in (4, 5, 6)),  # a COPY
    event("d", 150, before={"id": 3, "n": 4}, commit=140),
    event("c", 150, {"id": 7, "n": 4}, commit=140),
]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (LAST_ROW, {1: 16, 2: 32, 4: 64, 5: 64, 6: 64, 7: 4}),
        (FLUSS_SUM, {1: 25, 2: 34, 3: 4, 4: 64, 5: 64, 6: 64, 7: 4}),
        (PAIMON_SUM, {1: 16, 2: 32, 3: 0, 4: 64, 5: 64, 6: 64, 7: 4}),
    ],
    ids=["last row", "Fluss sum", "Paimon sum"],
)
def test_events_sent_again_after_a_crash_take_effect_once(db, options, expected):
    """After each event the source starts again from an earlier one, in this load or a new one."""
    chance = random.Random(5)
    for attempt in range(6):
        table, loads = create(db, options=options, name=f"t{attempt}"), [[]]
        for end in range(1, len(HISTORY) + 1):
            loads[-1] += HISTORY[chance.randrange(end) : end]
            loads += [[]] * (chance.random() < attempt / 5)
        counts = [load(table, *events) for events in [*loads, HISTORY]]
        assert dict(rows(table)) == expected
        assert sum(applied for applied, _ in counts) == len(HISTORY)
        assert counts[-1] == (0, len(HISTORY))


def test_the_position_outlives_the_process(tmp_path):
    with forebay.connect(tmp_path) as db:
        load(create(db, options=FLUSS_SUM), *HISTORY[:7])
    with forebay.connect(tmp_path) as db:
        assert load(db.table("t"), *HISTORY) == (4, 7)


def test_a_restart_within_the_first_transaction_changes_the_sequence_but_not_the_outcome(db):
    table = create(db, options=FLUSS_SUM)
    load(table, *(event("c", lsn, {"id": 1, "n": 1}) for lsn in (10, 20, 30)))
    again = (event("c", lsn, {"id": 1, "n": 1}, commit=10) for lsn in (20, 30, 40))
    assert load(table, *again) == (1, 2)


def test_mysql_events_are_placed_by_file_offset_and_row(db):
    table = create(db, options=FLUSS_SUM)
    places = [("b.999999", 900, 0), ("b.999999", 900, 1), ("b.1000000", 4, 0)]
    events = [
        {"op": "c", "after": {"id": 1, "n": 1}, "source": {"file": f, "pos": p, "row": r}}
        for f, p, r in places
    ]
    assert [load(table, *events[:end]) for end in (1, 2, 3)] == [(1, 0), (1, 1), (1, 2)]


def test_each_source_table_has_its_own_position_and_its_own_load(db):
    table = create(db)
    ours, other = event("c", 9, {"id": 1, "n": 1}), event("c", 5, {"id": 2, "n": 2}, table="u")
    with pytest.raises(forebay.InvalidError, match=r"line 2: this event is from 'shop\.u'"):
        load(table, ours, other)
    assert load(table, other) == (1, 0)


def test_a_new_snapshot_applies_what_differs(db):
    table = create(db, "n DOUBLE")
    load(table, event("r", 10, {"id": 1, "n": "NaN"}), event("c", 20, {"id": 2, "n": 2}))
    again = event("r", 30, {"id": 1, "n": "NaN"}), event("r", 30, {"id": 2, "n": 3})
    assert load(table, *again) == (1, 1)
    assert table.get(2)["n"] == 3


def test_events_without_a_position_apply_in_order(db):
    table = create(db)
    assert load(table, *({"op": "u", "after": {"id": 1, "n": n}} for n in (1, 2, 1))) == (3, 0)
    assert rows(table) == [(1, 1)]


LARGE = {
    "text": ("STRING", "long", PLACEHOLDER, "long"),
    "bytes": ("BYTES", "AQI=", b64encode(PLACEHOLDER.encode()).decode(), b"\1\2"),
    "texts": ("ARRAY<STRING>", ["a"], [PLACEHOLDER], ["a"]),
    "integers": ("ARRAY<INT>", [1], list(PLACEHOLDER.encode()), [1]),
    "hstore": ("MAP<STRING, STRING>", {"a": "b"}, {PLACEHOLDER: PLACEHOLDER}, [("a", "b")]),
}


@pytest.mark.parametrize(("kind", "sent", "placeholder", "stored"), LARGE.values(), ids=LARGE)
@pytest.mark.parametrize("options", [LAST_ROW, "'bucket' = '1'"])
def test_the_placeholder_keeps_the_stored_value(db, options, kind, sent, placeholder, stored):
    events = [
        event("c", 1, {"id": 1, "n": 1, "big": sent}),
        event("u", 2, {"id": 1, "n": 2, "big": placeholder}),
        event("d", 3, before={"id": 1, "n": None, "big": None}),
        event("c", 3, {"id": 2, "n": 3, "big": placeholder}),
    ]
    for cut in range(len(events)):  # wherever a commit or a load ends
        table = create(db, f"n INT, big {kind} NOT NULL", options, f"t{cut}")
        load(table, *events[:cut])
        load(table, *events[cut:])
        assert rows(table) == [(2, 3, stored)]


def test_the_placeholder_adds_nothing_to_an_aggregate(db):
    table = create(
        db, "s STRING", "'table.merge-engine' = 'aggregation', 'fields.s.agg' = 'listagg'"
    )
    load(table, event("c", 1, {"id": 1, "s": "a"}), event("u", 2, {"id": 1, "s": PLACEHOLDER}))
    assert rows(table) == [(1, "a")]


MOMENT = datetime(1969, 12, 31, 23, 59, 59, 999000)
SCALE_2 = {**DECIMAL, "parameters": {"scale": "2"}}


@pytest.mark.parametrize(
    ("kind", "schema", "sent", "expected"),
    [
        ("DECIMAL(38, 2)", SCALE_2, base64(1 - 10**38), Decimal(f"-{'9' * 36}.99")),
        ("DECIMAL(9, 4)", SCALE_2, base64(-5, 1), Decimal("-0.05")),
        ("DECIMAL(9, 2)", SCALE_2, 12.34, Decimal("12.34")),
        ("DOUBLE", SCALE_2, base64(150), 1.5),
        ("BIGINT", {**DECIMAL, "parameters": {"scale": "-2"}}, base64(15), 1500),
        ("DECIMAL(9, 3)", named("data.VariableScaleDecimal"), {"scale": 1, "value": "Dw=="}, 1.5),
        ("DECIMAL(9, 3)", None, {"scale": 1, "value": "Dw=="}, 1.5),
        ("DECIMAL(9, 0)", {"type": "string"}, "1234", 1234),
        ("DECIMAL(9, 2)", None, "12.30", Decimal("12.3")),
        ("DECIMAL(9, 2)", None, 0.1, Decimal("0.1")),
        ("DOUBLE", None, "Infinity", float("inf")),
        ("DATE", named("time.Date"), -1, date(1969, 12, 31)),
        ("DATE", None, 365, date(1971, 1, 1)),
        ("DATE", None, "2026-03-04Z", date(2026, 3, 4)),
        ("TIME(3)", named("time.Time"), 1500, time_of_day(0, 0, 1, 500000)),
        ("TIME(3)", named("time.MicroTime"), 1500, time_of_day(0, 0, 0, 1000)),
        ("TIME(3)", named("time.NanoTime"), 10**9, time_of_day(0, 0, 1)),
        ("TIME(3)", named("time.ZonedTime", "string"), "10:15:30Z", time_of_day(10, 15, 30)),
        ("TIMESTAMP(6)", named("time.Timestamp"), -1, MOMENT),
        ("TIMESTAMP(6)", named("time.MicroTimestamp"), -1000, MOMENT),
        ("TIMESTAMP(3)", named("time.NanoTimestamp"), -1, MOMENT),
        ("TIMESTAMP(3)", None, "1969-12-31T23:59:59.999Z", MOMENT),
        ("TIMESTAMP_LTZ(3)", None, "1970-01-01T07:59:59.999+08:00", MOMENT.replace(tzinfo=UTC)),
        ("BYTES", {"type": "bytes"}, "/wA=", b"\xff\0"),
        ("ARRAY<DECIMAL(9, 2)>", {"type": "array", "items": SCALE_2}, ["Mg==", None], [0.5, None]),
        ("ROW<d DATE>", None, {"d": 1}, {"d": date(1970, 1, 2)}),
        ("MAP<STRING, INT>", named("data.Json", "string"), '{"a": 1}', [("a", 1)]),
    ],
)
def test_encodings(db, kind, schema, sent, expected):
    table, created = create(db, f"v {kind}"), event("r", 1, {"id": 1, "v": sent})
    message = enveloped(created, v=schema) if schema else created
    assert load(table, message, message) == (1, 1)
    assert rows(table) == [(1, expected)]
    assert load(table, message) == (0, 1)


def test_nanoseconds_survive_in_a_key(db):
    db.sql("CREATE TABLE t (id TIMESTAMP(9) PRIMARY KEY NOT ENFORCED, s STRING)")
    sent = [("c", 1, "a"), ("c", 2, "b"), ("u", 1, PLACEHOLDER)]
    for lsn, (op, key, value) in enumerate(sent):
        message = enveloped(event(op, lsn, {"id": key, "s": value}), id=named("time.NanoTimestamp"))
        load(db.table("t"), message)
    assert db.sql("SELECT s FROM t ORDER BY id").fetchall() == [("a",), ("b",)]


def test_the_schema_may_change_within_a_stream(db):
    table = create(db, "n DECIMAL(9, 3)")
    schemas = [{**DECIMAL, "parameters": {"scale": str(scale)}} for scale in (1, 1, 2, 1)]
    events = [event("c", key, {"id": key, "n": base64(5)}) for key in range(4)]
    load(table, *(enveloped(each, n=schema) for each, schema in zip(events, schemas, strict=True)))
    assert [str(n) for _, n in rows(table)] == ["0.500", "0.500", "0.050", "0.500"]


def bad(value):
    return event("c", 5, {"id": 2, "n": value})


@pytest.mark.parametrize(
    ("kind", "line", "problem"),
    [
        ("DECIMAL(9, 2)", bad("BNI="), "'BNI=': it may be a decimal in base64.*schemas.enable"),
        ("DECIMAL(9, 2)", bad("1234"), "it may be a decimal in base64"),
        ("TIMESTAMP(6)", bad(1700000000000), "milli-, micro- or nanoseconds.*isostring"),
        ("TIME(3)", bad(5), "milli-, micro- or nanoseconds"),
        ("TIME(3)", enveloped(bad(86_400_000), n=named("time.Time")), "not a time of day"),
        ("TIMESTAMP(6)", enveloped(bad(2**63 - 1), n=named("time.Timestamp")), "its year"),
        ("BYTES", enveloped(bad("00ff"), n={"type": "string"}), "binary.handling.mode"),
        ("DATE", enveloped(bad("x"), n=named("time.Date")), "cannot hold 'x'"),
        ("INT", bad(2**40), r"column 'n' is INT and cannot hold 1099511627776\. Correct"),
        ("STRING", bad(PLACEHOLDER), "a key has changed"),
        ("INT", event("c", 5, {"id": 2, "m": 1}), "no column 'm'.*ALTER TABLE"),
        ("INT", event("c", 5, {"n": 1}), "no value for the key column 'id'"),
        ("INT", event("d", 5), "does not say which row"),
        ("INT", event("t", 5), "was truncated"),
        ("INT", {"id": 2, "n": 1}, "not a Debezium change event"),
        ("INT", [1], "not a Debezium change event"),
        ("INT", {"schema": 5, "payload": bad(1)}, "its schema is not"),
        ("INT", enveloped(bad(1), n=DECIMAL), "its schema is not"),
        ("INT", b'{"op":"c","aft', "not JSON"),
        ("INT", b"\xff", "not UTF-8"),
    ],
)
def test_a_refusal_names_its_line_and_leaves_the_events_before_it(db, kind, line, problem):
    table = create(db, f"n {kind}")
    first, last = (event("c", key, {"id": key, "n": None}) for key in (1, 9))
    with pytest.raises(forebay.InvalidError, match=f"^feed, line 3: .*{problem}"):
        load(table, first, None, line, last)
    assert rows(table) == [(1, None)]
    assert load(table, first, last) == (1, 1)


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        (event("u", 5, {"id": 1, "n": 2}), "REPLICA IDENTITY FULL"),
        (event("d", 5, before={"id": 1, "n": None}), "REPLICA IDENTITY FULL"),
        (event("d", 5, before={"id": 1, "n": 0}), "REPLICA IDENTITY FULL"),
        (event("r", 1, {"id": 1, "n": 2}), "may or may not include"),
        (
            {"op": "c", "after": {"id": 1, "n": 2}, "source": {"name": "shop", "table": "t"}},
            "twice",
        ),
    ],
)
def test_a_sum_refuses_what_it_cannot_keep_exact(db, line, problem):
    table = create(db, options=PAIMON_SUM)
    with pytest.raises(forebay.InvalidError, match=f"line 2: .*{problem}"):
        load(table, event("r", 1, {"id": 1, "n": 1}), line)
    assert rows(table) == [(1, 1)]


def test_a_table_without_a_key_is_refused(db):
    db.sql("CREATE TABLE t (id INT)")
    with pytest.raises(forebay.InvalidError, match="no primary key"):
        load(db.table("t"), event("c", 1, {"id": 1}))


def test_the_feed_may_be_named(db):
    table = create(db, options="'merge-engine' = 'partial-update', 'fields.n.sources' = 'crm'")
    load(table, event("c", 1, {"id": 1, "n": 1}), source="crm")
    assert rows(table) == [(1, 1)]


def test_an_open_pipe_commits_at_a_pause_even_within_a_line(db):
    table, (out, into) = create(db), os.pipe()
    data = text(*(event("c", key, {"id": key, "n": key}) for key in (1, 2)))
    with open(out, "rb") as stream:
        loader = threading.Thread(target=load_debezium, args=(table, stream, "pipe", None))
        loader.start()
        with open(into, "wb", buffering=0) as pipe:
            for key, part in ((1, data[:-9]), (2, data[-9:])):
                pipe.write(part)
                deadline = time.monotonic() + 30
                while not table.get(key):
                    assert time.monotonic() < deadline
                    time.sleep(0.005)
        loader.join()


def test_a_long_stream_is_read_a_batch_at_a_time(monkeypatch):
    monkeypatch.setattr(lines, "BATCH_BYTES", 1)
    line = b"x" * 999
    stream = io.BytesIO(b"\n".join([line] * 5000))
    batches = lines.line_batches(stream)
    first = next(batches)
    assert stream.tell() < 2_000_000
    assert first + [each for batch in batches for each in batch] == [line] * 5000


def test_a_line_that_never_ends_is_refused(db, monkeypatch):
    monkeypatch.setattr(lines, "MAX_LINE_BYTES", 1 << 20)
    with pytest.raises(forebay.InvalidError, match="line 1: it is longer than 1 MiB"):
        load(create(db), b"x" * (3 << 20))
