"""Descriptions of what the ledger keeps: tables and their indexes, and logs."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from msgspec import Struct

R = TypeVar("R")


class Record(Struct, frozen=True, gc=False, omit_defaults=True):
    """Something stored, as JSON.

    A record is shared between readers, so the dicts inside it are never changed either. Defaults
    are left out of the JSON: a new field with a default is safe; changing one is a migration.
    """


def _unchanged(record: R) -> R:
    return record


@dataclass(frozen=True, eq=False, slots=True)
class Table(Generic[R]):
    """Records by key, all held in memory."""

    name: str
    record: type[R]
    key: Callable[[R], str]
    to_store: Callable[[R], R] = _unchanged
    """Drops what is derived."""
    from_store: Callable[[R], R] = _unchanged
    """Shares the values that many records repeat. It may put them into the very record."""
    indexes: "list[Index[R]]" = field(default_factory=list, repr=False)


@dataclass(frozen=True, eq=False, slots=True)
class Index(Generic[R]):
    """Finds a table's records by value. It is built ahead or on first use, and then kept up."""

    table: Table[R]
    values: Callable[[R], Collection[str]]

    def __post_init__(self) -> None:
        self.table.indexes.append(self)


@dataclass(frozen=True, eq=False, slots=True)
class Log(Generic[R]):
    """Records that are only appended. They stay on disk and are found by their subjects."""

    name: str
    record: type[R]
    subjects: Callable[[R], Iterable[str]]


Changes = dict[Table[Any], dict[str, Any]]
"""New records by table and key. None is a deletion."""
