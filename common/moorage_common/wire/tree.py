"""The provider tree that an agent wants its host to have.

Every provider, inventory and trait names the source it was read from. While a source is
incomplete the reconciler keeps what that source last gave it.
"""

from typing import Annotated, Literal

from msgspec import Meta

from moorage_common.wire.base import MAX_AMOUNT, Count, Name, Positive, Sentence, Symbol, Uuid, Wire
from moorage_common.wire.migration import MigrationSupport

Source = Literal["config", "cpu", "memory", "pci", "storage", "capabilities", "domains", "disks"]
ProviderKind = Literal["root", "numa", "pf", "gpu", "pci"]
TreeLayout = Literal["numa", "flat"]

ROOT_KEY = "root"


class WantedInventory(Wire, frozen=True, omit_defaults=True):
    source: Source
    total: Positive
    reserved: Count = 0
    min_unit: Positive = 1
    max_unit: Positive = MAX_AMOUNT
    step_size: Positive = 1
    allocation_ratio: Annotated[float, Meta(gt=0, le=1e6)] = 1.0


class Drive(Wire, frozen=True, omit_defaults=True):
    """An NVMe drive, as the host last saw it."""

    size_gb: Count
    namespaces: Count
    model: Name | None = None

    def __str__(self) -> str:
        plural = "" if self.namespaces == 1 else "s"
        kind = " ".join(filter(None, ["NVMe drive", self.model]))
        return f"{kind}: {self.size_gb} GB in {self.namespaces} namespace{plural}"


class WantedProvider(Wire, frozen=True, omit_defaults=True):
    key: Name
    """`root`, or what follows the host's name: `numa0`, `pf-0000:41:00.0`."""
    kind: ProviderKind
    source: Source
    parent: Name | None = None
    inventories: dict[Symbol, WantedInventory] = {}
    traits: dict[Symbol, Source] = {}
    numa_node: Count | None = None
    """A NUMA provider's own node, or the node of a device, whatever the layout."""
    shared_cpus: tuple[Count, ...] = ()
    """The host CPUs behind this provider's VCPU."""
    dedicated_cpus: tuple[Count, ...] = ()
    """The host CPUs behind this provider's PCPU."""
    hardware: Name | None = None
    """A device's make and model. Another value at the same address is another device."""
    address: Name | None = None
    """A device's own PCI address."""
    functions: dict[Name, Symbol] = {}
    """The PCI addresses that a guest can hold, each with the class it takes one unit of."""
    mdevs: dict[Uuid, Symbol] = {}
    """The mediated devices that exist now, each with the class it takes one unit of."""
    cores: tuple[tuple[Count, ...], ...] = ()
    """Those of `dedicated_cpus` that are threads of one core. A CPU not here stands alone."""
    group_mates: dict[Name, tuple[Name, ...]] = {}
    """For each function on offer, the other functions of its IOMMU group, bridges aside."""
    withheld: dict[Name, Sentence] = {}
    """The functions and mdevs that nobody may be given, with why. `reserved` counts them."""
    cannot_build: Sentence | None = None
    """Why the agent cannot give this device to a guest, though it is listed."""
    drive: Drive | None = None


class SharedPool(Wire, frozen=True, omit_defaults=True):
    """Guest storage that several hosts mount. Hosts that give the same name share a provider."""

    name: Name
    disk_gb: WantedInventory | None = None
    """None while the pool cannot be measured."""
    traits: dict[Symbol, Source] = {}


class Topology(Wire, frozen=True, omit_defaults=True):
    rack: Name | None = None
    zone: Name | None = None
    power: Name | None = None


class HostTree(Wire, frozen=True, omit_defaults=True):
    layout: TreeLayout
    providers: Annotated[tuple[WantedProvider, ...], Meta(min_length=1, max_length=4096)]
    """Parents first, so the root leads."""
    shared_pool: SharedPool | None = None
    topology: Topology = Topology()
    notes: tuple[Sentence, ...] = ()
    """What an operator should know, such as why the layout fell back to flat."""
    launches: bool = False
    """Whether the agent is set to build guests."""
    cannot_build: Sentence | None = None
    """Why it cannot, though it is set to."""
    abilities: Annotated[tuple[Name, ...], Meta(max_length=256)] = ()
    """What else the agent can be asked to do. An older agent names nothing."""
    migration: MigrationSupport | None = None
    shut_off_disks_only: bool = False
    """Whether a shut-off guest gives up its shared CPUs and ordinary memory."""
    storage_ip: Name | None = None
    """The address from which it reaches another service's volumes."""


def provider_name(host_name: str, key: str) -> str:
    return host_name if key == ROOT_KEY else f"{host_name}-{key}"


def hugepage_class(size_kib: int) -> str:
    """The resource class that counts pages of this size: CUSTOM_HUGEPAGES_2M."""
    for unit, kib in (("G", 1024**2), ("M", 1024)):
        if size_kib % kib == 0:
            return f"CUSTOM_HUGEPAGES_{size_kib // kib}{unit}"
    return f"CUSTOM_HUGEPAGES_{size_kib}K"
