"""agent.toml. docs/discovery.md is its reference."""

import contextlib
import ipaddress
import re
from collections import Counter
from collections.abc import Callable
from typing import Annotated, Literal, TypeVar
from urllib.parse import urlsplit

from msgspec import Meta, field
from msgspec.structs import force_setattr

from moorage_agent.cpusets import format_cpuset, parse_cpuset
from moorage_agent.names import check_class, check_traits
from moorage_agent.patterns import Patterns, device_patterns
from moorage_common.config import Section
from moorage_common.durations import Duration, parse_duration
from moorage_common.pci import parse_address
from moorage_common.typed import loose
from moorage_common.wire.base import MAX_AMOUNT, Count, Name, Positive
from moorage_common.wire.tree import TreeLayout

T = TypeVar("T")
V = TypeVar("V")

_COUNTED_PER_NODE = re.compile(r"VCPU|PCPU|MEMORY_MB|CUSTOM_HUGEPAGES_.*")
_COUNTED_PER_DEVICE = re.compile(r"SRIOV_NET_VF|PGPU|VGPU|PCI_DEVICE|NET_BW_.*")

# Placement's names hold 200 characters, and a device's provider adds up to 21 to the host's.
_LONGEST_HOST_NAME = 179
_PROTOCOLS = {"rbd": "rbd", "ceph": "rbd", "iscsi": "iscsi"}


def is_counted_per_node(resource_class: str) -> bool:
    return bool(_COUNTED_PER_NODE.fullmatch(resource_class))


def host_name(name: str) -> str:
    if not (name.isprintable() and name == name.strip() and 0 < len(name) <= _LONGEST_HOST_NAME):
        raise ValueError(
            f"expected 1 to {_LONGEST_HOST_NAME} printable characters "
            f"with no space at either end, got {name[:80]!r}"
        )
    return name


def provider_key(given: str) -> str:
    key = given.strip().lower()
    if re.fullmatch(r"root|numa[0-9]+", key):
        return key
    kind, _, address = key.partition("-")
    if kind in ("pf", "gpu", "pci"):
        with contextlib.suppress(ValueError):
            return f"{kind}-{parse_address(address)}"
    raise ValueError(f"expected a key such as root, numa0 or pf-0000:41:00.0, got {given[:80]!r}")


def _check_duration(key: str, value: Duration, least: str, most: str) -> None:
    if not parse_duration(least) <= _parsed(key, parse_duration, value) <= parse_duration(most):
        raise ValueError(f"{key}: expected between {least} and {most}, got {value!r}")


def _parsed(key: str, parse: Callable[[V], T], value: V) -> T:
    try:
        return parse(value)
    except ValueError as error:
        raise ValueError(f"{key}: {error}") from error


class InventoryConfig(Section, frozen=True):
    total: Positive | None = None
    reserved: Count | None = None
    allocation_ratio: Annotated[float, Meta(gt=0, le=1e6)] | None = None
    min_unit: Positive | None = None
    max_unit: Positive | None = None
    step_size: Positive | None = None

    def __post_init__(self) -> None:
        if (self.min_unit or 1) > (self.max_unit or MAX_AMOUNT):
            raise ValueError(f"min_unit: expected at most max_unit, {self.max_unit}")
        if (self.reserved or 0) > (self.total or MAX_AMOUNT):
            raise ValueError(f"reserved: expected at most total, {self.total}")


class ProviderConfig(Section, frozen=True):
    traits: tuple[str, ...] = ()
    inventory: dict[str, InventoryConfig] = field(default_factory=dict)

    def __post_init__(self) -> None:
        check_traits("traits", self.traits)
        for name in self.inventory:
            check_class("inventory", name)


class CpuConfig(Section, frozen=True):
    dedicated: str = ""
    shared: str | None = None

    def __post_init__(self) -> None:
        dedicated = _parsed("dedicated", parse_cpuset, self.dedicated)
        if both := dedicated & _parsed("shared", parse_cpuset, self.shared or ""):
            raise ValueError(f"expected no CPU in both shared and dedicated: {format_cpuset(both)}")


