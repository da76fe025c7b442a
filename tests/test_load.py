"""Files go into tables whole and unchanged, or are refused with their line."""

import csv
import gzip
import io
import random
import zipfile
from datetime import date
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import forebay
from forebay.ingest import load_file, text

CSV = "id,name,price,sold\n1,Café,2.50,2024-03-01\n2,Tea,NA,\n"
JSON_LINES = (
    '{"id": 1, "name": "Café", "price": 2.50, "sold": "2024-03-01"}\n'
    '{"id": 2, "name": "Tea", "price": null}\n'
)
ROWS = [(1, "Café", Decimal("2.50"), date(2024, 3, 1)), (2, "Tea", None, None)]


def zipped(members):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def parquet(columns):
    buffer = io.BytesIO()
    pq.write_table(pa.table(columns), buffer)
    return buffer.getvalue()


PARQUET = parquet(dict(zip(["ID", "name", "price", "sold"], zip(*ROWS, strict=True), strict=True)))


@pytest.fixture
def db(tmp_path):
    with forebay.connect(tmp_path / "warehouse") as db:
        db.sql(
            "CREATE TABLE items "
            "(id BIGINT PRIMARY KEY NOT ENFORCED, name STRING, price DECIMAL(30, 2), sold DATE)"
        )
        yield db


@pytest.fixture
def load(db, tmp_path):
    def load(name, content, into="items", **options):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        table = db.table(into)
        load_file(path, table._definition, table.write, **options)
        return db.sql(f"SELECT * FROM {into} ORDER BY 1").fetchall()

    return load


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(text, "BLOCK_SIZE", 200)


SAME_ROWS = {
    "plain.csv": CSV,
    "crlf.csv": CSV.replace("\n", "\r\n"),
    "cr.csv": CSV.replace("\n", "\r"),
    "bom.csv": CSV.encode("utf-8-sig"),
    "utf16.csv": CSV.encode("utf-16"),
    "unfinished-line.csv": CSV.rstrip(),
    "blank-lines.csv": "\n" + CSV.replace("\n", "\n\n"),
    "empty-rows.csv": CSV + ",,,\n,,,\n",
    "padded.csv": CSV.replace("name", '"name"').replace("Café", '"Café"').replace(",", ", "),
    "header.csv": CSV.replace("id,name,price", ' ID ,"Name", PRICE'),
    "order.csv": "sold,id,price,name\n2024-03-01,1, 2.5 ,Café\n NA ,2,,Tea\n",
    "no-suffix": CSV,
    "a.csv.gz": gzip.compress(CSV.encode()),
    "a.zip": zipped({"data/": "", "data/a.csv": CSV, "__MACOSX/data/._a.csv": "\0"}),
    "a.jsonl": JSON_LINES,
    "windows.jsonl": JSON_LINES.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
    "keys.jsonl": JSON_LINES.replace('"name"', '" Name"'),
    "events.log": JSON_LINES,
    "a.ndjson.gz": gzip.compress(JSON_LINES.encode()),
    "a.parquet": PARQUET,
    "part-0": PARQUET,
    "parquet.zip": zipped({"a.parquet": PARQUET}),
}


@pytest.mark.parametrize("name", SAME_ROWS)
def test_every_form_of_a_file_gives_the_same_rows(load, name):
    assert load(name, SAME_ROWS[name]) == ROWS


def test_text_cells_keep_na_and_spaces_and_tell_null_from_empty(load):
    rows = load("a.csv", 'id,name\n1,NA\n2,\n3,""\n4, 007 \n5,12" pipe\n6,null\n')
    assert [row[1] for row in rows] == ["NA", None, "", " 007 ", '12" pipe', "null"]


def test_an_empty_line_is_a_null_where_the_file_has_one_column(db, load):
    db.sql("CREATE TABLE numbers (n INT)")
    assert load("a.csv", "n\n1\n\n2\n", into="numbers") == [(None,), (1,), (2,)]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "id,price\n9007199254740993,12345678901234567890.12\n"),
        ("a.jsonl", '{"id": 9007199254740993, "price": 12345678901234567890.12}'),
    ],
)
def test_numbers_keep_all_their_digits(load, name, content):
    assert load(name, content) == [(2**53 + 1, None, Decimal("12345678901234567890.12"), None)]


def test_each_json_object_is_its_own_column_list(load):
    lines = JSON_LINES + '{"id": 1, "price": 3}\n{"id": 2, "name": null}\n'
    assert load("a.jsonl", lines) == [(1, "Café", 3, date(2024, 3, 1)), (2, None, None, None)]


def test_a_change_type_column_carries_deletes(load):
    load("a.csv", CSV)
    assert load("b.csv", "_change_type,id\ndelete,2\n") == ROWS[:1]


def test_a_header_alone_loads_no_rows(load):
    assert load("a.csv", "id,name\n") == []


def test_any_well_quoted_text_survives_the_cuts_between_blocks(load, small_blocks):
    draw = random.Random(1)
    names = ["".join(draw.choices('ab,"\n\r é\u2028', k=draw.randint(1, 30))) for _ in range(300)]
    content = io.StringIO()
    csv.writer(content).writerows([("id", "name"), *enumerate(names)])
    assert [row[1] for row in load("a.csv", content.getvalue())] == names


