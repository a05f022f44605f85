"""Putting into an order what other services have said of its ports and volumes."""

from msgspec.structs import replace

from moorage_common.wire.builds import (
    AttachTask,
    DetachTask,
    GuestSpec,
    Order,
    ReceiveTask,
    StandByTask,
    VolumeSpec,
)
from moorage_reconciler.model.fleet import FleetView
from moorage_reconciler.model.instance import INSTANCES, Instance
from moorage_reconciler.model.link import LINKS, LinkOnHost


class _NotYet(Exception):
    pass


def with_connections(fleet: FleetView, order: Order, host: str) -> Order | None:
    """None until all that it names is connected to this host."""
    instance, task = fleet.get(INSTANCES, order.instance), order.task
    if instance is None or not instance.has_links:
        return order
    there = _OnHost(fleet, instance, host)
    try:
        if isinstance(task, ReceiveTask | StandByTask):
            return replace(order, task=replace(task, guest=there.guest(task.guest)))
        if isinstance(task, AttachTask | DetachTask):
            return replace(order, task=replace(task, volume=there.volume(task.volume)))
        return replace(order, guest=there.guest(order.guest)) if order.guest else order
    except _NotYet:
        return None


class _OnHost:
    def __init__(self, fleet: FleetView, instance: Instance, host: str) -> None:
        self._fleet, self._instance, self._host = fleet, instance, host

    def guest(self, guest: GuestSpec) -> GuestSpec:
        assert self._instance.request is not None
        networks = list(guest.networks)
        for position, entry in enumerate(self._instance.request.networks):
            if entry.id and (bound := self._connection(str(position)).network):
                own = networks[position]
                waits = {"plug_timeout": own.plug_timeout, "plug_fatal": own.plug_fatal}
                networks[position] = replace(bound, provider=own.provider, **waits)
        volumes = tuple(map(self.volume, guest.volumes))
        return replace(guest, networks=tuple(networks), volumes=volumes)

    def volume(self, spec: VolumeSpec) -> VolumeSpec:
        for each in self._instance.held_volumes:
            if each.id and (each.pool, each.volume) == (spec.pool, spec.volume):
                return self._connection(each.id).volume or spec
        return spec

    def _connection(self, name: str) -> LinkOnHost:
        link = self._fleet.get(LINKS, f"{self._instance.id}/{name}")
        at = link.on(self._host) if link and not link.is_ending else None
        if at is None or not at.is_usable:
            raise _NotYet
        return at