class MemoryConfig(Section, frozen=True):
    cpuless_nodes: tuple[Count, ...] | None = None


class StorageConfig(Section, frozen=True):
    path: Name | None = None
    volumes: tuple[Name, ...] = ()
    medium: Literal["ssd", "hdd"] | None = None
    shared_pool: Annotated[str, Meta(min_length=1, max_length=200)] | None = None

    def __post_init__(self) -> None:
        if self.path and not self.path.startswith("/"):
            raise ValueError(f"path: expected an absolute path, got {self.path!r}")
        if self.shared_pool and not self.shared_pool.isprintable():
            raise ValueError(f"shared_pool: expected printable text, got {self.shared_pool!r}")
        if self.shared_pool and not (self.path or self.volumes):
            raise ValueError("shared_pool: expected path or volumes too, to say where the pool is")


class DevicesConfig(Section, frozen=True):
    allow: Patterns | None = None
    deny: Patterns = ()

    def __post_init__(self) -> None:
        _parsed("allow", device_patterns, self.allow or ())
        _parsed("deny", device_patterns, self.deny)


class DeviceRule(Section, frozen=True):
    match: Patterns
    traits: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if not _parsed("match", device_patterns, self.match):
            raise ValueError("match: expected at least one device")
        check_traits("traits", self.traits)


class NicRule(DeviceRule, frozen=True):
    physnet: Name | None = None
    egress_kbps: Positive | None = None
    ingress_kbps: Positive | None = None


class GpuRule(DeviceRule, frozen=True):
    model: Name | None = None
    vgpu_type: Name | None = None
    max_instances: Positive | None = None


class PassthroughRule(DeviceRule, frozen=True):
    resource_class: str = "PCI_DEVICE"
    one_time_use: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check_class("resource_class", self.resource_class)
        if is_counted_per_node(self.resource_class) or self.resource_class == "DISK_GB":
            raise ValueError(
                f"resource_class: expected a class of device, not {self.resource_class}"
            )


class TopologyConfig(Section, frozen=True):
    rack: Name | None = None
    zone: Name | None = None
    power: Name | None = None


class LibvirtConfig(Section, frozen=True):
    enabled: bool = True
    uri: Name | None = None
    timeout: Duration = "15s"

    def __post_init__(self) -> None:
        _check_duration("timeout", self.timeout, "100ms", "1h")


class AgentLaunchConfig(Section, frozen=True):
    enabled: bool = False
    directory: Name | None = None
    virt_type: Literal["auto", "kvm", "qemu"] = "auto"
    parallel_builds: Annotated[int, Meta(ge=1, le=256)] = 4
    max_image_gb: Annotated[float, Meta(gt=0, le=1e6)] = 100
    download_timeout: Duration = "1h"
    volume_protocols: tuple[Name, ...] = ()
    shares: Annotated[dict[Name, Name], Meta(max_length=1024)] = {}
    storage_ip: Name | None = None

    def __post_init__(self) -> None:
        if self.directory and not self.directory.startswith("/"):
            raise ValueError(f"directory: expected an absolute path, got {self.directory!r}")
        _check_duration("download_timeout", self.download_timeout, "100ms", "1d")
        force_setattr(self, "shares", {k: path.strip() for k, path in self.shares.items()})
        force_setattr(self, "storage_ip", self.storage_ip and self.storage_ip.strip())
        for share, path in self.shares.items():
            if not path.startswith("/"):
                raise ValueError(f"shares: expected an absolute path for {share!r}, got {path!r}")
        if self.storage_ip:
            _parsed("storage_ip", ipaddress.ip_address, self.storage_ip)
        for name in self.volume_protocols:
            if loose(name) not in _PROTOCOLS:
                raise ValueError(
                    f"volume_protocols: expected rbd or iscsi, got {name!r}; NFS takes `shares`"
                )

    @property
    def protocols(self) -> list[str]:
        named = (_PROTOCOLS[loose(each)] for each in self.volume_protocols)
        return [*dict.fromkeys(named), *(["share"] if self.shares else [])]


