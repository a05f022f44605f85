"""Where images, networks and volumes come from: the catalogue, or another service."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from moorage_common.typed import name_meant
from moorage_reconciler.access.auth import Headers, presented_token, with_storage_token
from moorage_reconciler.instances.catalogue import find_entry
from moorage_reconciler.ledger.ledger import Ledger
from moorage_reconciler.model.catalogue import IMAGES, NETWORKS, VOLUMES, Image, Network, Volume
from moorage_reconciler.model.errors import Invalid, NotFound
from moorage_reconciler.model.host import Host
from moorage_reconciler.model.link import LinkKind, LinkOnHost, OutsideLink, StepFailure
from moorage_reconciler.model.token import Caller


class Asker(NamedTuple):
    project: str
    token: str | None = None
    """The caller's own, if it is Keystone's."""


def keystone_token(caller: Caller, headers: Headers) -> str | None:
    """Moorage's own tokens are never shown to another service."""
    if caller.credentials is None:
        return None
    return presented_token(with_storage_token(headers)).strip()


class Content(Protocol):
    @property
    def size(self) -> int | None: ...

    async def read(self) -> bytes:
        """The next part. It is empty at the end."""

    def close(self) -> None: ...


class ImageSource(Protocol):
    async def find(self, asker: Asker, ref: str) -> Image:
        """Like every look-up: it changes nothing, and raises Invalid or Unavailable."""

    async def content(self, image: Image) -> Content:
        """Of one that has an `id`. Hosts fetch any other from its URL."""


class NetworkSource(Protocol):
    async def find(self, asker: Asker, ref: str) -> Network: ...

    async def find_port(self, asker: Asker, ref: str) -> Network: ...


class VolumeSource(Protocol):
    async def find(self, asker: Asker, ref: str, *, boots: bool = False) -> Volume:
        """Its image's properties count only if the guest `boots` from it."""


class StepFailed(Exception):
    def __init__(
        self, reason: str, detail: str = "", *, refused: bool = False, elsewhere: bool = False
    ) -> None:
        super().__init__(detail or reason)
        self.failure = StepFailure(reason, detail, refused, elsewhere)


class Held(NamedTuple):
    """Something in a service that bears this Moorage's mark."""

    kind: LinkKind
    id: str
    instance: str
    what: str
    """Such as `port 1b4e... in Neutron`."""


class LinkService(Protocol):
    """Any call may be repeated, or follow one whose answer was lost. Each raises StepFailed."""

    async def reserve(self, link: OutsideLink) -> OutsideLink:
        """Make it or take it for the instance. The answer has its `handle` and its `network`."""

    async def connect(self, link: OutsideLink, at: LinkOnHost, host: Host) -> LinkOnHost:
        """Make it usable on this host, and leave it so on any other."""

    async def activate(self, link: OutsideLink, at: LinkOnHost) -> None:
        """The guest is on this host now."""

    async def disconnect(self, link: OutsideLink, at: LinkOnHost) -> None:
        """It stays reserved."""

    async def release(self, link: OutsideLink) -> None:
        """Undo everything, on every host."""

    async def is_plugged(self, link: OutsideLink, at: LinkOnHost) -> bool:
        """What a lost `network-vif-plugged` would have said."""

    async def held(self, site: str) -> list[Held]:
        """All of them, or none and an error."""


@dataclass(frozen=True)
class Sources:
    images: ImageSource
    networks: NetworkSource
    volumes: VolumeSource
    services: Mapping[LinkKind, LinkService] = field(default_factory=dict)


def from_catalogue(ledger: Ledger) -> Sources:
    return Sources(_Images(ledger), _Networks(ledger), _Volumes(ledger))


@dataclass(frozen=True)
class _Images:
    ledger: Ledger

    async def find(self, asker: Asker, ref: str) -> Image:
        return find_entry(self.ledger.fleet, IMAGES, ref)

    async def content(self, image: Image) -> Content:
        raise NotFound(f"[sources] no longer names the service that has image {image.id}")


@dataclass(frozen=True)
class _Networks:
    ledger: Ledger

    async def find(self, asker: Asker, ref: str) -> Network:
        return find_entry(self.ledger.fleet, NETWORKS, ref)

    async def find_port(self, asker: Asker, ref: str) -> Network:
        raise Invalid(f"there is no port {ref!r}, as this site's networks are not Neutron's")


@dataclass(frozen=True)
class _Volumes:
    ledger: Ledger

    async def find(self, asker: Asker, ref: str, *, boots: bool = False) -> Volume:
        own = {e.name: e for e in self.ledger.fleet.all(VOLUMES) if e.project == asker.project}
        if (name := name_meant(ref, own)) is None:
            raise Invalid(f"there is no volume {ref!r}")
        return own[name]
