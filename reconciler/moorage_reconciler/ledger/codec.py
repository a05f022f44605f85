"""Records to JSON for the store, and back."""

import contextlib
import functools
import hashlib
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import islice, repeat
from operator import attrgetter
from typing import Any, TypeVar

import msgspec
from msgspec.structs import astuple, force_setattr, replace

from moorage_common.errors import MoorageError
from moorage_common.wire.tree import HostTree
from moorage_reconciler.model.consumer import CONSUMERS, REPEATED_IN_CONSUMERS, Consumer, Rows
from moorage_reconciler.model.errors import Invalid
from moorage_reconciler.model.healing import LAST_LISTS, LastList
from moorage_reconciler.model.host import HOSTS, Host, share_all_but_the_tree
from moorage_reconciler.model.instance import INSTANCES, REPEATED_IN_INSTANCES, Instance
from moorage_reconciler.model.provider import PROVIDERS, Provider
from moorage_reconciler.model.shared_tree import shared_tree
from moorage_reconciler.model.table import Changes, Record, Table
from moorage_reconciler.store.base import Store

R = TypeVar("R")

STAMP = "provider_stamp"
_CHUNK = 500

_encode = msgspec.json.Encoder().encode
_decoder: Callable[[Any], msgspec.json.Decoder[Any]] = functools.cache(msgspec.json.Decoder)


class DamagedLedger(MoorageError):
    """The database holds something that no release wrote."""


class _Stamp(Record, frozen=True, array_like=True):
    """All that a claim changes in a provider. It is stored apart, and overrides the provider."""

    provider: str
    generation: int
    updated_at: float


class _StoredHost(Host, frozen=True):
    tree: msgspec.Raw  # type: ignore[assignment]


def encode_stamp(provider: Provider) -> str:
    return _encode(_Stamp(provider.uuid, provider.generation, provider.updated_at)).decode()


def stamped(provider: Provider, body: str) -> Provider:
    stamp = _decoder(_Stamp).decode(body)
    return replace(provider, generation=stamp.generation, updated_at=stamp.updated_at)


def encode(record: object, most_bytes: int = sys.maxsize) -> str:
    """Its JSON, proven readable: one NaN or lone surrogate must not keep a ledger from opening."""
    try:
        body = _encode(record)
        _decoder(type(record)).decode(body)
    except (msgspec.MsgspecError, UnicodeError, OverflowError) as error:
        raise Invalid(f"this {type(record).__name__.lower()} cannot be stored: {error}") from error
    if len(body) > most_bytes:
        raise Invalid(
            f"this {type(record).__name__.lower()} has {len(body)} bytes, and the database's "
            f"max_allowed_packet leaves room for {most_bytes}"
        )
    return body.decode()


def decode(kind: type[R], bodies: Iterable[str]) -> Iterable[R]:
    return map(_decoder(kind).decode, bodies)


def load(store: Store, tables: Iterable[Table[Any]]) -> Changes:
    """Everything in the store, with usage summed from the allocations."""
    # Nothing else holds these records yet, so they are finished in place.
    providers = _providers(store)
    consumers = _consumers(store, providers)
    loaded: Changes = {PROVIDERS: providers, CONSUMERS: consumers}
    readers: dict[Table[Any], Callable[[], dict[str, Any]]] = {
        HOSTS: lambda: {each.id: each for each in _hosts(store)},
        INSTANCES: lambda: _instances(store, consumers),
        LAST_LISTS: lambda: {each.root: each for each in _last_lists(store, consumers)},
    }
    for table in tables:
        if table in readers:
            loaded[table] = readers[table]()
        elif table not in loaded:
            loaded[table] = {table.key(record): record for record in _records(store, table)}
    return loaded


def _records(store: Store, table: Table[R]) -> Iterator[R]:
    return map(table.from_store, _stored(store, table.name, table.record))


def _chunks(store: Store, table: Table[R], repeated: Iterable[str]) -> Iterator[list[R]]:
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


def _stored(store: Store, name: str, kind: type[R]) -> Iterator[R]:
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


def _providers(store: Store) -> dict[str, Provider]:
    by_age = sorted(_records(store, PROVIDERS), key=lambda each: (each.created_at, each.name))
    providers = {each.uuid: each for each in by_age}
    for stamp in _stored(store, STAMP, _Stamp):
        if provider := providers.get(stamp.provider):
            force_setattr(provider, "generation", stamp.generation)
            force_setattr(provider, "updated_at", stamp.updated_at)
    return providers


def _consumers(store: Store, providers: dict[str, Provider]) -> dict[str, Consumer]:
    """Like guests on one host share their rows."""
    consumers: dict[str, Consumer] = {}
    known: dict[Rows, Rows] = {}
    for chunk in _chunks(store, CONSUMERS, REPEATED_IN_CONSUMERS):
        for consumer in chunk:
            consumers[consumer.uuid], own = consumer, consumer.allocations
            rows = known.setdefault(own, own)
            for row in rows:
                if (provider := providers.get(row.provider)) is None:
                    raise DamagedLedger(
                        f"consumer {consumer.uuid} holds provider {row.provider}, which is not "
                        "stored; restore a backup"
                    )
                if rows is own:
                    force_setattr(row, "provider", provider.uuid)
                    force_setattr(row, "resource_class", sys.intern(row.resource_class))
                used, name = provider.used, row.resource_class
                used[name] = used.get(name, 0) + row.amount
            if rows is not own:
                force_setattr(consumer, "allocations", rows)
    return consumers


def _hosts(store: Store) -> Iterator[Host]:
    """A tree is slow to check, so like hosts have theirs read once."""
    trees: dict[bytes, HostTree] = {}
    for stored in _stored(store, HOSTS.name, _StoredHost):
        host, digest = Host(*astuple(stored)), hashlib.sha256(stored.tree).digest()
        if (tree := trees.get(digest)) is None:
            with _reading(HOSTS.name):
                tree = trees[digest] = shared_tree(_decoder(HostTree).decode(stored.tree))
        force_setattr(host, "tree", tree)
        yield share_all_but_the_tree(host)


def _instances(store: Store, consumers: dict[str, Consumer]) -> dict[str, Instance]:
    instances: dict[str, Instance] = {}
    requests: dict[bytes, object] = {}
    for chunk in _chunks(store, INSTANCES, REPEATED_IN_INSTANCES):
        ids = _held_by_claims(map(attrgetter("id"), chunk), consumers)
        _set_all(chunk, "id", ids)
        instances.update(zip(ids, chunk, strict=True))
        for each in filter(attrgetter("request"), chunk):
            force_setattr(each, "request", requests.setdefault(_encode(each.request), each.request))
    return instances


def _last_lists(store: Store, consumers: dict[str, Consumer]) -> Iterator[LastList]:
    for each in _records(store, LAST_LISTS):
        force_setattr(each, "root", sys.intern(each.root))
        force_setattr(each, "persistent", tuple(_held_by_claims(each.persistent, consumers)))
        yield each


def _held_by_claims(uuids: Iterable[str], consumers: dict[str, Consumer]) -> list[str]:
    """The same UUIDs. Each is held once, by its claim."""
    return [claim.uuid if (claim := consumers.get(uuid)) else uuid for uuid in uuids]
