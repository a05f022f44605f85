"""The fleet as a write sees it: what is committed, plus the batch so far."""

import sys
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from typing import Any, TypeVar

from msgspec.structs import replace

from moorage_common.exclusive import is_exclusive
from moorage_reconciler.ledger import codec
from moorage_reconciler.model.consumer import CONSUMERS, Consumer, plain_uuid, totals
from moorage_reconciler.model.errors import Conflict, Invalid
from moorage_reconciler.model.fleet import Fleet, FleetView, Summary
from moorage_reconciler.model.host import HOSTS, HOSTS_BY_ROOT
from moorage_reconciler.model.postings import Posted, post
from moorage_reconciler.model.provider import (
    PROVIDERS,
    PROVIDERS_BY_NAME,
    PROVIDERS_BY_PARENT,
    Provider,
    Tree,
)
from moorage_reconciler.model.table import Changes, Index, Log, Table
from moorage_reconciler.model.unbooked import (
    UNBOOKED,
    UNBOOKED_BY_GUEST,
    UNBOOKED_BY_PROVIDER,
    Unbooked,
)
from moorage_reconciler.store.base import Batch, LogRow
from moorage_reconciler.usage.packing import amounts_of
from moorage_reconciler.usage.unbooked import presume_use, recount

R = TypeVar("R")
T = TypeVar("T")
S = TypeVar("S", bound=Summary)

Guard = Callable[[Table[Any], str, Any, Any], None]
"""Given a table, a key, and the record before and after, it may refuse the change."""

_UNTOUCHED: Any = object()
_PROVIDERS_BY_ROOT = Index(PROVIDERS, lambda provider: (provider.root,))
_LONGEST_KEY_BYTES = 2000  # PostgreSQL cannot index much more.


