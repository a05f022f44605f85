"""Reading a whole store into records that share what they repeat."""

import contextlib
import hashlib
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice, repeat
from operator import attrgetter
from typing import Any, TypeVar

import msgspec
from msgspec.structs import astuple, force_setattr

from moorage_common.errors import MoorageError
from moorage_common.wire.tree import HostTree
from moorage_reconciler.ledger.codec import STAMP, Stamp, decode
from moorage_reconciler.model.consumer import CONSUMERS, REPEATED_IN_CONSUMERS, Consumer, Rows
from moorage_reconciler.model.healing import LAST_LISTS, LastList
from moorage_reconciler.model.host import HOSTS, Host, share_all_but_the_tree
from moorage_reconciler.model.instance import INSTANCES, REPEATED_IN_INSTANCES, Instance
from moorage_reconciler.model.provider import PROVIDERS, Provider
from moorage_reconciler.model.shared_tree import shared_tree
from moorage_reconciler.model.table import Changes, Table
from moorage_reconciler.model.unbooked import UNBOOKED, Unbooked
from moorage_reconciler.store.base import RecordReader

R = TypeVar("R")

_CHUNK = 500


class DamagedLedger(MoorageError):
    """The database holds something that no release wrote."""


class _StoredHost(Host, frozen=True):
    tree: msgspec.Raw  # type: ignore[assignment]


def load(
    store: RecordReader, tables: Iterable[Table[Any]], known: Changes | None = None
) -> Changes:
    """Everything in the store, added to `known`, with usage summed from the allocations."""
    # Nothing else holds these records yet, so they are finished in place.
    loaded = known or {}
    providers = loaded[PROVIDERS] = _providers(store, loaded.get(PROVIDERS, {}).values())
    consumers = loaded.setdefault(CONSUMERS, {})
    consumers.update(_consumers(store))
    _sum_usage(consumers.values(), providers)
    readers: dict[Table[Any], Callable[[], Iterable[Any]]] = {
        HOSTS: lambda: _hosts(store),
        INSTANCES: lambda: chain.from_iterable(_instances(store, consumers)),
        LAST_LISTS: lambda: _last_lists(store, consumers),
    }
    for table in tables:
        if table not in (PROVIDERS, CONSUMERS):
            found = list(readers[table]() if table in readers else _records(store, table))
            loaded.setdefault(table, {}).update(zip(map(table.key, found), found, strict=True))
    loaded[UNBOOKED] = {each.root: each for each in _records(store, UNBOOKED)}
    _sum_unbooked(loaded[UNBOOKED].values(), providers)
    return loaded


def _records(store: RecordReader, table: Table[R]) -> Iterator[R]:
    return map(table.from_store, _stored(store, table.name, table.record))


def _chunks(store: RecordReader, table: Table[R], repeated: Iterable[str]) -> Iterator[list[R]]:
    """For a table with millions of records. Their repeated values are shared by loops in C."""
    bodies, known = iter(store.load(table.name)), dict[object, object]()
    with _reading(table.name):
        while chunk := list(decode(table.record, islice(bodies, _CHUNK))):
            for name in repeated:
                values = list(map(attrgetter(name), chunk))
                _set_all(chunk, name, map(known.setdefault, values, values))
            yield chunk


def _set_all(records: Iterable[Any], name: str, values: Iterable[object]) -> None:
    deque(map(force_setattr, records, repeat(name), values), maxlen=0)


def _stored(store: RecordReader, name: str, kind: type[R]) -> Iterator[R]:
    with _reading(name):
        yield from decode(kind, store.load(name))


@contextlib.contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except msgspec.DecodeError as error:
        raise DamagedLedger(
            f"a stored {name} cannot be read ({error}); restore a backup"
        ) from error


def _providers(store: RecordReader, known: Iterable[Provider]) -> dict[str, Provider]:
    by_age = sorted(chain(known, _records(store, PROVIDERS)), key=attrgetter("created_at", "name"))
    providers = {each.uuid: each for each in by_age}
    for stamp in _stored(store, STAMP, Stamp):
        if provider := providers.get(stamp.provider):
            force_setattr(provider, "generation", stamp.generation)
            force_setattr(provider, "updated_at", stamp.updated_at)
    return providers


def _consumers(store: RecordReader) -> Iterator[tuple[str, Consumer]]:
    """Like guests on one host share their rows."""
    known: dict[Rows, Rows] = {}
    for chunk in _chunks(store, CONSUMERS, REPEATED_IN_CONSUMERS):
        for consumer in chunk:
            if (rows := known.setdefault(own := consumer.allocations, own)) is own:
                for row in rows:
                    force_setattr(row, "provider", sys.intern(row.provider))
                    force_setattr(row, "resource_class", sys.intern(row.resource_class))
            else:
                force_setattr(consumer, "allocations", rows)
            yield consumer.uuid, consumer


def _sum_usage(consumers: Iterable[Consumer], providers: dict[str, Provider]) -> None:
    usage = {uuid: each.used for uuid, each in providers.items()}
    try:
        for consumer in consumers:
            for row in consumer.allocations:
                used, name = usage[row.provider], row.resource_class
                used[name] = used.get(name, 0) + row.amount
    except KeyError as error:
        raise DamagedLedger(
            f"consumer {consumer.uuid} holds provider {error.args[0]}, which is not stored; "
            "restore a backup"
        ) from None


def _sum_unbooked(counts: Iterable[Unbooked], providers: dict[str, Provider]) -> None:
    for row in chain.from_iterable(each.rows for each in counts):
        if provider := providers.get(row.provider):
            amount = provider.unbooked.get(row.resource_class, 0) + row.amount
            force_setattr(provider, "unbooked", provider.unbooked | {row.resource_class: amount})


def _hosts(store: RecordReader) -> Iterator[Host]:
    """A tree is slow to check, so like hosts have theirs read once."""
    trees: dict[bytes, HostTree] = {}
    for stored in _stored(store, HOSTS.name, _StoredHost):
        host, digest = Host(*astuple(stored)), hashlib.sha256(stored.tree).digest()
        if (tree := trees.get(digest)) is None:
            with _reading(HOSTS.name):
                tree = trees[digest] = shared_tree(msgspec.json.decode(stored.tree, type=HostTree))
        force_setattr(host, "tree", tree)
        yield share_all_but_the_tree(host)


def _instances(store: RecordReader, consumers: dict[str, Consumer]) -> Iterator[list[Instance]]:
    requests: dict[bytes, object] = {}
    for chunk in _chunks(store, INSTANCES, REPEATED_IN_INSTANCES):
        _set_all(chunk, "id", _held_by_claims(map(attrgetter("id"), chunk), consumers))
        for each in filter(attrgetter("request"), chunk):
            force_setattr(
                each,
                "request",
                requests.setdefault(msgspec.json.encode(each.request), each.request),
            )
        yield chunk


def _last_lists(store: RecordReader, consumers: dict[str, Consumer]) -> Iterator[LastList]:
    for each in _records(store, LAST_LISTS):
        force_setattr(each, "root", sys.intern(each.root))
        force_setattr(each, "persistent", tuple(_held_by_claims(each.persistent, consumers)))
        yield each


def _held_by_claims(uuids: Iterable[str], consumers: dict[str, Consumer]) -> list[str]:
    """The same UUIDs. Each is held once, by its claim."""
    return [claim.uuid if (claim := consumers.get(uuid)) else uuid for uuid in uuids]
