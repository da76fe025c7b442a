"""Spark compacts the lake while forebay has it open, and forebay carries on."""

import time
from dataclasses import replace
from pathlib import Path

import pytest
from lakes import PAIR, Case, Lake
from readers.protocol import plain_rows
from samples import SCALARS
from support import Clock, connect
from tiered import bag
from wide import SPARK_ICEBERG, evolved, in_spark, wide_cases

PAIMON, ICEBERG = wide_cases("paimon"), wide_cases("iceberg", SPARK_ICEBERG)
SPELLED = {
    "p": ("BYTES", SCALARS["BYTES"][2:3]),
    "q": ("TIMESTAMP_LTZ(3)", SCALARS["TIMESTAMP_LTZ(3)"][3:4]),
    **PAIR,
}
CASES = {
    "Paimon key table": PAIMON["key table, all types"],
    "Paimon log table": PAIMON["log table, all types"],
    "Paimon log table with buckets": replace(PAIMON["log table, all types"], bucket_key=("id",)),
    "Paimon key table of small files": replace(PAIMON["awkward partitions"], tiny=True),
    "Paimon partitions that Spark spells otherwise": Case(SPELLED, ("p", "q", "id"), ("p", "q")),
    "Iceberg key table": ICEBERG["key table, all types"],
    "Iceberg log table": ICEBERG["log table, all types"],
}


def call(read, catalog, options, procedure):
    prefix = "spark.sql.catalog.forebay"  # Iceberg's JDBC catalog finds its tables by this name
    settings = {prefix: catalog} | {f"{prefix}.{key}": value for key, value in options.items()}
    read("spark", settings=settings, sql=f"CALL forebay.{procedure}")


def compact_paimon(read, warehouse, fully):
    options = {"warehouse": str(warehouse / "lake/paimon")}
    procedure = f"""sys.compact(
        table => 'default.t', compact_strategy => '{"full" if fully else "minor"}',
        options => 'compaction.min.file-num=2,num-sorted-run.compaction-trigger=2')"""
    call(read, "org.apache.paimon.spark.SparkCatalog", options, procedure)


def compact_iceberg(read, warehouse, fully):
    options = {
        "type": "jdbc",
        "uri": f"jdbc:sqlite:{warehouse / 'iceberg.db'}",
        "warehouse": str(warehouse / "lake/iceberg"),
    }
    procedure = f"""system.rewrite_data_files(
        table => 'default.t', options => map('rewrite-all', 'true'),
        where => "{"true" if fully else "p = 'north'"}")"""
    call(read, "org.apache.iceberg.spark.SparkCatalog", options, procedure)


def rows(db, query):
    return plain_rows(db.sql(query).to_arrow())


def live_files(db):
    return {path for (path,) in rows(db, "SELECT file_path FROM t$lake$files")}


class Shared:
    """A lake with a writer, a read-only connection and Spark."""

    def __init__(self, lake, reader, read, warehouse):
        self.lake, self.reader, self.read, self.warehouse = lake, reader, read, warehouse

    def check(self):
        lake = self.lake
        for db in (lake.db, self.reader):
            assert bag(rows(db, "SELECT * FROM t$lake")) == bag(lake.tiered)
            assert bag(rows(db, "SELECT * FROM t")) == bag(lake.rows.values())
        schema = lake.draw(lake.columns, 0).schema
        expected = [in_spark(row, schema) for row in lake.tiered]
        assert bag(self.read("spark", table=lake.location, where=[])) == bag(expected)

    def let_spark_compact(self, *, fully):
        before = live_files(self.reader)
        compact = {"paimon": compact_paimon, "iceberg": compact_iceberg}[self.lake.case.format]
        compact(self.read, self.warehouse, fully)
        assert live_files(self.reader) - before, "Spark has rewritten nothing"


@pytest.mark.parametrize("name", CASES)
def test_forebay_carries_on_after_spark_has_compacted(read, tmp_path_factory, name):
    warehouse, clock = tmp_path_factory.mktemp("warehouse"), Clock()
    clock.time = time.time_ns() // 10**6  # Spark's snapshots bear the real time
    with (
        connect(warehouse, clock=clock, tiny=CASES[name].tiny) as db,
        connect(warehouse, clock=clock, read_only=True) as reader,
    ):
        lake = Lake(db, CASES[name])
        shared = Shared(lake, reader, read, warehouse)
        evolved(lake)
        for fully in (True, not lake.case.key):  # a key table is also left with several runs
            lake.write(8)  # not yet tiered when Spark commits
            shared.let_spark_compact(fully=fully)
            shared.check()
            clock.time = time.time_ns() // 10**6
            lake.churn(2)
            shared.check()

        db.sql("CALL sys.compact('t')")
        shared.check()

        clock.advance(2 * 3600)
        db.sql("CALL sys.expire_snapshots('t')")
        shared.check()
        assert len(rows(db, "SELECT * FROM t$lake$snapshots")) == 1
        assert set(map(str, Path(warehouse, "lake").rglob("*.parquet"))) == live_files(db)
