"""What a user does. Each step draws its arguments, and acts on the warehouse and on the model."""

from dataclasses import replace

from support import run_due

from simulation.model import Refused, Table

NAMES = ("a", "b")  # `a` is never dropped, and is the source of the job
KEYS = [(p, k) for p in range(2) for k in range(6)]
SUMS = "'merge-engine' = 'aggregation', 'fields.v.aggregate-function' = 'sum'"


def _pick(run, fits=lambda table: True):
    """A table that is there, or may be."""
    tables = run.worlds[-1].tables
    return run.random.choice([name for name in tables if fits(tables[name])] or [None])


def _change(run, name, text, act, change):
    if name:
        run.attempt(f"{name}: {text}", act, lambda world: world.change(name, change))


def _alter(run, name, clause, change):
    _change(run, name, clause, lambda: run.db.sql(f"ALTER TABLE {name} {clause}"), change)


def create(run, name="b"):
    random = run.random
    kind = random.choice(["upsert", "sum", "log"])
    table = Table(kind, random.random() < 0.3, random.random() < 0.75, random.getrandbits(32))
    options = [
        f"'table.datalake.enabled' = '{str(table.has_lake).lower()}'",
        f"'table.datalake.format' = '{run.lake_format}'",
        f"'table.datalake.freshness' = '{random.choice(['1s', '1s', '1d'])}'",
        f"'bucket.num' = '{random.choice([1, 1, 2])}'",
        f"'snapshot.time-retained' = '{random.choice(['1min', '1h'])}'",
    ]
    options += [SUMS] * (kind == "sum")
    options += ["'table.log.ttl' = '10min'"] * (kind != "log" or table.has_lake)
    key = "" if kind == "log" else ", PRIMARY KEY (p, k) NOT ENFORCED"
    partitions = "PARTITIONED BY (p)" * table.partitioned
    sql = f"CREATE TABLE {name} (p INT, k INT, v BIGINT{key}) {partitions} "
    sql += f"WITH ({', '.join(options)})"
    run.attempt(sql, lambda: run.db.sql(sql), lambda world: world.create(name, table))


def drop(run):
    run.attempt("drop b", lambda: run.db.sql("DROP TABLE b"), lambda world: world.drop("b"))


def create_or_drop(run):
    (drop if "b" in run.worlds[-1].tables else create)(run)


def write(run, sizes=(1, 4)):
    name, random = _pick(run), run.random
    count = random.randint(*sizes)
    rows = [(*random.choice(KEYS), random.randint(1, 999)) for _ in range(count)]
    # Sometimes the last sequence again, as from a writer that got no answer.
    last = run.worlds[-1].tables[name].sequence or 0
    sequence = random.choice([None, None, last, last + 1, last + 1])
    numbered = {} if sequence is None else {"writer": "w", "sequence": sequence}
    dicts = [dict(zip("pkv", row, strict=True)) for row in rows]
    _change(
        run,
        name,
        f"write {rows} {numbered}",
        lambda: run.db.table(name).write(dicts, **numbered),
        lambda table: table.write(rows, sequence),
    )


def write_many_records(run):
    write(run, sizes=(6, 22))


def delete(run):
    name, keys = _pick(run, lambda table: table.kind == "upsert"), run.random.sample(KEYS, 3)
    text = f"delete {keys}"
    _change(run, name, text, lambda: run.db.table(name).delete(keys), lambda t: t.delete(keys))


def add_column(run):
    clause = f"ADD c{run.random.getrandbits(32)} INT"
    _alter(run, _pick(run), clause, lambda t: replace(t, added_columns=t.added_columns + 1))


def switch_lake(run):
    if name := _pick(run, lambda table: table.kind != "log"):
        is_on = not run.worlds[-1].tables[name].has_lake
        clause = f"SET ('table.datalake.enabled' = '{str(is_on).lower()}')"
        _alter(run, name, clause, lambda table: replace(table, has_lake=is_on))


def drop_partition(run):
    # A log table's dropped rows are not taken back from a job's target.
    name = _pick(run, lambda t: t.partitioned and not (t.kind == "log" and run.has_totals))
    p = run.random.randrange(2)
    _alter(run, name, f"DROP IF EXISTS PARTITION (p = {p})", lambda t: t.drop_partition(p))


def _call(run, procedure):
    def unchanged(world):
        if not world.table(name).has_lake:
            raise Refused
        return world

    if name := _pick(run, lambda table: table.has_lake):
        sql = f"CALL sys.{procedure}('{name}')"
        run.attempt(sql, lambda: run.db.sql(sql), unchanged, commits=False)


def tier(run):
    _call(run, "tier")


def compact(run):
    _call(run, "compact")


def expire(run):
    run.clock.advance(4000)
    _call(run, "expire_snapshots")


def let_time_pass(run):
    seconds = run.random.choice([10, 700, 4000])
    run.clock.advance(seconds)
    run.attempt(f"upkeep after {seconds} s", lambda: run_due(run.db), commits=False)


def start_job(run):
    def act():
        cursor = run.db.cursor()
        cursor.sql("SET 'execution.runtime-mode' = 'streaming'")
        cursor.sql("INSERT INTO totals SELECT k, v FROM a")

    if run.has_totals and not run.worlds[-1].has_job:
        run.attempt("start the job", act, lambda world: world.start_job())


def reopen(run):
    run.attempt("close", run.close, commits=False)
    run.open()


def read(run):
    run.readers.read(_pick(run))


def follow(run):
    run.readers.follow(_pick(run), run.random.choice([1, 2, None]))


# How often each step is taken, and about how many file operations it makes.
STEPS = {
    write: (8, 4),
    write_many_records: (4, 25),
    delete: (2, 4),
    create_or_drop: (3, 50),
    add_column: (1, 20),
    switch_lake: (1, 20),
    drop_partition: (3, 6),
    tier: (3, 70),
    compact: (1, 60),
    expire: (2, 50),
    let_time_pass: (4, 120),
    start_job: (3, 8),
    reopen: (1, 60),
    read: (1, 5),
    follow: (2, 5),
}
