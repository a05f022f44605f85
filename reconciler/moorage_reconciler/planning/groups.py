"""The rule of a placement group: where its members are, and where another may go.

A host that declares no rack might stand in any of them. So where racks count, a strict group takes
no such host, and a member that is on one anyway is taken to share a rack with every other.
"""

from collections import Counter
from collections.abc import Collection, Iterable
from typing import Literal, NamedTuple

from moorage_reconciler.model.consumer import CONSUMERS, Allocation
from moorage_reconciler.model.fleet import FleetView
from moorage_reconciler.model.group import Group, members_of
from moorage_reconciler.model.host import HOSTS, HOSTS_BY_ROOT, Host
from moorage_reconciler.model.instance import INSTANCES
from moorage_reconciler.model.provider import PROVIDERS, SHARES_VIA_AGGREGATE
from moorage_reconciler.model.table import Index

_HOSTS_BY = {
    "rack": Index(HOSTS, lambda host: (host.topology.rack,) if host.topology.rack else ()),
    "zone": Index(HOSTS, lambda host: (host.topology.zone,) if host.topology.zone else ()),
    "power": Index(HOSTS, lambda host: (host.topology.power,) if host.topology.power else ()),
}


class Place(NamedTuple):
    root: str
    rack: str | None

    @classmethod
    def of(cls, host: Host) -> "Place":
        return cls(host.root, host.topology.rack)


def tells_apart(fleet: FleetView, domain: str) -> bool:
    """Whether hosts declare at least two racks, zones or power feeds."""
    return domain == "host" or fleet.has_several_values(_HOSTS_BY[domain])


def effective_level(fleet: FleetView, group: Group) -> Literal["host", "rack"]:
    return "rack" if group.level == "rack" and tells_apart(fleet, "rack") else "host"


def places_of(fleet: FleetView, allocations: Iterable[Allocation]) -> set[Place]:
    """The hosts behind these rows. A shared pool is not a place."""
    providers = (fleet.get(PROVIDERS, uuid) for uuid in {row.provider for row in allocations})
    places: set[Place] = set()
    for root in {each.root for each in providers if each is not None}:
        if host := fleet.find_one(HOSTS_BY_ROOT, root):
            places.add(Place.of(host))
        elif (top := fleet.get(PROVIDERS, root)) and SHARES_VIA_AGGREGATE not in top.traits:
            places.add(Place(root, None))
    return places


def whereabouts(fleet: FleetView, group: Group) -> dict[str, set[Place]]:
    """Each member's places, by its ID. One that holds nothing has none."""
    held = {each.id: fleet.get(CONSUMERS, each.id) for each in members_of(fleet, group)}
    return {id: places_of(fleet, each.allocations if each else ()) for id, each in held.items()}


def _last_seen(fleet: FleetView, instance_id: str) -> set[Place]:
    """Releasing an allocation stops no guest, so an active member without one is still there."""
    instance = fleet.get(INSTANCES, instance_id)
    active = instance is not None and instance.status == "ACTIVE"
    host = fleet.get(HOSTS, instance.host or "") if instance and active else None
    return {Place.of(host)} if host else set()


class SpreadRule:
    """What a group asks of one instance, given where its other members are."""

    def __init__(self, fleet: FleetView, group: Group, instance_id: str) -> None:
        self.group = group
        self.level = effective_level(fleet, group)
        members = whereabouts(fleet, group)
        others = [at or _last_seen(fleet, id) for id, at in members.items() if id != instance_id]
        self._on_host = Counter(place.root for places in others for place in places)
        self._in_rack = Counter(rack for at in others for rack in {place.rack for place in at})

    @property
    def limit(self) -> str:
        """Fit for a tenant: it gives away neither names nor numbers."""
        return (
            f"placement group {self.group.name!r} is strict at level {self.level}, "
            f"with a limit of one member per {self.level}"
        )

    def crowding(self, place: Place) -> tuple[int, int]:
        """How many members share the rack, or might, and the host. Lower spreads better."""
        if self.level == "host":
            return 0, self._on_host[place.root]
        if place.rack is None:
            return max(self._in_rack.total(), 1), self._on_host[place.root]
        return self._in_rack[place.rack] + self._in_rack[None], self._on_host[place.root]

    def why_not(self, place: Place, already: Collection[Place] = ()) -> str | None:
        """Why the instance may not go there. What it `already` holds is never made to move."""
        if self.group.satisfaction != "strict" or place in already:
            return None
        in_rack, on_host = self.crowding(place)
        stays_in_rack = place.rack is not None and any(p.rack == place.rack for p in already)
        return self.limit if on_host or (in_rack and not stays_in_rack) else None
