"""The fleet as it would be if some rows were not in use."""

from collections.abc import Collection, Iterable
from typing import Any, TypeVar

from msgspec.structs import replace

from moorage_reconciler.model.consumer import Allocation
from moorage_reconciler.model.fleet import FleetView, Summary
from moorage_reconciler.model.provider import PROVIDERS, Provider, Tree
from moorage_reconciler.model.table import Index, Table

R = TypeVar("R")
S = TypeVar("S", bound=Summary)


class FleetWithout(FleetView):
    """Only the providers' room differs. It is for asking whether a guest fits in its own place."""

    def __init__(self, fleet: FleetView, rows: Iterable[Allocation]) -> None:
        self._fleet = fleet
        self._freed: dict[str, Provider] = {}
        for row in rows:
            if provider := self.get(PROVIDERS, row.provider):
                less = provider.used.get(row.resource_class, 0) - row.amount
                used = provider.used | {row.resource_class: less}
                self._freed[row.provider] = replace(provider, used=used)

    def get(self, table: Table[R], key: str) -> R | None:
        record = self._fleet.get(table, key)
        return record and self._seen(record)

    def all(self, table: Table[R]) -> Collection[R]:
        return list(map(self._seen, self._fleet.all(table)))

    def find(self, index: Index[R], value: str) -> list[R]:
        return list(map(self._seen, self._fleet.find(index, value)))

    def tree(self, root: str) -> Tree | None:
        if (tree := self._fleet.tree(root)) is None:
            return None
        providers = {uuid: self._seen(each) for uuid, each in tree.providers.items()}
        return Tree(providers[root], providers)

    def values(self, index: Index[Any]) -> Iterable[str]:
        return self._fleet.values(index)

    def summary(self, kind: type[S]) -> S:
        return self._fleet.summary(kind)

    def _seen(self, record: Any) -> Any:
        return self._freed.get(record.uuid, record) if isinstance(record, Provider) else record
