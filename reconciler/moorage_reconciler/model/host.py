"""Hosts: the provider trees that an agent manages."""

import functools
import sys
import uuid
from collections.abc import Collection, Container, Iterable
from typing import Any, Literal

from msgspec.structs import force_setattr, replace

from moorage_common.wire.tree import HostTree, Topology, WantedInventory, WantedProvider
from moorage_reconciler.model.evacuation import Fencing
from moorage_reconciler.model.fleet import Steps
from moorage_reconciler.model.provider import NOTHING, Inventory, Provider, shared
from moorage_reconciler.model.shared_tree import shared_tree
from moorage_reconciler.model.table import Index, Record, Table

_NAMESPACE = uuid.UUID("5b0e7d0c-6f0b-4c55-9d0b-2f1c3a8e6b41")

DISABLED_TRAIT = "COMPUTE_STATUS_DISABLED"
TOPOLOGY_LEVELS = ("rack", "zone", "power")


class ShelvedEdits(Record, frozen=True):
    """What operators had set on a provider, or on inventories, that discovery no longer reports."""

    inventories: dict[str, Inventory] = {}
    discovered: dict[str, WantedInventory] = {}
    """Those of `inventories` that were discovery's, as it last reported them."""
    traits: frozenset[str] = frozenset()
    aggregates: tuple[str, ...] = ()


class Raised(Record, frozen=True, array_like=True):
    """A `reserved` that was raised to cover withheld devices."""

    own: int
    to: int


class Host(Record, frozen=True):
    id: str
    name: str
    root: str
    """The UUID of its root provider."""
    tree: HostTree
    """The wanted tree as last applied. What the ledger holds beyond it is not discovery's."""
    providers: dict[str, str]
    """The UUID of each provider in `tree`, by key."""
    pool: str | None = None
    """The UUID of the sharing provider that holds its guests' disks."""
    disabled: bool = False
    disabled_reason: str | None = None
    machine: str | None = None
    tree_digest: str | None = None
    """Of the tree that its agent last sent."""
    reported: HostTree | None = None
    """That tree, if it is not `tree`: some of it was blocked, carried forward or only jitter."""
    blocked: str | None = None
    """Why the reported tree cannot be applied."""
    vanished: dict[str, WantedProvider] = {}
    """What is no longer reported but still allocated, as last seen, by provider UUID.

    For a provider that is still in `tree`, this lists only the inventories that it has lost.
    """
    closed: dict[str, dict[str, Inventory]] = {}
    """The inventories that are fully reserved to keep claims off, as they were before."""
    shelved: dict[str, ShelvedEdits] = {}
    """By provider key and hardware, until that comes back."""
    topology: Topology = Topology()
    """In effect: the agent's, but for `overrides`."""
    overrides: Topology = Topology()
    may_hold: frozenset[str] | None = None
    """While it does not list its domains: the only guests that can be there. None is any."""
    withheld: dict[str, str] = {}
    """What the control node keeps from guests, with why, by PCI address or mdev UUID."""
    unwiped: dict[str, str] = {}
    """The one-time-use cards that have been used, with the guest that did so, by PCI address."""
    holders: dict[str, tuple[str, ...]] = {}
    """For each device in `withheld` or `unwiped`, the domains that had it at the last report."""
    raised: dict[str, dict[str, Raised]] = {}
    """By provider UUID and class."""
    fenced: Fencing | None = None
    """Until it is heard again."""

    def lost_classes(self, uuid: str) -> Collection[str]:
        """What this provider no longer has, though it is still allocated."""
        return self.vanished[uuid].inventories if uuid in self.vanished else ()

    def displaced(self, tree: Container[str]) -> list[str]:
        """Its providers that someone has deleted, or moved out of this, its tree."""
        return [uuid for uuid in (*self.providers.values(), *self.vanished) if uuid not in tree]

    def opened(self, provider: Provider) -> Provider:
        """The provider as it would be if it were neither disabled nor vanished.

        Its withheld devices stay reserved, but for those that a claim counts.
        """
        before = self.closed.get(provider.uuid)
        if not before:
            return provider
        inventories = {
            name: replace(now, reserved=min(before[name].reserved, now.total))
            if name in before and now.reserved == before[name].total
            else now
            for name, now in provider.inventories.items()
        }
        return replace(provider, inventories=inventories)

    def unreserved(self, provider: Provider) -> Provider:
        """The provider opened, and as it would be if nothing were withheld."""
        provider = self.opened(provider)
        lowered = {
            name: replace(now, reserved=raised.own)
            for name, raised in self.raised.get(provider.uuid, {}).items()
            if (now := provider.inventories.get(name)) and now.reserved == raised.to
        }
        if not lowered:
            return provider
        return replace(provider, inventories=provider.inventories | lowered)


