"""Builds one record per customer from CRM, billing and loyalty feeds, and audits it.

    python examples/golden_record.py

The feeds are made up. Their rows arrive shuffled, and the result is checked against the query that
a nightly job would run. docs/golden-records.md is the guide.
"""

import sys
import tempfile
from datetime import date
from random import Random
from typing import Any

import duckdb
import pyarrow as pa

import forebay

Feeds = dict[str, list[tuple[Any, ...]]]

CREATE = """
    CREATE TABLE customers (
      id BIGINT PRIMARY KEY NOT ENFORCED,
      name STRING, email STRING, city STRING, points INT, updated DATE
    ) WITH (
      'merge-engine' = 'partial-update',
      'sequence.field' = 'updated',
      'fields.name.sources' = 'crm,billing',
      'fields.email.sources' = 'crm,billing,loyalty',
      'fields.city.sources' = 'billing,crm',
      'fields.points.sources' = 'loyalty',
      'table.datalake.enabled' = 'true'
    )
"""

# arg_max skips NULL, so it gives a feed's latest value of each column.
NIGHTLY = """
    WITH
      c AS (SELECT id, arg_max(COLUMNS(* EXCLUDE id), updated) FROM crm GROUP BY id),
      b AS (SELECT id, arg_max(COLUMNS(* EXCLUDE id), updated) FROM billing GROUP BY id),
      l AS (SELECT id, arg_max(COLUMNS(* EXCLUDE id), updated) FROM loyalty GROUP BY id)
    SELECT
      id,
      COALESCE(c.name, b.name),
      COALESCE(c.email, b.email, l.email),
      COALESCE(b.city, c.city),
      l.points,
      GREATEST(c.updated, b.updated, l.updated)
    FROM c FULL JOIN b USING (id) FULL JOIN l USING (id)
    ORDER BY id
"""

COLUMNS = {
    "crm": ("id", "updated", "name", "email", "city"),
    "billing": ("id", "updated", "name", "email", "city"),
    "loyalty": ("id", "updated", "email", "points"),
}

FEEDS: Feeds = {
    "crm": [
        (1, date(2026, 1, 5), "Ada Byron", "ada@work.example", "Bath"),
        (1, date(2026, 3, 1), "Ada King", None, None),
        (2, date(2026, 2, 9), "Bo Lind", None, "Lund"),
    ],
    "billing": [
        (1, date(2026, 4, 2), "A. King", "accounts@work.example", "London"),
        (3, date(2026, 1, 20), "Cy Okafor", "cy@shop.example", "Lagos"),
    ],
    "loyalty": [
        (1, date(2026, 2, 14), "ada@home.example", 120),
        (1, date(2026, 5, 30), None, 180),
        (2, date(2026, 3, 3), "bo@home.example", 40),
    ],
}


def as_dicts(source: str, rows: list[tuple[Any, ...]]) -> list[dict[str, Any]]:
    return [dict(zip(COLUMNS[source], row, strict=True)) for row in rows]


def deliver(customers: forebay.Table, feeds: Feeds, random: Random, batch_rows: int) -> None:
    """Write the feeds out of order and interleaved, and tier halfway."""
    batches = []
    for source, rows in feeds.items():
        shuffled = as_dicts(source, random.sample(rows, len(rows)))
        for start in range(0, len(rows), batch_rows):
            batches.append((source, shuffled[start : start + batch_rows]))
    random.shuffle(batches)
    for number, (source, batch) in enumerate(batches):
        if number == len(batches) // 2:
            customers.tier()
        customers.write(batch, source=source)


def nightly(feeds: Feeds) -> list[tuple[Any, ...]]:
    with duckdb.connect() as duck:
        for source, rows in feeds.items():
            duck.register(source, pa.Table.from_pylist(as_dicts(source, rows)))
        return duck.sql(NIGHTLY).fetchall()


def audit(db: forebay.Connection, customer: int) -> None:
    lineage = "SELECT column_name, source FROM customers$lineage WHERE id = ? ORDER BY 1"
    conflicts = """
        SELECT column_name, kept_source, kept_value, lost_source, lost_value
        FROM customers$conflicts WHERE id = ? ORDER BY 1, 2, 3, 4, 5
    """
    print(f"Who set each column of customer {customer}\n{db.sql(lineage, [customer])}\n")
    print(f"Where the feeds disagreed\n{db.sql(conflicts, [customer])}\n")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, forebay.connect(folder) as db:
        db.sql(CREATE)
        deliver(db.table("customers"), FEEDS, Random(1), batch_rows=1)
        records = db.sql("SELECT * FROM customers ORDER BY id")
        print(f"Golden records\n{records}\n")
        audit(db, customer=1)
        if records.fetchall() != nightly(FEEDS):
            sys.exit("forebay and the nightly query disagree.")
        print("The records equal the nightly COALESCE query in DuckDB.")


if __name__ == "__main__":
    main()
