"""Writes the CREATE TABLE statement for files."""

from collections.abc import Iterable, Sequence

from forebay.catalog.definition import CHANGE_TYPE
from forebay.catalog.types import quote_name
from forebay.errors import InvalidError, did_you_mean
from forebay.ingest.column_types import Guess
from forebay.ingest.formats import open_reader
from forebay.ingest.load import located
from forebay.ingest.names import Names, same_name
from forebay.ingest.numbers import MARKS
from forebay.ingest.options import FileOptions
from forebay.ingest.reader import BadLineError, BadRow
from forebay.ingest.source import Source


def create_statement(
    table: str, sources: Iterable[Source], key: Sequence[str], options: FileOptions
) -> tuple[str, list[str]]:
    """The statement, and notices about it. Every row has a say in the types."""
    names = Names(None, options.ignore, key)
    guesses: dict[str, Guess] = {}
    for source in sources:
        with located(source):
            reader = open_reader(source, names, options)
        with located(source, reader):
            unreadable: Sequence[BadRow] = ()
            for chunk in reader.chunks():
                unreadable = unreadable or chunk.unreadable
                for name, cells in chunk.columns.items():
                    guesses.setdefault(name, Guess(options, reader.HAS_TYPES)).see(cells)
            if unreadable and not guesses:
                raise BadLineError(unreadable[0].place.line, unreadable[0].problem)
    guesses.pop(CHANGE_TYPE, None)
    if not guesses:
        raise InvalidError("there are no columns to make a table from. Create it with SQL.")

    marks = set(MARKS).intersection(*(guess.marks for guess in guesses.values() if guess.marks))
    types = {name: guess.type(marks) for name, guess in guesses.items()}
    notices = [
        f"column '{name}' has numbers, but is STRING since it also holds {guess.stray!r}."
        for name, guess in guesses.items()
        if guess.stray and types[name].root == "STRING"
    ]
    parts = [f"{quote_name(name)} {data_type}" for name, data_type in types.items()]
    if key:
        columns = (quote_name(_key_column(name, list(guesses))) for name in key)
        parts.append(f"PRIMARY KEY ({', '.join(columns)}) NOT ENFORCED")
    return f"CREATE TABLE {quote_table(table)} ({', '.join(parts)})", notices


def quote_table(name: str) -> str:
    """`name` is read as `Connection.table` reads it."""
    database, _, name = name.replace("`", "").rpartition(".")
    return ".".join(map(quote_name, [database, name] if database else [name]))


def _key_column(name: str, columns: list[str]) -> str:
    for column in [name] if name in columns else columns:
        if same_name(name, column):
            return column
    hint = did_you_mean(name, columns)
    raise InvalidError(f"--key names '{name}', but the file has no such column.{hint}")
