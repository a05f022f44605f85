"""Guests as a plan sees them: what each holds, what it needs, and whether it may be moved."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import NamedTuple, cast

import msgspec

from moorage_common.wire.domain import Domain
from moorage_reconciler.model.consumer import (
    CONSUMERS,
    HELD_ROOM,
    INSTANCE,
    MIGRATION,
    NO_TYPE,
    Allocation,
    Rows,
    totals,
)
from moorage_reconciler.model.exclusion import EXCLUSIONS
from moorage_reconciler.model.fleet import Fleet
from moorage_reconciler.model.instance import INSTANCES, Instance, Request, Size
from moorage_reconciler.model.provider import PROVIDERS, Provider, Tree
from moorage_reconciler.model.unbooked import UNBOOKED
from moorage_reconciler.scheduling.existing import holdings_of, is_bound, request_of
from moorage_reconciler.scheduling.placer import Placer
from moorage_reconciler.scheduling.shape import Amounts, is_device_class, size_of
from moorage_reconciler.search.site import shares
from moorage_reconciler.usage.shut_off import is_reduced, while_shut_off


class Obstacle(NamedTuple):
    """Of several, the one at the latest stage says most."""

    stage: int
    why: str
    remedy: str | None = None
    lasts: bool = False
    """Whether it holds for all guests of that kind, until the host gains room."""


@dataclass(slots=True, eq=False)
class GuestKind:
    """Guests that `Placer` cannot tell apart."""

    placer: Placer
    needs: tuple[tuple[str, int], ...]
    """The totals that it takes wherever it goes."""
    needs_agent: bool

    @classmethod
    def of(cls, placer: Placer, needs_agent: bool) -> "GuestKind":
        shape = placer.shape
        return cls(placer, tuple((name, shape.each[name]) for name in shape.always), needs_agent)


class Holding(msgspec.Struct, frozen=True, gc=False):
    """Sums that like guests share."""

    amounts: Amounts
    size: Size
    has_devices: bool


class MovableGuest(msgspec.Struct, gc=False, eq=False):
    """Hosts are given by their numbers in the scratch fleet."""

    uuid: str
    home: int
    at: int
    rows: Rows
    """On its host, with what its domain takes beyond its claim."""
    pooled: Rows
    elsewhere: Rows
    """On other hosts. They stay where they are."""
    holding: Holding
    instance: Instance | None
    domain: Domain | None
    obstacle: Obstacle | None = None
    """What keeps it on its host."""
    kind: GuestKind | None = None
    to_start: Rows = ()
    """What it needs besides, if it is shut off and its host counts only its disks."""
    is_reservation: bool = False
    """A move's second claim, or held room. If its host is lost, nothing has to start elsewhere."""

    @property
    def name(self) -> str | None:
        return self.instance.name if self.instance else self.domain.name if self.domain else None

    @property
    def title(self) -> str:
        return self.name or self.uuid

    @property
    def group(self) -> str | None:
        return self.instance.group if self.instance else None


def hardest_first(guest: MovableGuest) -> tuple[int, int, int, str]:
    held = guest.holding
    return -held.has_devices, -held.size.vcpus, -held.size.ram_mb, guest.uuid


class GuestReader:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._holdings: dict[Hashable, Holding] = {}

    def on(self, tree: Tree, number: int, claims: Iterable[str]) -> list[MovableGuest]:
        """Those of these claims that are there, and the domains that have not been adopted."""
        fleet, root, unclaimed = self._fleet, tree.root.uuid, set[str]()
        if reported := fleet.get(UNBOOKED, root):
            unclaimed = {each for each in reported.domains if reported.guests.get(each)}
            unclaimed |= reported.unreadable
        guests = []
        for uuid in sorted(unclaimed.union(claims)):
            held, domain = holdings_of(fleet, uuid, root)
            rows = tuple([row for row in held if row.provider in tree.providers])
            if not (rows or uuid in unclaimed):
                continue
            pooled, elsewhere = ((), ()) if len(rows) == len(held) else self._others(held, tree)
            holding, instance = self._holding(rows + pooled), fleet.get(INSTANCES, uuid)
            guest = MovableGuest(
                uuid, number, number, rows, pooled, elsewhere, holding, instance, domain
            )
            claim = fleet.get(CONSUMERS, uuid)
            guest.is_reservation = claim is not None and claim.type in (MIGRATION, HELD_ROOM)
            if domain and claim and is_reduced(claim.allocations):
                guest.rows = tuple(while_shut_off(rows))
                guest.to_start = tuple([row for row in rows if row not in guest.rows])
            guests.append(guest)
        return guests

    def obstacle(self, guest: MovableGuest, moved_since: float | None) -> Obstacle | None:
        """What keeps it where it is, whatever room there is elsewhere."""
        claim, instance = self._fleet.get(CONSUMERS, guest.uuid), guest.instance
        if mark := self._fleet.get(EXCLUSIONS, guest.uuid):
            why = "it is marked as not to be moved" + (f": {mark.reason}" if mark.reason else "")
            return Obstacle(0, why, f"moorage plan include {guest.uuid}")
        if claim and claim.type != INSTANCE and not (instance or guest.domain):
            return Obstacle(0, f"it is a consumer of the type {claim.type or NO_TYPE}, not a guest")
        if guest.elsewhere or (guest.domain and guest.domain.migration):
            return Obstacle(0, "it is on two hosts, as during a move", "see `moorage heal`")
        if instance and (instance.deleting or instance.status != "ACTIVE"):
            return Obstacle(0, f"it is {'being deleted' if instance.deleting else instance.status}")
        if instance and instance.wish:
            return Obstacle(0, "something else is being done to it", "wait for that to end")
        if moved_since is not None and claim and claim.moved_at > max(moved_since, 0.0):
            return Obstacle(0, "it has moved recently", "shorten --cool-down")
        return None

    def likeness(self, guest: MovableGuest) -> Hashable:
        """Equal for guests to which `request_of` gives the same request."""
        places, marks = dict[str, int](), []
        for row in sorted(guest.rows + guest.pooled + guest.to_start):
            provider = self._provider(row.provider)
            place = places.setdefault(row.provider, len(places))
            traits = provider.parent and provider.traits
            marks.append((place, traits, row.resource_class, row.amount))
        instance, bound = guest.instance, guest.domain and is_bound(guest.domain)
        asked = instance and instance.request and msgspec.json.encode(instance.request)
        return tuple(marks), bound, asked, instance and instance.launcher

    def request_for(self, guest: MovableGuest) -> tuple[Request, bool]:
        """With whether an agent has to build it."""
        instance, rows = guest.instance, guest.rows + guest.pooled + guest.to_start
        request = request_of(
            self._fleet, rows, guest.domain, instance.request if instance else None
        )
        return request, bool(instance and instance.launcher == "moorage")

    def _others(self, held: list[Allocation], tree: Tree) -> tuple[Rows, Rows]:
        others = [row for row in held if row.provider not in tree.providers]
        pooled = [e for e in others if shares(self._provider(self._provider(e.provider).root))]
        return tuple(pooled), tuple([row for row in others if row not in pooled])

    def _provider(self, uuid: str) -> Provider:
        """One at a time, since a snapshot would copy the whole table."""
        return cast(Provider, self._fleet.get(PROVIDERS, uuid))

    def _holding(self, rows: Rows) -> Holding:
        key = tuple([(row.resource_class, row.amount) for row in rows])
        if (found := self._holdings.get(key)) is None:
            held = dict(totals(rows))
            found = Holding(held, size_of(held), any(map(is_device_class, held)))
            self._holdings[key] = found
        return found
