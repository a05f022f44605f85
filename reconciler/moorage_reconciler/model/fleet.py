"""The fleet in memory: every record, the provider trees, and indexes over them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Generator, Iterable, Mapping, Sequence
from itertools import islice
from typing import Any, TypeVar, cast
from weakref import WeakSet

from moorage_reconciler.model.postings import Edit, Posted, post, repost
from moorage_reconciler.model.provider import PROVIDERS, Provider, Tree, differ_in_usage_alone
from moorage_reconciler.model.table import Changes, Index, Table
from moorage_reconciler.model.unbooked import UNBOOKED

R = TypeVar("R")
T = TypeVar("T")
S = TypeVar("S", bound="Summary")

Steps = Generator[None, None, T]
"""Long, pure work. It yields about every millisecond, so that its driver can let writes pass."""

Watcher = Callable[[Changes, Collection[str]], None]
"""Told of the records that changed, and of the roots whose trees changed, came or went."""

Keys = Mapping[Table[Any], Iterable[str]]
Touched = Sequence[tuple[Table[Any], str]]

_TREES = Table("tree", Tree, key=lambda tree: tree.root.uuid)
_RECORDS_PER_STEP = 1000


def finish(steps: Steps[T]) -> T:
    """Run the steps without pausing."""
    while True:
        try:
            next(steps)
        except StopIteration as done:
            result: T = done.value
            return result


class FleetView(ABC):
    """Reading a fleet, as committed or as a write in progress sees it."""

    @abstractmethod
    def get(self, table: Table[R], key: str) -> R | None: ...

    @abstractmethod
    def all(self, table: Table[R]) -> Collection[R]:
        """A live view: copy it before a yield or an await."""

    @abstractmethod
    def find(self, index: Index[R], value: str) -> list[R]: ...

    @abstractmethod
    def tree(self, root: str) -> Tree | None: ...

    @abstractmethod
    def values(self, index: Index[Any]) -> Iterable[str]:
        """Each that some record has, once."""

    @abstractmethod
    def summary(self, kind: type[S]) -> S:
        """As of this view. There is one for all views, so do not keep it across a write."""

    def find_one(self, index: Index[R], value: str) -> R | None:
        return next(iter(self.find(index, value)), None)

    def has_several_values(self, index: Index[Any]) -> bool:
        return len(list(islice(self.values(index), 2))) > 1


class Summary(ABC):
    """Like an index, but over several tables. It is made on first use and kept up from then on."""

    @abstractmethod
    def note(self, fleet: FleetView, changed: Keys) -> None:
        """These records may be other than they were when it last read them."""


class Fleet(FleetView):
    """Only the ledger calls `apply`. Between two awaits a reader sees one consistent state."""

    def __init__(self, tables: Iterable[Table[Any]]) -> None:
        self._records: dict[Table[Any], dict[str, Any]] = {
            table: {} for table in (*tables, UNBOOKED, _TREES)
        }
        self._trees: dict[str, Tree] = self._records[_TREES]
        self._indexes: dict[Table[Any], dict[Index[Any], Posted]] = {}
        self._snapshots: WeakSet[FleetSnapshot] = WeakSet()
        self._watchers: list[Watcher] = []
        self._summaries: dict[type[Summary], Any] = {}
        self._followed: tuple[Touched, int] = ((), 0)
        """The writes of a draft, and how many of them the summaries reflect."""
        self.inherited_until = 0.0
        """No claim from before this reconciler began to write has a later `changed_at`."""

    @property
    def tables(self) -> Collection[Table[Any]]:
        """Those that are stored as they are."""
        return [table for table in self._records if table not in (UNBOOKED, _TREES)]

    @property
    def trees(self) -> dict[str, Tree]:
        """By the UUID of the root."""
        return cast(dict[str, Tree], self.records(_TREES))

    def records(self, table: Table[R]) -> Mapping[str, R]:
        return self._records[table]

    def get(self, table: Table[R], key: str) -> R | None:
        return self._records[table].get(key)

    def all(self, table: Table[R]) -> Collection[R]:
        return self.records(table).values()

    def count(self, table: Table[Any]) -> int:
        return len(self._records[table])

    def keys_with(self, index: Index[R], value: str) -> Collection[str]:
        return self.postings(index).get(value, ())

    def values(self, index: Index[Any]) -> Iterable[str]:
        return self.postings(index)

    def postings(self, index: Index[R]) -> Mapping[str, Collection[str]]:
        try:
            return self._indexes[index.table][index]
        except KeyError:
            finish(self.build_index(index))
            return self._indexes[index.table][index]

    def build_indexes(self) -> Steps[None]:
        """Ahead of their first use, which would hold up everything else."""
        for table in list(self._records):
            for index in list(table.indexes):
                yield from self.build_index(index)

    def build_index(self, index: Index[R]) -> Steps[None]:
        table, posted = index.table, Posted()
        built = self._indexes.setdefault(table, {})
        if index in built:
            return
        then, records = self.snapshot(), list(self.all(table))
        for start in range(0, len(records), _RECORDS_PER_STEP):
            post(index, posted, records[start : start + _RECORDS_PER_STEP])
            yield
            if index in built:  # Someone could not wait.
                return
        missed = then.differences.get(table, {}).items()
        repost(index, posted, ((key, old, self.get(table, key)) for key, old in missed))
        built[index] = posted

    def find(self, index: Index[R], value: str) -> list[R]:
        if not (keys := self.postings(index).get(value)):
            return []
        records = self._records[index.table]
        return [records[key] for key in keys]

    def tree(self, root: str) -> Tree | None:
        return self._trees.get(root)

    def summary(self, kind: type[S]) -> S:
        return self.summary_for(self, (), kind)

    def summary_for(self, view: FleetView, touched: Touched, kind: type[S]) -> S:
        """For a view that differs from this fleet in `touched` alone, a list that only grows."""
        self._follow(view, touched)
        if kind not in self._summaries:
            self._summaries[kind] = kind()
        summary: S = self._summaries[kind]
        return summary

    def _follow(self, view: FleetView, touched: Touched, published: Keys | None = None) -> None:
        followed, count = self._followed
        self._followed = touched, len(touched)
        changed = {table: list(keys) for table, keys in (published or {}).items()}
        for table, key in touched[count:] if touched is followed else (*followed[:count], *touched):
            changed.setdefault(table, []).append(key)
        for each in self._summaries.values():
            each.note(view, changed)

    def snapshot(self) -> "FleetSnapshot":
        """A fleet that later writes leave alone. Taking it copies nothing."""
        self._snapshots.add(snapshot := FleetSnapshot(self))
        return snapshot

    def watch(self, watcher: Watcher) -> None:
        self._watchers.append(watcher)

    def apply(self, changes: Changes) -> None:
        trees = self._regrown(changes[PROVIDERS]) if PROVIDERS in changes else {}
        snapshots = list(self._snapshots) if self._snapshots else ()
        for table, changed in (*changes.items(), (_TREES, trees)):
            for snapshot in snapshots:
                snapshot.keep(table, changed)
            self._put(table, changed)
        if self._summaries:
            self._follow(self, (), changes)
        for watcher in self._watchers:
            watcher(changes, trees.keys())

    def _put(self, table: Table[R], changed: Mapping[str, R | None]) -> None:
        records = self._records[table]
        if indexes := self._indexes.get(table):
            edits: list[Edit[Any]] = [(key, records.get(key), new) for key, new in changed.items()]
            if table is PROVIDERS:
                edits = [each for each in edits if not differ_in_usage_alone(each[1], each[2])]
            for index, posted in indexes.items():
                repost(index, posted, edits)
        _patch(records, changed)

    def _regrown(self, changed: Mapping[str, Provider | None]) -> dict[str, Tree | None]:
        members: dict[str, dict[str, Provider]] = {}

        def members_of(root: str) -> dict[str, Provider]:
            if root not in members:
                members[root] = tree.providers.copy() if (tree := self.tree(root)) else {}
            return members[root]

        for uuid, provider in changed.items():
            old = self.get(PROVIDERS, uuid)
            if old is not None and (provider is None or provider.root != old.root):
                del members_of(old.root)[uuid]
            if provider is not None:
                members_of(provider.root)[uuid] = provider
        return {root: Tree(own[root], own) if own else None for root, own in members.items()}


class FleetSnapshot(Fleet):
    """It reads through to its source, which hands it each record before replacing that.

    A table is copied only for a reader that wants all of it. `apply` leaves the source alone.
    """

    def __init__(self, source: Fleet) -> None:
        super().__init__(())
        self._records.clear()
        self.source, self.inherited_until = source, source.inherited_until
        self.differences: Changes = {}
        """Its own records, wherever the source's may be others."""
        self._posted_differences: dict[Table[Any], dict[Index[Any], Posted]] = {}

    @property
    def tables(self) -> Collection[Table[Any]]:
        return self.source.tables

    @property
    def differing_roots(self) -> Collection[str]:
        return self.differences.get(_TREES, {}).keys()

    def records(self, table: Table[R]) -> Mapping[str, R]:
        if table not in self._records:
            self._records[table] = copy = dict(self.source.records(table))
            _patch(copy, self.differences.get(table, {}))
        return self._records[table]

    def get(self, table: Table[R], key: str) -> R | None:
        if (copy := self._records.get(table)) is not None:
            return copy.get(key)
        own: dict[str, R | None] | None = self.differences.get(table)
        return own[key] if own and key in own else self.source.get(table, key)

    def count(self, table: Table[Any]) -> int:
        own, get = self.differences.get(table, {}), self.source.get
        more = ((record is not None) - (get(table, key) is not None) for key, record in own.items())
        return self.source.count(table) + sum(more)

    def keys_with(self, index: Index[R], value: str) -> Collection[str]:
        keys = self.source.keys_with(index, value)
        if not (own := self.differences.get(index.table)):
            return tuple(keys)
        indexes = self._posted_differences.setdefault(index.table, {})
        if index not in indexes:
            post(index, indexes.setdefault(index, {}), filter(None, own.values()))
        return [*(key for key in keys if key not in own), *indexes[index].get(value, ())]

    def find(self, index: Index[R], value: str) -> list[R]:
        found = (self.get(index.table, key) for key in self.keys_with(index, value))
        return [record for record in found if record is not None]

    def tree(self, root: str) -> Tree | None:
        return self.get(_TREES, root)

    def keep(self, table: Table[R], keys: Iterable[str]) -> None:
        """The source is about to change these."""
        own, get = self.differences.get(table, ()), self.source.get
        self._differ(table, {key: get(table, key) for key in keys if key not in own})

    def _put(self, table: Table[R], changed: Mapping[str, R | None]) -> None:
        self._differ(table, changed)
        if table in self._records:
            super()._put(table, changed)

    def _differ(self, table: Table[R], changed: Mapping[str, R | None]) -> None:
        own = self.differences.setdefault(table, {})
        for index, posted in self._posted_differences.get(table, {}).items():
            repost(index, posted, ((key, own.get(key), new) for key, new in changed.items()))
        own.update(changed)


def _patch(records: dict[str, Any], changed: Mapping[str, Any]) -> None:
    records.update(changed)
    for key, record in changed.items():
        if record is None:
            del records[key]
