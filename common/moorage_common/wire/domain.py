"""A libvirt domain, reduced to what decides its allocation."""

from typing import Literal

from moorage_common.wire.base import Count, Name, Positive, Sentence, Uuid, Wire
from moorage_common.wire.migration import GuestProfile

DomainState = Literal["running", "paused", "suspended", "crashed", "shutoff"]


class MemoryRange(Wire, frozen=True, omit_defaults=True, gc=False):
    """Guest memory with one backing and one binding: a guest NUMA cell, or all of it."""

    size_mb: Positive
    page_size_kib: Positive | None = None
    """The hugepage size behind it. None means ordinary pages."""
    nodes: tuple[Count, ...] = ()
    """The host NUMA nodes it is bound to. Empty means any."""


class Domain(Wire, frozen=True, omit_defaults=True, gc=False):
    uuid: Uuid
    name: Name
    state: DomainState
    vcpus: Positive
    memory: tuple[MemoryRange, ...]
    pinning: tuple[tuple[Count, ...], ...] = ()
    """For each vCPU, the host CPUs it may run on (empty: any). Empty if none is pinned."""
    emulator_cpus: tuple[Count, ...] = ()
    disk_gb: Count | None = None
    """Its disks in the host's guest storage, local or shared. None if a size is unknown."""
    pci_devices: tuple[Name, ...] = ()
    """Host PCI addresses, from hostdevs and hostdev interfaces alike."""
    mdevs: tuple[Uuid, ...] = ()
    migration: Literal["incoming", "outgoing"] | None = None
    persistent: bool = True
    project: Name | None = None
    user: Name | None = None
    ours: bool | None = None
    """Whether Moorage built it, so that a delete destroys it. An older agent does not say."""
    io_cpus: tuple[tuple[Count, ...], ...] = ()
    """For each pinned I/O thread, the host CPUs it may run on."""
    shared_functions: tuple[Name, ...] = ()
    """PCI functions that it uses through the host's driver, such as a PF's interface or a
    drive's partition. It is not charged for them, but nobody can be given them whole.
    """
    uncounted: tuple[Sentence, ...] = ()
    """What it holds that could not be counted."""
    next_boot: "Domain | None" = None
    """Its saved definition, if that holds other CPUs, memory or devices than the running one.

    `disk_gb` and `uncounted` above cover both.
    """
    other_devices: tuple[Name, ...] = ()
    """What no provider offers and only one guest can have, such as `interface eno2`."""
    uncounted_hugepages: bool = False
    """Whether what is `uncounted` may be hugepages, so that none is known to be free."""


class DomainList(Wire, frozen=True, omit_defaults=True, gc=False):
    domains: tuple[Domain, ...] = ()
    """Sorted by UUID, shut-off domains included."""
    unreadable: tuple[Uuid, ...] = ()
    """Domains that exist but could not be described."""
    libvirt: Name | None = None
    """Which libvirt listed them. Another value is another set of domains."""
    profiles: tuple[GuestProfile, ...] = ()
    """Only from a host that lets guests move."""