class Draft(FleetView):
    """Whatever a write does, the books balance when it ends, or all of it is undone.

    Usage follows allocations by itself, every allocation has an inventory under it, every
    provider hangs under its root, and no two share a name. Capacity and generations are for the
    operations in this package to check, since a repair may have to record an overcommit.
    What reported domains use beyond their claims is counted again for all that it changed.
    """

    def __init__(
        self,
        fleet: Fleet,
        now: float,
        guard: Guard | None = None,
        largest_record: int = sys.maxsize,
    ) -> None:
        self.now = now
        self.guard = guard
        self.changes: Changes = {}
        self.batch = Batch()
        self._fleet = fleet
        self._largest = largest_record
        # These only grow, so `find` checks each record they point to.
        self._postings: dict[Table[Any], dict[Index[Any], Posted]] = {}
        self._undo: dict[tuple[Table[Any], str], Any] = {}
        self._touched: list[tuple[Table[Any], str]] = []
        self._reshaped: dict[str, Provider | None] = {}
        self._is_regrouped = False
        """Whether any provider may have come, gone or moved to another tree."""
        self._advanced: set[str] = set()
        self._recounts: dict[str, set[str] | None] = {}
        """By root: the guests whose claims have changed, or None for the whole host."""

    def get(self, table: Table[R], key: str) -> R | None:
        if table in self.changes and key in (changed := self.changes[table]):
            record: R | None = changed[key]
            return record
        return self._fleet.get(table, key)

    def all(self, table: Table[R]) -> Collection[R]:
        if not self.changes.get(table):
            return self._fleet.all(table)
        merged = {**self._fleet.records(table), **self.changes[table]}
        return [record for record in merged.values() if record is not None]

    def find(self, index: Index[R], value: str) -> list[R]:
        if not self.changes.get(index.table):
            return self._fleet.find(index, value)
        return self._find(index, value, self._fleet.keys_with(index, value))

    def tree(self, root: str) -> Tree | None:
        committed = self._fleet.tree(root)
        if not self.changes.get(PROVIDERS):
            return committed
        if committed and not self._is_regrouped:
            changed = self.changes[PROVIDERS]
            if changed.keys().isdisjoint(committed.providers):
                return committed
            current = {uuid: changed.get(uuid, each) for uuid, each in committed.providers.items()}
            return Tree(current[root], current)
        found = self._find(_PROVIDERS_BY_ROOT, root, committed.providers if committed else ())
        providers = {each.uuid: each for each in found}
        return Tree(providers[root], providers) if root in providers else None

    def values(self, index: Index[Any]) -> Iterable[str]:
        changed = self.changes.get(index.table, {})
        new: Posted = {}
        post(index, new, filter(None, changed.values()))
        yield from new
        for value, keys in self._fleet.postings(index).items():
            if value not in new and any(key not in changed for key in keys):
                yield value

    def summary(self, kind: type[S]) -> S:
        return self._fleet.summary_for(self, self._touched, kind)

    def put(self, table: Table[R], record: R) -> None:
        self._write(table, table.key(record), record)

    def delete(self, table: Table[R], key: str) -> None:
        self._write(table, key, None)

    def append(self, log: Log[R], record: R) -> None:
        row = LogRow(log.name, list(log.subjects(record)), codec.encode(record, self._largest))
        self.batch.appended.append(row)

    def trim(self, log: Log[Any], keep: int) -> None:
        self.batch.trimmed[log.name] = max(keep, 1)

    def set_consumer(self, uuid: str, consumer: Consumer | None, advance: Collection[str]) -> None:
        """Write a consumer, and advance the generations of these providers in the same step."""
        old = self.get(CONSUMERS, uuid)
        shifts: dict[str, dict[str, int]] = {provider: {} for provider in advance}
        exclusive = False
        for sign, side in ((-1, old), (1, consumer)):
            for row in side.allocations if side else ():
                shift, name = shifts.setdefault(row.provider, {}), row.resource_class
                shift[name] = shift.get(name, 0) + sign * row.amount
                exclusive = exclusive or is_exclusive(name)
        roots = set()
        for provider, shift in shifts.items():
            roots.add(self._shift_usage(provider, shift, provider in advance))
        self._set(CONSUMERS, uuid, consumer)
        if self.changes.get(UNBOOKED) or self._fleet.all(UNBOOKED):
            self._note_recounts(uuid, roots, exclusive)
        if old is not None:
            self._presume_use(old, roots)

    def count_unbooked(self, roots: Iterable[str] = ()) -> None:
        """Bring `unbooked` up to date with the write so far, and count these hosts afresh."""
        for root in roots:
            self._recounts[root] = None
        while self._recounts:
            root, guests = self._recounts.popitem()
            if old := self.get(UNBOOKED, root):
                host = self.find_one(HOSTS_BY_ROOT, root)
                self._set_unbooked(old, recount(self, host, old, guests) if host else None)

    def attempt(self, decide: Callable[["Draft"], T]) -> T:
        """Run one write. If it raises, the batch is as it was."""
        appended = len(self.batch.appended)
        try:
            result = decide(self)
            for uuid, before in self._reshaped.items():
                self._check_provider(before, uuid)
            if self._recounts:
                self.count_unbooked()
            self.batch.records.update(self._encoded())
        except BaseException:
            self._roll_back()
            del self.batch.appended[appended:]
            raise
        finally:
            self._undo.clear()
            self._reshaped.clear()
            self._advanced.clear()
            self._recounts.clear()
        return result

    def _write(self, table: Table[Any], key: str, record: Any) -> None:
        old = self.get(table, key)
        if table is PROVIDERS and record is not None:
            unbooked = old.unbooked if old else self._unbooked_on(key)
            record = replace(record, used=old.used if old else {}, unbooked=unbooked)
        if record == old:
            return
        if old is None and ("\0" in key or len(key.encode(errors="replace")) > _LONGEST_KEY_BYTES):
            raise Invalid(f"{key[:80]!r} cannot name a {table.name}")
        if table is CONSUMERS:
            self.set_consumer(key, record, advance=())
            return
        if table is PROVIDERS:
            if record is None and old is not None and old.used:
                raise Conflict(f"provider {old.name} still has allocations")
            self._reshaped.setdefault(key, old)
            self._is_regrouped |= (old and old.root) != (record and record.root)
        if table in (PROVIDERS, HOSTS, UNBOOKED):
            self._recounts.update((each.root, None) for each in (old, record) if each)
        self._set(table, key, None if record is None else table.from_store(record))

    def _set(self, table: Table[Any], key: str, record: Any) -> None:
        if self.guard:
            self.guard(table, key, self.get(table, key), record)
        self._touched.append(place := (table, key))
        if (changed := self.changes.get(table)) is None:
            changed = self.changes[table] = {}
        if place not in self._undo:
            self._undo[place] = changed.get(key, _UNTOUCHED)
        changed[key] = record
        if table in self._postings and record is not None:
            for index, posted in self._postings[table].items():
                post(index, posted, (record,))

    def _find(self, index: Index[R], value: str, committed: Collection[str]) -> list[R]:
        changed, indexes = self.changes[index.table], self._postings.setdefault(index.table, {})
        if index not in indexes:
            post(index, indexes.setdefault(index, {}), filter(None, changed.values()))
        found: list[Any] = []
        own = indexes[index].get(value, ())
        for key in dict.fromkeys((*committed, *own)) if own else committed:
            if key not in changed:
                found.append(self._fleet.get(index.table, key))
            elif (record := changed[key]) is not None and value in index.values(record):
                found.append(record)
        return found

    def _shift_usage(self, uuid: str, shift: dict[str, int], advance: bool) -> str:
        """Returns its root."""
        provider = self.get(PROVIDERS, uuid)
        if provider is None:
            raise Conflict(f"provider {uuid} does not exist")
        used = provider.used.copy()
        for resource_class, amount in shift.items():
            if total := used.get(resource_class, 0) + amount:
                used[resource_class] = total
            else:
                used.pop(resource_class, None)
            if resource_class not in provider.inventories:
                self._reshaped.setdefault(uuid, provider)
        if advance:
            self._advanced.add(uuid)
            generation = provider.generation + 1
            provider = replace(provider, used=used, generation=generation, updated_at=self.now)
        else:
            provider = replace(provider, used=used)
        self._set(PROVIDERS, uuid, provider)
        return provider.root

    def _note_recounts(self, guest: str, roots: set[str], exclusive: bool) -> None:
        """A claim on shared classes alone changes no count where its guest has no domain."""
        if not exclusive:
            reports = (self.get(UNBOOKED, root) for root in roots)
            roots = {each.root for each in reports if each and guest in each.domains}
        for each in self.find(UNBOOKED_BY_GUEST, guest):
            roots.add(each.root)
        for root in roots:
            if (guests := self._recounts.setdefault(root, set())) is not None:
                guests.add(guest)

    def _presume_use(self, claim: Consumer, roots: set[str]) -> None:
        """What it held on a host that has not listed its domains stays taken."""
        for root in roots:
            known = self.get(UNBOOKED, root)
            if (known and known.is_listed) or not (host := self.find_one(HOSTS_BY_ROOT, root)):
                continue
            old = known or Unbooked(root, {})
            is_inherited = claim.changed_at <= self._fleet.inherited_until
            if (new := presume_use(host, old, claim, is_inherited=is_inherited)) is not old:
                self._set(UNBOOKED, root, new)
                if (guests := self._recounts.setdefault(root, set())) is not None:
                    guests.add(plain_uuid(claim.uuid))

    def _set_unbooked(self, old: Unbooked, new: Unbooked | None) -> None:
        if new is old or new == old:
            return
        self._set(UNBOOKED, old.root, new)
        shifts = amounts_of(new.rows if new else ())
        shifts.subtract(amounts_of(old.rows))
        for (uuid, name), amount in shifts.items():
            if amount and (provider := self.get(PROVIDERS, uuid)):
                unbooked = Counter(provider.unbooked) + Counter({name: amount})
                self._set(PROVIDERS, uuid, replace(provider, unbooked=dict(unbooked)))

    def _unbooked_on(self, provider: str) -> dict[str, int]:
        """For one that is put back: a pool has rows from hosts that are not counted again."""
        rows = (row for each in self.find(UNBOOKED_BY_PROVIDER, provider) for row in each.rows)
        return dict(totals(row for row in rows if row.provider == provider))

    def _check_provider(self, before: Provider | None, uuid: str) -> None:
        provider = self.get(PROVIDERS, uuid)
        if before is not None and (provider is None or provider.root != before.root):
            for child in self.find(PROVIDERS_BY_PARENT, uuid):
                if provider is None or child.root != provider.root:
                    raise Conflict(f"{child.name} would be left without its parent {before.name}")
        if provider is None:
            return
        if unbacked := provider.used.keys() - provider.inventories.keys():
            classes = ", ".join(sorted(unbacked))
            raise Conflict(f"{provider.name} would have allocations of {classes} but no inventory")
        if before is None or (before.parent, before.root) != (provider.parent, provider.root):
            self._check_lineage(provider)
        renamed = before is None or before.name != provider.name
        if renamed and len(self.find(PROVIDERS_BY_NAME, provider.name)) > 1:
            raise Conflict(f"another provider is already named {provider.name}")

    def _check_lineage(self, provider: Provider) -> None:
        seen, top = {provider.uuid}, provider
        while top.parent is not None:
            parent = self.get(PROVIDERS, top.parent)
            if parent is None or parent.uuid in seen:
                raise Conflict(f"the ancestors of {provider.name} do not lead to a root")
            seen.add(parent.uuid)
            top = parent
        if top.uuid != provider.root:
            raise Conflict(f"{provider.name} is not under its root {provider.root}")

    def _encoded(self) -> dict[tuple[str, str], str | None]:
        """The rows that store this write. A change of usage alone needs none."""
        rows: dict[tuple[str, str], str | None] = {}
        for table, key in self._undo:
            if table is UNBOOKED:
                continue
            record = self.changes[table][key]
            if table is PROVIDERS and key not in self._reshaped:
                if key in self._advanced:
                    rows[codec.STAMP, key] = codec.encode_stamp(record)
                continue
            body = None if record is None else codec.encode(table.to_store(record), self._largest)
            rows[table.name, key] = body
            if table is PROVIDERS and self._reshaped[key] is not None:
                rows[codec.STAMP, key] = None
        return rows

    def _roll_back(self) -> None:
        for (table, key), previous in self._undo.items():
            if previous is _UNTOUCHED:
                del self.changes[table][key]
            else:
                self.changes[table][key] = previous
        self._touched += self._undo
        self._postings.clear()
