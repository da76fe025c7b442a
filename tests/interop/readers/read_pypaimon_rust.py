"""pypaimon-rust as a reader."""

from protocol import in_catalog, serve
from pypaimon_rust.datafusion import PaimonCatalog


def scan(location, where):
    warehouse, identifier = in_catalog(location)
    builder = PaimonCatalog({"warehouse": warehouse}).get_table(identifier).new_read_builder()
    if where:
        conditions = [
            {"method": "equal", "field": column, "literals": [value]}
            for column, value in where.items()
        ]
        builder = builder.with_filter({"method": "and", "children": conditions})
    return builder.new_read().read(builder.new_scan().plan().splits())


if __name__ == "__main__":
    serve(scan)
