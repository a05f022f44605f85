"""Records to JSON for the store, and back."""

import contextlib
import functools
import hashlib
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import msgspec
from msgspec.structs import astuple, force_setattr

from moorage_common.errors import MoorageError
from moorage_common.wire.tree import HostTree
from moorage_reconciler.model.consumer import CONSUMERS, Consumer, Rows
from moorage_reconciler.model.errors import Invalid
from moorage_reconciler.model.healing import LAST_LISTS, LastList
from moorage_reconciler.model.host import HOSTS, Host
from moorage_reconciler.model.instance import INSTANCES, Instance
from moorage_reconciler.model.provider import PROVIDERS, Provider
from moorage_reconciler.model.sharing import shared_tree
from moorage_reconciler.model.table import Changes, Record, Table
from moorage_reconciler.store.base import Store

R = TypeVar("R")

STAMP = "provider_stamp"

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
    for table in tables:
        if table in loaded:
            continue
        found: Iterable[Any] = _hosts(store) if table is HOSTS else _records(store, table)
        if table in _SHARING_UUIDS:
            found = _SHARING_UUIDS[table](found, consumers)
        key = table.key
        loaded[table] = {key(record): record for record in found}
    return loaded


def _records(store: Store, table: Table[R]) -> Iterator[R]:
    return map(table.from_store, _stored(store, table.name, table.record))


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
    for consumer in _records(store, CONSUMERS):
        consumers[consumer.uuid] = consumer
        rows = known.setdefault(consumer.allocations, consumer.allocations)
        force_setattr(consumer, "allocations", rows)
        for row in rows:
            if (provider := providers.get(row.provider)) is None:
                raise DamagedLedger(
                    f"consumer {consumer.uuid} holds provider {row.provider}, which is not stored; "
                    "restore a backup"
                )
            used = provider.used
            used[row.resource_class] = used.get(row.resource_class, 0) + row.amount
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
        yield host


def _instances(found: Iterable[Instance], consumers: dict[str, Consumer]) -> Iterator[Instance]:
    for each in found:
        if claim := consumers.get(each.id):
            force_setattr(each, "id", claim.uuid)
        yield each


def _last_lists(found: Iterable[LastList], consumers: dict[str, Consumer]) -> Iterator[LastList]:
    for each in found:
        uuids = [claim.uuid if (claim := consumers.get(id)) else id for id in each.persistent]
        force_setattr(each, "persistent", tuple(uuids))
        yield each


_SHARING_UUIDS: dict[Table[Any], Callable[[Any, dict[str, Consumer]], Iterator[Any]]] = {
    INSTANCES: _instances,
    LAST_LISTS: _last_lists,
}
"""A guest's UUID is held once, by its claim."""
