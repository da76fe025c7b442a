"""Spark with two executor processes, through Fluss's own connector."""

import json
import os
import subprocess
from pathlib import Path

import pytest
from connectors import LAKE, becomes, fluss_server, rows_of

HERE = Path(__file__).parent
JVM = ["-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1"]
JVM += [f"--add-opens=java.base/{p}=ALL-UNNAMED" for p in ("java.net", "java.nio", "sun.nio.ch")]
KEY = "'primary.key' = 'part,id', 'table.datalake.system-columns' = 'false',"  # 1.0 needs none
SETTINGS = {
    "master": "local-cluster[2,1,1024]",
    "scheduler.minRegisteredResourcesRatio": 1,
    "scheduler.maxRegisteredResourcesWaitingTime": "3min",
    "cores.max": 2,
    "executor.extraJavaOptions": " ".join(JVM),
    "driver.host": "127.0.0.1",
    "ui.enabled": "false",
    "log.level": "ERROR",
    "sql.shuffle.partitions": 2,
    "sql.catalog.forebay": "org.apache.fluss.spark.SparkCatalog",
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with fluss_server(tmp_path_factory.mktemp("warehouse")) as server:
        yield server


@pytest.fixture(scope="module")
def db(server):
    return server[0]


@pytest.fixture(scope="module")
def spark(server, tmp_path_factory):
    connector = Path(os.environ.get("FLUSS_SPARK_JAR", "")).absolute()
    assert connector.is_file(), "run `make spark-connector JAR=fluss-spark-3.5_2.12-1.0.0.jar`"
    home = tmp_path_factory.mktemp("spark")
    (home / "jars").mkdir()
    (home / "RELEASE").touch()
    for jar in (connector, *(HERE.parents[1] / "build/spark-connector").glob("*.jar")):
        (home / "jars" / jar.name).symlink_to(jar)
    settings = SETTINGS | {f"sql.catalog.forebay.{key}": value for key, value in server[1].items()}
    command = ["java", "-Xmx1g", *JVM, f"-Djava.io.tmpdir={home}", "-cp", home / "jars/*"]
    command += [f"-Dspark.{key}={value}" for key, value in settings.items()]
    env = {**os.environ, "SPARK_HOME": home, "SPARK_SCALA_VERSION": "2.12"}
    env |= {"SPARK_LOCAL_IP": "127.0.0.1", "SPARK_LOCAL_HOSTNAME": "127.0.0.1"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "encoding": "utf-8"}
    with subprocess.Popen(
        [*command, HERE / "SparkCluster.java"], cwd=home, env=env, **pipes
    ) as jvm:

        def ask(sql=None, **request):
            print(json.dumps(request or {"sql": sql}), file=jvm.stdin, flush=True)
            answer = json.loads(jvm.stdout.readline())
            assert "error" not in answer, answer["error"]
            return sorted(answer["rows"])

        ask("USE forebay.fluss")
        yield ask


@pytest.mark.parametrize("key", [KEY, ""], ids=["key", "log"])
def test_both_executors_write_and_then_read_the_lake_with_the_log(spark, db, key):
    name = "union_key" if key else "union_log"
    spark(
        f"CREATE TABLE {name} (part STRING, id BIGINT, v BIGINT) PARTITIONED BY (part) "
        f"TBLPROPERTIES ({key} {LAKE}, 'bucket.num' = '3', 'table.log.ttl' = '1s')"
    )
    process = "CAST(reflect('java.lang.ProcessHandle', 'current') AS BIGINT)"
    spark(f"INSERT INTO {name} SELECT 'p' || id % 2, id, {process} FROM range(0, 1000, 1, 4)")
    assert rows_of(db, f"SELECT COUNT(*), COUNT(DISTINCT v) FROM {name}") == [[1000, 2]]

    db.table(name).tier()
    becomes(lambda: rows_of(db, f"SELECT id FROM {name}$changelog"), [])
    spark(f"INSERT INTO {name} SELECT 'p' || id % 3, id, -id FROM range(900, 1100, 1, 2)")
    if key:
        db.sql(f"DELETE FROM {name} WHERE MOD(id, 7) = 0")
    for query in (f"SELECT * FROM {name}", f"SELECT v FROM {name} WHERE part = 'p1' AND id > 500"):
        assert spark(query) == rows_of(db, query)
    assert len(spark(f"SELECT DISTINCT {process} FROM {name}")) == 2


def test_a_structured_stream_gets_each_row_once(spark, db):
    db.sql("CREATE TABLE events (id BIGINT, note STRING) WITH ('bucket.num' = '3')")
    for start in range(0, 900, 300):
        db.table("events").write([{"id": id_, "note": "x"} for id_ in range(start, start + 300)])
        if not start:
            spark(stream="events", into="seen")
        becomes(lambda: spark("SELECT * FROM seen"), rows_of(db, "SELECT * FROM events"))