class MigrationConfig(Section, frozen=True):
    uri: Name
    address: Name | None = None
    tls: bool | None = None
    bandwidth_mb: Count = 0

    def __post_init__(self) -> None:
        uri = _parsed("uri", urlsplit, self.uri)
        if uri.scheme.partition("+")[0] != "qemu" or not (uri.hostname or uri.query):
            raise ValueError(
                "uri: expected one by which other hosts reach this one, such as "
                f"qemu+tls://hv1.example/system, got {self.uri!r}"
            )
        if self.address and _parsed("address", ipaddress.ip_address, self.address).is_unspecified:
            raise ValueError(f"address: expected one that others can reach, got {self.address!r}")

    @property
    def encrypts(self) -> bool:
        """libvirt's own default for a remote URI is TLS."""
        uri = urlsplit(self.uri)
        is_tls = uri.scheme == "qemu+tls" or (uri.scheme == "qemu" and bool(uri.hostname))
        return is_tls if self.tls is None else self.tls


class AdoptedConfig(Section, frozen=True):
    """What Moorage may do to the guests that it did not build."""

    power: bool = False
    console: bool = False
    migrate: bool = False


class AgentConfig(Section, frozen=True):
    name: str | None = None
    layout: TreeLayout = "numa"
    witness: bool = False
    interval: Duration = "60s"
    count_shut_off: Literal["all", "disks"] = "all"
    traits: tuple[str, ...] = ()
    topology: TopologyConfig = TopologyConfig()
    libvirt: LibvirtConfig = LibvirtConfig()
    launch: AgentLaunchConfig = AgentLaunchConfig()
    migration: MigrationConfig | None = None
    adopted: AdoptedConfig = AdoptedConfig()
    cpu: CpuConfig = CpuConfig()
    memory: MemoryConfig = MemoryConfig()
    storage: StorageConfig = StorageConfig()
    inventory: dict[str, InventoryConfig] = field(default_factory=dict)
    providers: dict[str, ProviderConfig] = field(default_factory=dict)
    devices: DevicesConfig = DevicesConfig()
    nic: tuple[NicRule, ...] = ()
    gpu: tuple[GpuRule, ...] = ()
    passthrough: tuple[PassthroughRule, ...] = ()

    def __post_init__(self) -> None:
        if self.name is not None:
            _parsed("name", host_name, self.name)
        _check_duration("interval", self.interval, "100ms", "1d")
        if self.launch.enabled and self.witness:
            raise ValueError("launch.enabled: expected false, as a witness leaves its host to Nova")
        if self.adopted != AdoptedConfig() and self.witness:
            raise ValueError("adopted: expected nothing, as a witness leaves its host to Nova")
        if self.count_shut_off != "all" and self.witness:
            raise ValueError('count_shut_off: expected "all", as a witness leaves its host to Nova')
        if self.migration and not (self.launch.enabled or self.adopted.migrate):
            raise ValueError("migration: expected launch.enabled or adopted.migrate too")
        if self.adopted.migrate and not self.migration:
            raise ValueError("adopted.migrate: expected [migration] too, with this host's uri")
        check_traits("traits", self.traits)
        for name, settings in self.inventory.items():
            check_class("inventory", name)
            if settings.total and (is_counted_per_node(name) or _COUNTED_PER_DEVICE.match(name)):
                raise ValueError(f"inventory.{name}.total: expected none, as {name} is discovered")
        keys = Counter(_parsed("providers", provider_key, key) for key in self.providers)
        if twice := [key for key, times in keys.items() if times > 1]:
            raise ValueError(f"providers: expected {twice[0]} once, got two spellings of it")

    @property
    def by_provider(self) -> dict[str, ProviderConfig]:
        """`providers`, by each key as the tree spells it."""
        return {provider_key(key): each for key, each in self.providers.items()}
