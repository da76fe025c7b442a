"""The databases and tables of a warehouse, as one value that is replaced whole."""

import re
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

from forebay.catalog.definition import Definition
from forebay.errors import InvalidError, NotFoundError, did_you_mean


@dataclass(frozen=True)
class Catalog:
    """Names match in any case: they become folders, and some file systems ignore case."""

    databases: tuple[str, ...] = ("default",)
    tables: dict[int, Definition] = field(default_factory=dict)
    dropped: tuple[Definition, ...] = ()  # tables whose files may still have to be removed
    next_id: int = 1
    lake: str | None = None
    lake_options: dict[str, str] = field(default_factory=dict)  # only those that are no secret

    @cached_property
    def _by_name(self) -> dict[tuple[str, str], Definition]:
        return {(t.database.lower(), t.name.lower()): t for t in self.tables.values()}

    def find_database(self, name: str) -> str | None:
        return next((known for known in self.databases if known.lower() == name.lower()), None)

    def database(self, name: str) -> str:
        if found := self.find_database(name):
            return found
        raise NotFoundError(f"there is no database '{name}'.{did_you_mean(name, self.databases)}")

    def tables_in(self, database: str) -> list[Definition]:
        database = self.database(database)
        tables = (table for table in self.tables.values() if table.database == database)
        return sorted(tables, key=lambda table: table.name)

    def find_table(self, database: str, name: str) -> Definition | None:
        return self._by_name.get((database.lower(), name.lower()))

    def table(self, database: str, name: str) -> Definition:
        if found := self.find_table(database, name):
            return found
        hint = did_you_mean(name, [table.name for table in self.tables_in(database)])
        raise NotFoundError(f"there is no table '{name}' in database '{database}'.{hint}")

    def with_table(self, table: Definition) -> Self:
        tables = {**self.tables, table.id: table}
        return replace(self, tables=tables, next_id=max(self.next_id, table.id + 1))

    def without_table(self, table: Definition) -> Self:
        tables = {id_: other for id_, other in self.tables.items() if id_ != table.id}
        return replace(self, tables=tables, dropped=(*self.dropped, table))

    def to_json(self) -> dict[str, Any]:
        return {
            "databases": self.databases,
            "tables": [table.to_json() for table in self.tables.values()],
            "dropped": [table.to_json() for table in self.dropped],
            "next_id": self.next_id,
            "lake": self.lake,
            "lake_options": self.lake_options,
        }

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Self:
        tables = {table.id: table for table in map(Definition.from_json, data["tables"])}
        dropped = tuple(map(Definition.from_json, data["dropped"]))
        lake = data["lake"], data.get("lake_options", {})
        return cls(tuple(data["databases"]), tables, dropped, data["next_id"], *lake)


def check_name(name: str, kind: str) -> None:
    """The name must be safe as a folder, in a URL, and before a `$` suffix."""
    if not re.fullmatch(r"[\w-]+( [\w-]+)*", name) or len(name.encode()) > 200:
        raise InvalidError(
            f"{name!r} is not a {kind} name. Use up to 200 bytes of letters, digits, '_', '-' "
            "and single spaces."
        )
