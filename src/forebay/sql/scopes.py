"""Finds which names in a query mean stored tables."""

from sqlglot import exp

from forebay.errors import InvalidError


def split_suffix(name: str) -> tuple[str, str]:
    """`t$lake` is the table `t` and the suffix `lake`. A `$` with nothing after it is no suffix."""
    table, _, suffix = name.partition("$")
    return (table, suffix) if suffix else (name, "")


def is_stored(table: exp.Table) -> bool:
    """False for a table function, and for a name that a WITH clause in scope defines."""
    if not isinstance(table.this, exp.Identifier):
        return False
    child: exp.Expr = table
    while not table.db and (parent := child.parent):
        if isinstance(parent, exp.With):
            recurs = parent.recursive and _is_in_recursive_step(table, child)
            visible = parent.expressions[: (child.index or 0) + recurs]
        else:
            clause = parent.args.get("with_")
            visible = clause.expressions if clause and clause is not child else []
        if table.name.lower() in (cte.alias.lower() for cte in visible):
            return False
        child = parent
    return True


def _is_in_recursive_step(table: exp.Table, cte: exp.Expr) -> bool:
    body = cte.this.unnest()
    return isinstance(body, exp.Union) and any(node is table for node in body.expression.walk())


def drop_databases(tree: exp.Expr, tables: list[exp.Table], default: str) -> None:
    """Write `database.table.column` as `table.column`, since DuckDB knows no such database."""
    names = {((table.db or default).lower(), table.alias_or_name.lower()) for table in tables}
    for column in tree.find_all(exp.Column):
        if (column.db.lower(), column.table.lower()) not in names:
            continue
        if sum(name == column.table.lower() for _, name in names) > 1:
            raise InvalidError(
                f"the query reads '{column.table}' of two databases. Give each an alias with AS."
            )
        column.set("db", None)
