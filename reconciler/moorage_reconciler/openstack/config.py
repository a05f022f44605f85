"""The `[openstack]` and `[sources]` tables of the reconciler's configuration."""

from msgspec.structs import force_setattr

from moorage_common.config import Section
from moorage_common.durations import Duration, parse_duration
from moorage_common.typed import loose
from moorage_common.wire.base import Name

_SHORTEST_INTERVAL_SECONDS = 1.0
_LONGEST_INTERVAL_SECONDS = 365 * 86400.0
_SERVICES = {"images": "glance", "networks": "neutron", "volumes": "cinder"}


class OpenStackConfig(Section, frozen=True):
    cloud: Name | None = None
    """The cloud to heal periodically, under the grace period and the cap of `[heal]`."""
    interval: Duration = "15m"
    apply: bool = False

    def __post_init__(self) -> None:
        try:
            seconds = parse_duration(self.interval)
        except ValueError as error:
            raise ValueError(f"interval: {error}") from None
        if not _SHORTEST_INTERVAL_SECONDS <= seconds <= _LONGEST_INTERVAL_SECONDS:
            raise ValueError("interval: expected 1s to 365d")


class SourcesConfig(Section, frozen=True):
    cloud: Name | None = None
    """Its account makes the outside steps, and checks the requests of Moorage's own tokens."""
    images: Name = "catalogue"
    networks: Name = "catalogue"
    volumes: Name = "catalogue"

    def __post_init__(self) -> None:
        for key, service in _SERVICES.items():
            given = getattr(self, key)
            if loose(given) not in (service, "catalogue", "catalog"):
                raise ValueError(f"{key}: expected catalogue or {service}, got {given!r}")
            force_setattr(self, key, service if loose(given) == service else "catalogue")
        if self.in_use and not self.cloud:
            raise ValueError("cloud: expected the name of the cloud that has these services")
        if self.cloud and not self.in_use:
            raise ValueError("cloud: expected images, networks or volumes to name its services")

    @property
    def in_use(self) -> dict[str, str]:
        """Services by the kind of entry."""
        chosen = {"image": self.images, "network": self.networks, "volume": self.volumes}
        return {kind: name.title() for kind, name in chosen.items() if name != "catalogue"}
