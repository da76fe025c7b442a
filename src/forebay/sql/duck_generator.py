"""Writes a Flink syntax tree as DuckDB SQL that gives Flink's results."""

import re
from dataclasses import dataclass

from sqlglot import exp
from sqlglot.errors import ErrorLevel, SqlglotError
from sqlglot.generators.duckdb import DuckDBGenerator

from forebay.catalog.limits import MAX_SQL_CHARACTERS
from forebay.errors import InvalidError
from forebay.sql.casts import translate_cast, type_name
from forebay.sql.flink_parser import WRITTEN_AS
from forebay.sql.functions import AGGREGATES, SCALARS
from forebay.sql.templates import Call, choose, fill, quote
from forebay.sql.time_functions import interval, interval_span, shift

_OPERANDS = (exp.Column, exp.Literal, exp.Paren, exp.Subquery, exp.Placeholder, exp.Anonymous)
_NAMED_ITEMS = (exp.Alias, exp.Aliases, exp.Column)
_UNSUPPORTED: dict[type[exp.Expr], str] = {
    exp.Into: "SELECT INTO is not supported. Use INSERT INTO ... SELECT.",
    exp.MatchRecognize: "MATCH_RECOGNIZE is not supported.",
    exp.Version: "FOR SYSTEM_TIME AS OF is not supported here.",
}


def to_duckdb(expression: exp.Expr) -> str:
    """Translate a query or any part of one. Table hints are the caller's to honour."""
    generator = _Generator(
        dialect="duckdb",
        identify=True,
        comments=False,
        normalize_functions=False,
        unsupported_level=ErrorLevel.IMMEDIATE,
    )
    try:
        return generator.generate(_prepare(expression.copy()), copy=False)
    except (SqlglotError, ValueError) as error:
        raise InvalidError(f"This query is not supported: {error}") from None
    except RecursionError:
        raise InvalidError("The query is nested too deeply. Split it up.") from None


def _prepare(tree: exp.Expr) -> exp.Expr:
    """Refuse what cannot run, and name each result column as the user wrote it."""
    for node in list(tree.find_all(exp.Select, *_UNSUPPORTED)):
        if not isinstance(node, exp.Select):
            raise InvalidError(_UNSUPPORTED[type(node)])
        node.set("expressions", [_named(item) for item in node.expressions])
    return tree


def _named(item: exp.Expr) -> exp.Expr:
    written = item.meta.get(WRITTEN_AS)
    expands = isinstance(item, exp.Anonymous) and item.name.upper() == "COLUMNS"
    if not written or expands or isinstance(item, _NAMED_ITEMS) or item.is_star:
        return item
    return exp.Alias(this=item, alias=exp.to_identifier(" ".join(written.split()), quoted=True))


@dataclass
class _Aggregate:
    """An aggregate call, taken apart into the clauses that may surround its arguments."""

    name: str
    arguments: list[exp.Expr]
    distinct: bool = False
    ignore_nulls: bool | None = None
    order: exp.Expr | None = None
    condition: exp.Expr | None = None
    window: exp.Window | None = None

    @staticmethod
    def of(node: exp.Expr) -> "_Aggregate | None":
        call = node
        while isinstance(
            call, exp.Window | exp.Filter | exp.WithinGroup | exp.IgnoreNulls | exp.RespectNulls
        ):
            call = call.this
        if not isinstance(call, exp.Anonymous) or call.name.upper() not in AGGREGATES:
            return None
        aggregate = _Aggregate(call.name.upper(), [])
        while node is not call:
            aggregate._note(node)
            node = node.this
        for argument in call.expressions:
            while isinstance(argument, exp.Order | exp.IgnoreNulls | exp.RespectNulls):
                aggregate._note(argument)
                argument = argument.this
            if isinstance(argument, exp.Distinct):
                aggregate.distinct = True
                aggregate.arguments += argument.expressions
            else:
                aggregate.arguments.append(argument)
        return aggregate

    def _note(self, clause: exp.Expr) -> None:
        if isinstance(clause, exp.Window):
            self.window = clause
        elif isinstance(clause, exp.Filter):
            self.condition = clause.expression.this
        elif isinstance(clause, exp.WithinGroup):
            self.order = clause.expression
        elif isinstance(clause, exp.Order):
            self.order = clause
        else:
            self.ignore_nulls = isinstance(clause, exp.IgnoreNulls)


