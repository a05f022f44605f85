"""`/v1/flavors`, `/v1/images`, `/v1/networks`, `/v1/volumes` and a project's quota.

The fields of a view that have a default are shown to administrators only.
"""

from typing import Annotated

from msgspec import Meta

from moorage_common.wire.base import Count, Input, Name, Positive, Uuid, Wire
from moorage_common.wire.builds import ImageFormat, NetworkKind
from moorage_common.wire.first_boot import Firmware, Mtu, Vlan
from moorage_common.wire.tokens import ProjectName

MOST_CLASS_LIMITS = 100

EntryName = ProjectName
"""It has to fit in one segment of a path."""

ImageUrl = Annotated[
    str,
    Meta(max_length=2000, pattern=r"^(https?://[^/\x00-\x20]|file:///)[^\x00-\x20\x7f]*$(?!\n)"),
]


class NewFlavor(Input, frozen=True):
    name: EntryName
    vcpus: Positive
    ram_mb: Positive
    disk_gb: Count = 0
    extra_specs: Annotated[dict[Name, Name | Count], Meta(max_length=128)] = {}


class FlavorView(Wire, frozen=True, omit_defaults=True):
    name: str
    vcpus: int
    ram_mb: int
    disk_gb: int
    extra_specs: dict[str, str]
    without_effect: tuple[str, ...] = ()
    """The keys of the extra specs that are only stored. Tenants see this too."""
    resources: dict[str, int] = {}
    """What a guest counts against a quota, by class."""


class FlavorList(Wire, frozen=True):
    flavors: tuple[FlavorView, ...]


class NewImage(Input, frozen=True):
    name: EntryName
    url: ImageUrl
    format: ImageFormat
    sha256: Annotated[str, Meta(pattern=r"^[0-9a-fA-F]{64}$", max_length=64)]
    firmware: Firmware | None = None
    """None is BIOS on x86 and UEFI on Arm."""
    tpm: bool = False


class ImageView(Wire, frozen=True, omit_defaults=True):
    name: str
    format: ImageFormat
    sha256: str
    url: str | None = None
    firmware: Firmware | None = None
    """Tenants see this and `tpm` too."""
    tpm: bool = False


class ImageList(Wire, frozen=True):
    images: tuple[ImageView, ...]


class NewNetwork(Input, frozen=True, omit_defaults=True):
    name: EntryName
    kind: NetworkKind
    source: Name
    """The libvirt network, the bridge or the physnet."""
    wait_for_plug: bool = False
    vlan: Vlan | None = None
    mtu: Mtu | None = None


class NetworkView(Wire, frozen=True, omit_defaults=True):
    name: str
    kind: NetworkKind
    source: str | None = None
    wait_for_plug: bool | None = None
    vlan: int | None = None
    mtu: int | None = None
    """Tenants see this too."""


class NetworkList(Wire, frozen=True):
    networks: tuple[NetworkView, ...]


class NewVolume(Input, frozen=True):
    name: EntryName
    project: ProjectName
    pool: EntryName
    volume: EntryName
    hosts: Annotated[tuple[Name, ...], Meta(max_length=10_000)] = ()
    """Names or IDs of the hosts that have it. Empty means all."""


class VolumeView(Wire, frozen=True, omit_defaults=True):
    name: str
    project: str
    attached_to: Uuid | None
    pool: str | None = None
    volume: str | None = None
    hosts: tuple[str, ...] | None = None


class VolumeList(Wire, frozen=True):
    volumes: tuple[VolumeView, ...]


class Limits(Input, frozen=True):
    """Null is no limit."""

    instances: Count | None = None
    vcpus: Count | None = None
    ram_mb: Count | None = None
    disk_gb: Count | None = None


ClassLimits = Annotated[dict[Name, Count | None], Meta(max_length=MOST_CLASS_LIMITS)]


class NewQuota(Limits, frozen=True, omit_defaults=True):
    resources: ClassLimits = {}
    """Limits by resource class. A class that is left out keeps the limit that it has."""


class ClassQuota(Wire, frozen=True):
    used: int
    limit: int | None


class Used(Wire, frozen=True):
    instances: int
    vcpus: int
    ram_mb: int
    disk_gb: int


class QuotaView(Wire, frozen=True):
    project: str
    limits: Limits
    used: Used
    resources: dict[str, ClassQuota] = {}
    """The classes that have a limit, and the devices, dedicated CPUs and hugepages in use."""


class QuotaList(Wire, frozen=True):
    quotas: tuple[QuotaView, ...]
