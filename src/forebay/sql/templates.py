"""Fills templates of DuckDB SQL, such as `strpos({1}, {0})`, with translated arguments."""

import re
from collections.abc import Callable
from typing import NamedTuple

from sqlglot import exp

from forebay.errors import InvalidError

_LONGEST_REPEATED = 400


class Call(NamedTuple):
    """A function call: its arguments as parsed, and as DuckDB SQL that is safe as an operand."""

    name: str
    nodes: list[exp.Expr]
    sql: list[str]

    def expect(self, *counts: int) -> None:
        if len(self.nodes) not in counts:
            allowed = " or ".join(map(str, counts))
            noun = "argument" if counts == (1,) else "arguments"
            raise InvalidError(f"{self.name} takes {allowed} {noun}, not {len(self.nodes)}.")

    def literal(self, index: int, role: str) -> str:
        """Return an argument that has to be known when the query is translated."""
        if not isinstance(self.nodes[index], exp.Literal | exp.Var):
            raise InvalidError(f"The {role} of {self.name} must be written out as a literal.")
        return self.nodes[index].name


# A template, one template for each number of arguments, or a function that returns the SQL.
Rule = str | tuple[str, ...] | Callable[[Call], str]


def quote(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def choose(templates: str | tuple[str, ...], call: Call) -> str:
    """Return the template that takes as many arguments as the call has."""
    by_count = {
        max(map(int, re.findall(r"\{(\d+)\}", template)), default=-1) + 1: template
        for template in ((templates,) if isinstance(templates, str) else templates)
    }
    call.expect(*by_count)
    return by_count[len(call.nodes)]


def fill(template: str, *arguments: str) -> str:
    """Put the arguments in.

    An argument that the template repeats is computed once, through a lambda, if it is random
    (so that the copies agree) or long (so that nested calls do not grow exponentially).
    """
    shared = {
        index: sql
        for index, sql in enumerate(arguments)
        if template.count(f"{{{index}}}") > 1
        and (len(sql) > _LONGEST_REPEATED or "random(" in sql.lower())
    }
    if not shared:
        return template.format(*arguments)
    body = template.format(
        *(f"__shared.a{index}" if index in shared else sql for index, sql in enumerate(arguments))
    )
    fields = ", ".join(f"'a{index}': {sql}" for index, sql in shared.items())
    return f"list_transform([{{{fields}}}], lambda __shared: {body})[1]"