class Clash(Record, frozen=True):
    """An agent whose reports are refused, because its name or its ID belongs to another."""

    kind: Literal["name", "clone"]
    host_id: str
    mark: str
    """What tells this agent from others with its ID, such as `machine:...`."""
    name: str
    machine: str | None
    boot_id: str
    holder: str
    """The root provider of the host that it clashes with."""
    since: float
    separated_as: str | None = None
    """The ID that an operator gave a clone. From then on it reports as that host."""

    @property
    def key(self) -> str:
        return f"{self.host_id}/{self.mark}"

    @property
    def mark_lasts(self) -> bool:
        """Whether the agent is still told apart once it restarts or reboots."""
        return self.mark.startswith(("machine:", "name:"))


def derived_uuid(*parts: str) -> str:
    return str(uuid.uuid5(_NAMESPACE, "/".join(parts)))


def provider_uuid(host_id: str, key: str) -> str:
    return derived_uuid(host_id, key)


def pool_uuid(name: str) -> str:
    return derived_uuid("pool", name)


@functools.lru_cache(maxsize=1 << 14)
def aggregate_uuid(level: str, name: str) -> str:
    """The aggregate that mirrors a rack, zone, power feed or pool."""
    return derived_uuid("aggregate", level, name)


def aggregate_names(hosts: Iterable[Host]) -> Steps[dict[str, str]]:
    """By UUID, what each of their aggregates mirrors, such as `rack r1`."""
    places: set[tuple[str, str | None]] = set()
    for host in hosts:
        places.update((level, getattr(host.topology, level)) for level in TOPOLOGY_LEVELS)
        places.add(("pool", host.tree.shared_pool.name if host.tree.shared_pool else None))
        yield
    names = {}
    for level, name in places:
        if name:
            names[aggregate_uuid(level, name)] = f"{level} {name}"
        yield
    return names


def share_all_but_the_tree(host: Host) -> Host:
    force_setattr(host, "id", sys.intern(host.id))
    force_setattr(host, "root", sys.intern(host.root))
    uuids = {sys.intern(key): sys.intern(uuid) for key, uuid in host.providers.items()}
    force_setattr(host, "providers", uuids)
    for name in ("topology", "overrides"):
        force_setattr(host, name, shared(getattr(host, name)))
    for name in ("vanished", "closed", "shelved", "withheld", "unwiped", "holders", "raised"):
        force_setattr(host, name, getattr(host, name) or NOTHING)
    return host


def _compact(host: Host) -> Host:
    return share_all_but_the_tree(replace(host, tree=shared_tree(host.tree)))


HOSTS = Table("host", Host, key=lambda host: host.id, from_store=_compact)
HOSTS_BY_NAME = Index(HOSTS, lambda host: (host.name,))
HOSTS_BY_ROOT = Index(HOSTS, lambda host: (host.root,))
HOSTS_BY_POOL = Index(HOSTS, lambda host: (host.pool,) if host.pool else ())
FENCED_HOSTS = Index(HOSTS, lambda host: ("fenced",) if host.fenced else ())

CLASHES = Table("host_clash", Clash, key=lambda clash: clash.key)
CLASHES_BY_ID = Index(CLASHES, lambda clash: (clash.host_id,))
CLASHES_BY_NAME = Index(CLASHES, lambda clash: (clash.name,))
CLASHES_BY_HOLDER = Index(CLASHES, lambda clash: (clash.holder,))

HOST_TABLES: tuple[Table[Any], ...] = (HOSTS, CLASHES)
