"""pyiceberg as a reader."""

from functools import reduce

from protocol import serve
from pyiceberg.expressions import AlwaysTrue, And, EqualTo
from pyiceberg.table import StaticTable


def scan(location, where):
    conditions = (EqualTo(column, value) for column, value in where.items())
    table = StaticTable.from_metadata(location)
    return [table.scan(reduce(And, conditions, AlwaysTrue())).to_arrow()]


if __name__ == "__main__":
    serve(scan)
