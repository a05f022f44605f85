"""What tenants choose from by name, and how much each project may have."""

from typing import Any

from moorage_common.wire.builds import ImageFormat, NetworkKind
from moorage_common.wire.first_boot import Firmware
from moorage_reconciler.model.table import Record, Table


class Flavor(Record, frozen=True):
    name: str
    vcpus: int
    ram_mb: int
    disk_gb: int = 0
    extra_specs: dict[str, str] = {}
    checked: bool = False
    """Whether what Moorage cannot obey was refused at its creation. In an older flavor such keys
    have no effect, and gain none when Moorage learns them."""


class Image(Record, frozen=True):
    name: str
    url: str
    format: ImageFormat
    sha256: str
    firmware: Firmware | None = None
    tpm: bool = False
    id: str = ""
    """Its ID in another service. Those of the catalogue have none, nor the fields below."""
    sha512: str = ""
    """In place of `sha256`."""
    min_ram_mb: int = 0
    min_disk_gb: int = 0
    traits: tuple[str, ...] = ()
    forbidden_traits: tuple[str, ...] = ()


class Need(Record, frozen=True):
    """What a port takes from one provider of its host."""

    resources: dict[str, int]
    traits: tuple[str, ...] = ()


class Network(Record, frozen=True):
    name: str
    kind: NetworkKind
    source: str
    wait_for_plug: bool = False
    vlan: int | None = None
    mtu: int | None = None
    id: str = ""
    """Its ID in another service. Those of the catalogue have none, nor the fields below."""
    project_id: str = ""
    """What that service calls the instance's project."""
    port: str = ""
    """The ID of a port that exists already. Otherwise one is made."""
    mac: str = ""
    """That port's."""
    needs: tuple[Need, ...] = ()


class Volume(Record, frozen=True):
    name: str
    project: str
    pool: str
    volume: str
    hosts: tuple[str, ...] = ()
    """The IDs of the hosts that have it. Empty means all."""
    id: str = ""
    """Its ID in another service. Then `pool` is its protocol."""
    image: Image | None = None
    """What such a volume asks of a guest that boots from it. None if it is not bootable."""
    project_id: str = ""
    """What that service calls the instance's project."""

    @property
    def key(self) -> str:
        """Another service's names need not be unique."""
        return self.id or self.name


class ProjectUsage(Record, frozen=True):
    """The sum over a project's instances. It is written together with each of them."""

    project: str
    instances: int = 0
    vcpus: int = 0
    ram_mb: int = 0
    disk_gb: int = 0


class Quota(Record, frozen=True):
    """None is no limit."""

    project: str
    instances: int | None = None
    vcpus: int | None = None
    ram_mb: int | None = None
    disk_gb: int | None = None
    resources: dict[str, int | None] = {}
    """By resource class. One that is not named has the configured default."""


FLAVORS = Table("flavor", Flavor, key=lambda each: each.name)
IMAGES = Table("image", Image, key=lambda each: each.name)
NETWORKS = Table("network", Network, key=lambda each: each.name)
VOLUMES = Table("volume", Volume, key=lambda each: each.name)
QUOTAS = Table("quota", Quota, key=lambda each: each.project)
USAGES = Table("usage", ProjectUsage, key=lambda each: each.project)

CATALOGUE_TABLES: tuple[Table[Any], ...] = (FLAVORS, IMAGES, NETWORKS, VOLUMES, QUOTAS, USAGES)
