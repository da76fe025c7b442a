"""Finds out what a statement is, and runs it."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from sqlglot import exp

from forebay.errors import InvalidError
from forebay.fs.formats import disk_errors
from forebay.sql import commands, ddl, dml, show
from forebay.sql.dialect import parse
from forebay.sql.query import Query, check_params
from forebay.sql.session import Output, Session
from forebay.sql.words import Words

_COMMANDS: dict[str, Callable[[Session, Words], Output | None]] = {
    "ALTER": ddl.alter,
    "CALL": commands.call,
    "CREATE": ddl.create,
    "DESC": show.describe,
    "DESCRIBE": show.describe,
    "DROP": ddl.drop,
    "RESET": commands.reset,
    "SET": commands.set_,
    "SHOW": show.show,
    "USE": commands.use,
}
_QUERIES = ("SELECT", "VALUES", "WITH", "INSERT", "UPDATE", "DELETE", "(")
_FIRST_WORD = re.compile(r"(?:\s|--[^\n]*|/\*.*?\*/)*+(\w+|\(|)", re.DOTALL)


def execute(session: Session, text: str, params: Sequence[Any]) -> Output:
    params = [each.item() if isinstance(each, np.number | np.bool_) else each for each in params]
    try:
        text.encode()
        with disk_errors("run the statement"):
            return _execute(session, text, params)
    except RecursionError:
        raise InvalidError("the statement is nested too deeply. Split it up.") from None
    except UnicodeEncodeError:
        raise InvalidError("the statement is not valid Unicode text.") from None


def _execute(session: Session, text: str, params: Sequence[Any]) -> Output:
    match = _FIRST_WORD.match(text)
    first = match[1].upper() if match else ""
    if first not in _QUERIES:
        words = Words(text, params)
        if words.accept("EXPLAIN"):
            words.accept("PLAN FOR")
            return _explain(session, " " * words.next.start + text[words.next.start :], params)
        if not words.accept(first) or first not in _COMMANDS:
            Words(text).refuse("a statement", [*_COMMANDS, *_QUERIES, "EXPLAIN"])
        return _COMMANDS[first](session, words) or Output()

    tree = parse(text)
    check_params(tree, params)
    if isinstance(tree, exp.Insert | exp.Update | exp.Delete):
        return dml.run(session, tree, params)
    return Query(session, tree, params).run()


def _explain(session: Session, text: str, params: Sequence[Any]) -> Output:
    tree = parse(text)
    check_params(tree, params)
    if isinstance(tree, exp.Insert | exp.Update | exp.Delete):
        tree = dml.source_query(session, tree)
    return Output.of(Query(session, tree, params).explain())
