"""DuckDB's Iceberg extension as a reader."""

from importlib.resources import files

import duckdb
from protocol import serve

database = duckdb.connect(config={"autoinstall_known_extensions": False})
for name in ("avro", "iceberg"):
    folder = files(f"duckdb_extension_{name}") / f"extensions/v{duckdb.__version__}"
    database.load_extension(str(folder / f"{name}.duckdb_extension"))


def scan(location, where):
    conditions = " AND ".join(["true", *(f'"{column}" = ?' for column in where)])
    query = f"SELECT * FROM iceberg_scan(?) WHERE {conditions}"
    return [database.execute(query, [location, *where.values()]).to_arrow_table()]


if __name__ == "__main__":
    serve(scan)
