"""Ports and volumes in memory, behind the interface that Neutron and Cinder have."""

import contextlib
from dataclasses import dataclass, field
from unittest import mock

from msgspec.structs import replace

from moorage_common.wire.builds import NetworkSpec, VolumeSpec
from moorage_reconciler.instances.sources import Held, Sources, StepFailed, from_catalogue
from moorage_reconciler.model.catalogue import Image, Network, Volume
from moorage_reconciler.model.errors import Invalid
from tests.support.ledgers import uuid_of

PREFIX = "outside"


@dataclass
class Kept:
    link: object
    hosts: dict = field(default_factory=dict)
    """Connections by host name."""
    active_on: str | None = None


class Outside:
    """It has every network and volume whose name begins with `outside`.

    `before` and `after` are awaited around each step with its name, the link and the host's name.
    What `after` raises is a lost answer.
    """

    def __init__(self):
        self.kept = {}
        self.steps = []
        self.plugged = set()
        self.waits_for_plug = False
        self.needs = self.abilities = self.addresses = ()

    async def before(self, step, link, host):
        pass

    async def after(self, step, link, host):
        pass

    def sources(self, ledger):
        local = from_catalogue(ledger)
        networks = _Entries(local.networks, self._network)
        volumes = _Entries(local.volumes, _volume)
        return Sources(local.images, networks, volumes, {"network": self, "volume": _NoList(self)})

    def installed(self):
        """For every reconciler that is built meanwhile."""
        opened = "moorage_reconciler.app.sources.open_sources"
        return mock.patch(opened, lambda parts: self.sources(parts.ledger))

    def where(self):
        """For each thing that it keeps, the hosts that it is connected to and the active one."""
        return [(sorted(each.hosts), each.active_on) for each in self.kept.values()]

    def _network(self, asker, ref):
        return Network(ref, "bridge", ref, self.waits_for_plug, id=uuid_of(ref))

    @contextlib.asynccontextmanager
    async def _step(self, name, link, at=None):
        host = at and at.host_name
        await self.before(name, link, host)
        self.steps.append(f"{name} {link.kind} {host or ''}".strip())
        yield
        await self.after(name, link, host)

    async def reserve(self, link):
        async with self._step("reserve", link):
            if link.volume and any(
                key != link.key and each.link.name == link.name for key, each in self.kept.items()
            ):
                raise StepFailed("it is in use", refused=True)
            self.kept.setdefault(link.key, Kept(link))
        network = link.network and replace(link.network, needs=self.needs)
        return replace(link, handle=uuid_of(link.key), network=network)

    async def connect(self, link, at, host):
        async with self._step("connect", link, at):
            self._of(link).hosts[at.host_name] = at
        at = replace(at, abilities=self.abilities)
        if link.volume:
            return replace(at, volume=VolumeSpec(f"for-{host.name}", link.name))
        name, bridge = link.network.name, f"br-{host.name}"
        port = {"port": link.handle, "addresses": self.addresses}
        return replace(at, network=NetworkSpec(name, "bridge", bridge, link.mac, **port))

    async def activate(self, link, at):
        async with self._step("activate", link, at):
            if at.host_name not in self._of(link).hosts:
                raise StepFailed("it is not connected there", refused=True)
            self._of(link).active_on = at.host_name

    async def disconnect(self, link, at):
        async with self._step("disconnect", link, at):
            if kept := self.kept.get(link.key):
                kept.hosts.pop(at.host_name, None)
                kept.active_on = None if kept.active_on == at.host_name else kept.active_on

    async def release(self, link):
        async with self._step("release", link):
            self.kept.pop(link.key, None)

    async def is_plugged(self, link, at):
        return link.handle in self.plugged

    async def held(self, site):
        await self.before("held", None, None)
        links = (each.link for each in self.kept.values() if each.link.site == site)
        return [Held(e.kind, uuid_of(e.key), e.instance, e.label) for e in links]

    def _of(self, link):
        if link.key not in self.kept:
            raise StepFailed("it is gone", refused=True)
        return self.kept[link.key]


class _NoList:
    """The service for volumes. That for networks lists both kinds."""

    def __init__(self, outside):
        self._outside = outside

    def __getattr__(self, name):
        return getattr(self._outside, name)

    async def held(self, site):
        return []


@dataclass
class _Entries:
    local: object
    make: object

    async def find(self, asker, ref, **options):
        if ref.startswith(PREFIX):
            return self.make(asker, ref)
        return await self.local.find(asker, ref, **options)

    async def find_port(self, asker, ref):
        raise Invalid(f"there is no port {ref!r}")


def _volume(asker, ref):
    bootable = Image(ref, "", "raw", "")
    return Volume(ref, asker.project, "rbd", uuid_of(ref), id=uuid_of(ref), image=bootable)