class _Generator(DuckDBGenerator):
    TRANSFORMS = {  # noqa: RUF012
        kind: transform
        for kind, transform in DuckDBGenerator.TRANSFORMS.items()
        if kind not in (exp.DataType, exp.Interval, exp.Placeholder)
    }

    def operand(self, node: exp.Expr) -> str:
        sql = self.sql(node)
        if len(sql) > 4 * MAX_SQL_CHARACTERS:  # a template that repeats it doubles it at each level
            raise InvalidError("The query is nested too deeply. Split it up.")
        return sql if isinstance(node, _OPERANDS) else f"({sql})"

    def call(self, name: str, arguments: list[exp.Expr]) -> Call:
        return Call(name, arguments, [self.operand(argument) for argument in arguments])

    def anonymous_sql(self, expression: exp.Anonymous) -> str:
        name = expression.name
        rule = SCALARS.get(name.upper())
        if rule is None:
            if not re.fullmatch(r"\w+", name, re.ASCII):
                raise InvalidError(f"Unknown function '{name}'.")
            return self.aggregate(expression) or self.func(name, *expression.expressions)
        call = self.call(name.upper(), expression.expressions)
        return f"({rule(call) if callable(rule) else fill(choose(rule, call), *call.sql)})"

    def aggregate(self, node: exp.Expr) -> str | None:
        aggregate = _Aggregate.of(node)
        if aggregate is None:
            return None
        call = self.call(aggregate.name, aggregate.arguments)
        template = choose(AGGREGATES[aggregate.name], call)
        picks_row = aggregate.name in ("FIRST_VALUE", "LAST_VALUE")
        if picks_row and aggregate.window:  # As window functions, these take no FILTER.
            nulls = "RESPECT" if aggregate.ignore_nulls is False else "IGNORE"
            template = f"{aggregate.name}({{distinct}}{{0}}{{order}} {nulls} NULLS){{rows}}"
        conditions = [self.operand(aggregate.condition)] if aggregate.condition else []
        non_null = [*conditions, f"{call.sql[0]} IS NOT NULL"]
        if picks_row and aggregate.ignore_nulls is False:
            non_null = conditions
        elif aggregate.ignore_nulls and not picks_row:
            conditions = non_null
        order = aggregate.order
        return template.format(
            *call.sql,
            distinct="DISTINCT " if aggregate.distinct else "",
            order=f" ORDER BY {self.expressions(order, flat=True)}" if order else "",
            rows=self.rows(conditions, aggregate.window),
            non_null_rows=self.rows(non_null, aggregate.window),
        )

    def rows(self, conditions: list[str], window: exp.Window | None) -> str:
        sql = f" FILTER (WHERE {' AND '.join(conditions)})" if conditions else ""
        if window:
            over = window.copy()
            over.set("this", None)
            sql += super().window_sql(over)
        return sql

    def window_sql(self, expression: exp.Window) -> str:
        return self.aggregate(expression) or super().window_sql(expression)

    def filter_sql(self, expression: exp.Filter) -> str:
        return self.aggregate(expression) or super().filter_sql(expression)

    def withingroup_sql(self, expression: exp.WithinGroup) -> str:
        order = self.sql(expression, "expression").strip()
        return self.aggregate(expression) or f"{self.sql(expression.this)} WITHIN GROUP ({order})"

    def ignorenulls_sql(self, expression: exp.IgnoreNulls) -> str:
        return self.aggregate(expression) or self.null_treatment(expression, "IGNORE NULLS")

    def respectnulls_sql(self, expression: exp.RespectNulls) -> str:
        return self.aggregate(expression) or self.null_treatment(expression, "RESPECT NULLS")

    def null_treatment(self, expression: exp.Expr, words: str) -> str:
        sql = self.sql(expression.this)
        if isinstance(expression.parent, exp.Anonymous):
            return f"{sql} {words}"
        return f"{sql.removesuffix(')')} {words})"

    def placeholder_sql(self, expression: exp.Placeholder) -> str:
        return f"${expression.name}"

    def hexstring_sql(
        self, expression: exp.HexString, binary_function_repr: str | None = None
    ) -> str:
        if len(expression.name) % 2:
            raise InvalidError(f"X'{expression.name}' needs two hex digits for each byte.")
        return f"unhex({quote(expression.name)})"

    def datatype_sql(self, expression: exp.DataType) -> str:
        if expression.this == exp.DType.ARRAY and expression.expressions:
            return f"{self.sql(expression.expressions[0])}[]"
        return type_name(expression) or super().datatype_sql(expression)

    def cast_sql(self, expression: exp.Cast, safe_prefix: str | None = None) -> str:
        return f"({translate_cast(expression, self.sql(expression.this), self.sql(expression.to))})"

    def trycast_sql(self, expression: exp.TryCast) -> str:
        return self.cast_sql(expression)

    def bracket_sql(self, expression: exp.Bracket) -> str:
        return f"{self.operand(expression.this)}[{self.expressions(expression, flat=True)}]"

    def div_sql(self, expression: exp.Div) -> str:
        # DuckDB's // truncates only when both sides are integers.
        operator = "/" if isinstance(expression.this, exp.Interval) else "//"
        return f"{self.sql(expression.this)} {operator} {self.sql(expression.expression)}"

    def add_sql(self, expression: exp.Add) -> str:
        return self.shifted(expression, "+") or super().add_sql(expression)

    def sub_sql(self, expression: exp.Sub) -> str:
        return self.shifted(expression, "-") or super().sub_sql(expression)

    def shifted(self, expression: exp.Binary, operator: str) -> str | None:
        step = expression.expression
        if not isinstance(step, exp.Interval):
            return None
        return shift(self.operand(expression.this), operator, self.sql(step), _unit_name(step.unit))

    def interval_sql(self, expression: exp.Interval) -> str:
        amount, unit = expression.this, expression.unit
        if amount is None:
            return "INTERVAL"
        if unit is None:
            return f"CAST({self.sql(amount)} AS INTERVAL)"
        if isinstance(unit, exp.IntervalSpan):
            return interval_span(amount.name, _unit_name(unit.this), _unit_name(unit.expression))
        return interval(self.sql(amount), _unit_name(unit))

    def similarto_sql(self, expression: exp.SimilarTo) -> str:
        pattern = self.sql(expression.expression)
        regex = rf"replace(replace(replace({pattern}, '.', '\.'), '%', '.*'), '_', '.')"
        match = f"regexp_full_match({self.sql(expression.this)}, {regex}, 's')"
        return f"(NOT {match})" if expression.args.get("negate") else match

    def unnest_sql(self, expression: exp.Unnest) -> str:
        """Spread an array of rows over several columns, as Flink does, if several are named."""
        if len(expression.expressions) != 1:
            raise InvalidError("UNNEST takes one array.")
        array = self.sql(expression.expressions[0])
        alias = expression.args.get("alias")
        spread = alias is not None and len(alias.columns) > 1
        items = [f"unnest({array}, max_depth := {2 if spread else 1}) AS unnest"]
        if ordinality := expression.args.get("offset"):
            name = self.sql(ordinality) if isinstance(ordinality, exp.Expr) else "ordinality"
            items.append(f"generate_subscripts({array}, 1) AS {name}")
        return f"(SELECT {', '.join(items)})" + (f" AS {self.sql(alias)}" if alias else "")


def _unit_name(unit: exp.Expr | None) -> str:
    return unit.name.upper() if unit else ""