def test_a_file_is_streamed_into_one_commit(db, load, small_blocks):
    progress = []
    load("a.csv", "id\n" + "1234567\n" * 4000, on_progress=progress.append)
    commits = db.sql("SELECT COUNT(DISTINCT _commit_timestamp) FROM items$changelog")
    assert commits.fetchall() == [(1,)]
    assert progress == sorted(progress)
    assert progress[0] < 0.5 and progress[-1] == 1


MANY = "id,name,price\n" + "".join(f'{number},"two\nlines",1\n,,\n\n' for number in range(75))
MANY_JSON = '{"id": 1}\n\n{"id": 1, "name": "a"}\n' * 100
REFUSED = {
    "value.csv": (MANY + "7,a,cheap\n", r"line 302: column 'price' .* cannot hold 'cheap'\. "),
    "value.csv.gz": (gzip.compress(f"{MANY}7,a,cheap\n".encode()), "line 302: column 'price'"),
    "null-key.csv": (MANY + "NA,a,1\n", "line 302: column 'id' .* cannot hold NULL"),
    "short.csv": (MANY + '7,"a,b"\n', "line 302: the header has 3 cells, but this row has 2"),
    "long.csv": (MANY + "7,a,1,5\n", "line 302: .* has 4. Quote cells"),
    "unclosed.csv": ('id,name\n1,a\n2,"b\n3,c\n', "line 3: a quoted cell is never closed"),
    "stray.csv": ('id,name\n1,"a\n2,"b"\n', "line 2: a quoted cell"),
    "backslash.csv": ('id,name\n1,"a \\"b\\" c"\n', "line 2: a quoted cell"),
    "latin.csv": (CSV.encode("cp1252"), "line 2: this is not UTF-8"),
    "cut-utf16.csv": (CSV.encode("utf-16") + b"\0", "UTF-16 text is damaged"),
    "semicolons.csv": ("id;name\n1;a\n", "line 1: .* separated by semicolons"),
    "quoted-semicolons.csv": ('"id";"name"\n1;"a"\n', "separated by semicolons"),
    "unknown.csv": ("id,nmae\n1,a\n", "line 1: .* Did you mean 'name'"),
    "twice.csv": ("id,name,NAME\n1,a,b\n", "line 1: column 'name' is named twice"),
    "unnamed.csv": (",id\n0,1\n", "line 1: column 1 has no name"),
    "no-key.csv": ("name\na\n", "key column 'id'"),
    "empty.csv": ("", "the file is empty"),
    "cut.csv.gz": (gzip.compress(MANY.encode())[:-20], "damaged or cut short"),
    "cut.zip": (zipped({"a.csv": CSV})[:-20], "damaged or cut short"),
    "two.zip": (zipped({"a.csv": CSV, "b.csv": CSV}), "this one holds 2"),
    "book.xlsx": (zipped({"xl/workbook.xml": ""}), "Save the sheet as CSV"),
    "value.jsonl": (MANY_JSON + '{"id": 1, "sold": "soon"}', "line 301: column 'sold' .* 'soon'"),
    "syntax.jsonl": (MANY_JSON + '{"id": 1,', "line 301: this is not valid JSON"),
    "unknown.jsonl": (MANY_JSON + '{"id": 1, "prize": 1}', "line 301: .* Did you mean 'price'"),
    "twice.jsonl": ('{"id": 1, "id": 2}', "line 1: .* 'id' stands twice"),
    "deep.jsonl": ("[" * 100_000, "line 1: this is not valid JSON"),
    "array.json": ('[{"id": 1}]', "line 1: .* one JSON object on each line"),
    "value.parquet": (parquet({"id": ["1", "x"]}), "row 2: column 'id' .* 'x'"),
    "cut.parquet": (PARQUET[:-20], "cannot be read as Parquet"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_bad_file_is_refused_whole_with_its_name_and_line(db, load, small_blocks, name):
    content, message = REFUSED[name]
    with pytest.raises(forebay.InvalidError, match=f"{name}.*{message}"):
        load(name, content)
    assert db.sql("SELECT COUNT(*) FROM items").fetchall() == [(0,)]
    assert load("good.csv", CSV) == ROWS


@pytest.mark.parametrize(
    ("row", "message"),
    [("1,zz,", "'zz': bytes are written in hexadecimal"), ("1,,[1", "'\\[1': as JSON")],
)
def test_bad_bytes_and_nested_cells_are_refused_with_their_line(
    db, load, small_blocks, row, message
):
    db.sql("CREATE TABLE things (id INT, data BYTES, sizes ARRAY<INT>)")
    with pytest.raises(forebay.InvalidError, match=f"line 102: .*{message}"):
        load("a.csv", "id,data,sizes\n" + "1,ff,[1]\n" * 100 + row, into="things")


def test_an_endless_line_is_refused(load, small_blocks, monkeypatch):
    monkeypatch.setattr(text, "MAX_ROW_SIZE", 1000)
    with pytest.raises(forebay.InvalidError, match="line 2: a line may hold up to 1,000"):
        load("a.csv", "id,name\n1," + "a" * 5000)
