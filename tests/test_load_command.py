"""`forebay load` loads each file once, keeps bad rows, and makes tables."""

import csv
import gzip
import io
import json
import sys
from datetime import date, datetime
from decimal import Decimal
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import forebay
from forebay.cli import main
from forebay.ingest import text
from forebay.ingest.source import Source


@pytest.fixture
def load(tmp_path, monkeypatch, capsys):
    """Load into a warehouse whose table `t` sums, so that a row loaded twice shows."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FOREBAY_TRACEBACK", "1")
    sql("""
        CREATE TABLE t (id INT PRIMARY KEY NOT ENFORCED, n INT)
        WITH ('table.merge-engine' = 'aggregation', 'fields.n.agg' = 'sum')
    """)

    def load(arguments, content="", code=0):
        data = content.encode() if isinstance(content, str) else content
        monkeypatch.setattr(sys, "argv", ["forebay", "load", "w", *arguments.split()])
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
        with pytest.raises(SystemExit) as stop:
            main()
        shown = "".join(capsys.readouterr())
        assert stop.value.code == code, shown
        return shown

    return load


def sql(statement):
    with forebay.connect("w") as db:
        return db.sql(statement).fetchall()


def column_types(table):
    with forebay.connect("w", read_only=True) as db:
        return [str(column.type) for column in db.table(table)._definition.columns]


def rejects():
    with open("bad.csv", newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_content_is_loaded_once_whatever_its_name_or_packing(load):
    content = b"id,n\n1,5\n"
    Path("a.csv").write_bytes(content)
    Path("b.csv.gz").write_bytes(gzip.compress(content))
    assert load("t a.csv b.csv.gz").count("skipped") == 1
    assert "standard input: skipped" in load("t -", content)
    assert sql("SELECT n FROM t") == [(5,)]
    load("t a.csv --again")
    assert "skipped" in load("t a.csv")
    assert sql("SELECT n FROM t") == [(10,)]


def test_an_interrupted_load_leaves_nothing_and_is_not_remembered(load, monkeypatch):
    content = "id,n\n" + "1,1\n" * 140_000
    monkeypatch.setattr(text, "BLOCK_SIZE", 10_000)

    def interrupt(source):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Source, "check_unchanged", interrupt)
        load("t -", content, code=130)
    assert sql("SELECT n FROM t") == []
    load("t -", content)
    assert sql("SELECT n FROM t") == [(140_000,)]


def test_rejects_get_each_bad_row_once_and_the_table_the_rest(load, monkeypatch):
    monkeypatch.setattr(text, "BLOCK_SIZE", 20)
    content = 'id;n\n1;1\n1;x\n;\n1;"a\nb"\n;4\n1;2;3\n\n1;x\n' + "1;1\n" * 20 + "1;10,0\n"
    assert "22 rows written to t, 5 bad rows to bad.csv" in load("t - --rejects bad.csv", content)
    assert "skipped" in load("t - --rejects bad.csv", content)
    assert sql("SELECT n FROM t") == [(31,)]
    assert [(row["line"], row["column"], row["value"], row["row"]) for row in rejects()] == [
        ("3", "n", "x", "1;x"),
        ("5", "n", "a\nb", '1;"a\nb"'),
        ("7", "id", "", ";4"),
        ("8", "", "", "1;2;3"),
        ("10", "n", "x", "1;x"),
    ]


def test_json_rows_keep_their_own_columns_among_rejects(load):
    lines = '{"id": 1, "n": 2}\n{"id": 2}\n{"id":\n{"id": 1, "n": [1]}\n{"id": 1, "m": 1}\n{"n": 1}'
    load("t - --rejects bad.csv", lines)
    assert sql("SELECT * FROM t ORDER BY id") == [(1, 2), (2, None)]
    assert [row["row"] for row in rejects()] == lines.splitlines()[2:]


def test_rejected_text_stays_text_in_a_spreadsheet(load):
    load("t - --rejects bad.csv", "id,n\n=1+1,2\n")
    assert [(row["value"], row["row"]) for row in rejects()] == [("'=1+1", "'=1+1,2")]


def test_a_refused_file_leaves_no_rejects(load, monkeypatch):
    monkeypatch.setattr(text, "BLOCK_SIZE", 20)
    load("t - --rejects bad.csv", "id,n\n1,x\n" + "1,1\n" * 20 + '1,"', code=1)
    assert rejects() == []


def test_rejects_never_overwrite_another_file(load):
    Path("a.csv").write_text("id\nx\n")
    assert "Name a new file" in load("t a.csv --rejects a.csv", code=1)
    assert Path("a.csv").read_text() == "id\nx\n"


@pytest.mark.parametrize(
    ("cells", "data_type"),
    [
        (["9007199254740993", "NA"], "BIGINT"),
        (["1", "123456789012345678901234"], "DECIMAL(38, 0)"),
        (["1", "1.234,5"], "DOUBLE"),
        (["12345678901234567.89", "1"], "DECIMAL(38, 2)"),
        (["10115", "01067"], "STRING"),
        (["+4930123456", "+4940123456"], "STRING"),
        (["192.168.100.200", "172.217.160.110"], "STRING"),
        (["1", "x"], "STRING"),
        (["NA", ""], "STRING"),
        (["TRUE", "false"], "BOOLEAN"),
        (["03/04/2026", "25/03/2026"], "DATE"),
        (["2026-03-04", "2026-03-04 10:00"], "TIMESTAMP(6)"),
        (["2026-03-04T10:00:00.123456789Z"], "TIMESTAMP_LTZ(9)"),
        (["9:30", "23:59:59"], "TIME(3)"),
    ],
)
def test_a_new_column_holds_every_value_without_loss(load, monkeypatch, cells, data_type):
    monkeypatch.setattr(text, "BLOCK_SIZE", 10)
    rows = "".join(f"{at};{cell}\n" for at, cell in enumerate(cells))
    load("new - --create --key ID", f"Report\n\nId;Value\n{rows}")
    assert column_types("new") == ["BIGINT NOT NULL", data_type]


def test_a_new_table_is_that_of_the_clean_file(load):
    load("new - --create", "count;price;day\n12.000;1.234,5;25.03.2026\n")
    assert column_types("new") == ["BIGINT", "DOUBLE", "DATE"]
    assert sql("SELECT * FROM new") == [(12_000, 1234.5, date(2026, 3, 25))]


def test_text_that_keeps_a_new_column_from_being_numbers_is_told(load):
    assert "also holds 'kg'" in load("new - --create", "weight\nkg\n1\n2\n")


def test_names_from_a_file_stay_text_in_the_statement(load):
    load("new - --create", 'Report,2026\na`b,"x INT); DROP TABLE t; --",c?\n1,2,3\n')
    with forebay.connect("w", read_only=True) as db:
        assert db.table("new").schema.names == ["a`b", "x INT); DROP TABLE t; --", "c?"]


def test_a_table_is_made_from_json(load):
    first = {"id": "12", "tags": [1, 2.5], "place": {"since": "2026-03-04"}}
    load("new - --create --key id", json.dumps(first) + '\n{"id": "13", "ok": true}')
    assert column_types("new") == [
        "STRING NOT NULL",
        "ARRAY<DOUBLE>",
        "ROW<`since` DATE>",
        "BOOLEAN",
    ]
    assert sql("SELECT * FROM new WHERE id = '12'") == [
        ("12", [1.0, 2.5], {"since": date(2026, 3, 4)}, None)
    ]


def test_a_table_is_made_from_parquet(load):
    row = {
        "id": 1,
        "code": "12",
        "price": Decimal("2.50"),
        "seen": datetime(2026, 3, 4),
        "b": [b"a"],
    }
    pq.write_table(pa.Table.from_pylist([row]), "a.parquet")
    load("new a.parquet --create --key id --key code")
    assert sql("SELECT * FROM new") == [tuple(row.values())]


def test_creating_can_be_run_again_and_a_refusal_keeps_no_table(load):
    command, content = "new - --create --key id", "id,sold\n1,03/04/2026\n"
    assert "--date-order" in load(command, content, code=1)
    assert sql("SHOW TABLES") == [("t",)]
    load(f"{command} --date-order dmy", content)
    assert "skipped" in load(f"{command} --date-order dmy", content)


@pytest.mark.parametrize(
    ("arguments", "content", "message"),
    [
        ("t - --key id", "", "Add --create"),
        ("t - -", "", "only once"),
        ("t - --create --key n", "", "has the key (id)"),
        ("new - --create --key idd", "id,n\n1,2\n", "Did you mean 'id'"),
        ("new - --create", "1,a\n2,b\n", "--header-line"),
        ("t - --sheet a", "id\n1\n", "--sheet has no meaning for CSV"),
        ("t - --format json --delimiter tab", "", "--delimiter has no meaning for JSON"),
        ("t - --format xlsx", "id\n1\n", "workbook is damaged"),
        ("t - --delimiter ab", "", "--delimiter takes one"),
        ("t - --encoding zip", "", "not an encoding"),
        ("t - --format debezium --again", "", "--again has no meaning"),
        ("t - --format debezium --decimal ,", "", "--decimal has no meaning"),
    ],
)
def test_an_option_that_cannot_be_honoured_is_refused(load, arguments, content, message):
    assert message in load(arguments, content, code=1)


def test_a_workbook_names_the_missing_extra(load, monkeypatch):
    monkeypatch.setitem(sys.modules, "openpyxl", None)
    assert "forebay[excel]" in load("t - --format xlsx", code=1)


def test_change_events_take_effect_once(load):
    sql("CREATE TABLE copy (id INT PRIMARY KEY NOT ENFORCED)")
    source = {"connector": "postgresql", "name": "shop", "table": "items", "lsn": 7, "txId": 1}
    Path("a.jsonl").write_text(json.dumps({"op": "c", "after": {"id": 1}, "source": source}))
    assert "1 event applied" in load("copy a.jsonl --format debezium")
    assert "1 skipped" in load("copy a.jsonl --format debezium")
    assert sql("SELECT * FROM copy") == [(1,)]
