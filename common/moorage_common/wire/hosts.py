"""Hosts and provider trees, as operators see and change them."""

from typing import Annotated, Literal

from msgspec import UNSET, Meta, UnsetType

from moorage_common.wire.base import Input, Name, Sentence, Uuid, Wire
from moorage_common.wire.domain import Domain, DomainState
from moorage_common.wire.plans import AmountsByProvider, InventoryView, PlanView
from moorage_common.wire.tree import Drive, HostTree, Source, Topology, TreeLayout

Freshness = Literal["fresh", "silent", "unheard"]
"""`unheard` is a host that has not reported since the reconciler started."""

WithheldBy = Literal["operator", "one_time_use", "agent"]

DeviceName = Annotated[str, Meta(min_length=1, max_length=255)]
"""A PCI address, an mdev UUID, or the name of a device's provider."""


class Usage(Wire, frozen=True):
    used: int
    capacity: int
    """What it would offer if it were neither disabled nor vanished."""


class WithheldView(Wire, frozen=True):
    device: str
    """A PCI address or an mdev UUID."""
    provider: str | None
    """By name. None if the host no longer reports the device."""
    whole: bool
    """Whether it is all of that provider, and not one of its VFs or vGPUs."""
    by: WithheldBy
    reason: str
    held_by: tuple[str, ...] = ()
    """The guests that still have it."""
    names: dict[str, str] = {}
    """Of those guests, by UUID."""


class HostView(Wire, frozen=True):
    id: str
    name: str
    root: str
    layout: TreeLayout
    freshness: Freshness
    seconds_since_report: float | None
    disabled: bool
    disabled_reason: str | None
    topology: Topology
    overrides: Topology
    pool: str | None
    usage: dict[str, Usage]
    traits: tuple[str, ...]
    """The root's."""
    guests: int | None
    """None while they are unknown."""
    blocked: str | None
    vanished: tuple[str, ...]
    """The providers with hardware that is gone but still allocated."""
    over_capacity: tuple[str, ...]
    incomplete: dict[Source, tuple[str, ...]]
    notes: tuple[str, ...]
    machine: str | None
    agent_version: str | None
    cannot_build: str | None = None
    """Why it builds no guests, though it is set to."""
    unbuildable: dict[str, str] = {}
    """The devices that no guest is built on, with why, by provider name."""
    withheld: tuple[WithheldView, ...] = ()
    unbooked: dict[str, int] = {}
    """What its domains use or block beyond their claims, by class. It is not free."""
    builds: bool | None = None
    """Whether it is set to build guests, and can. An older reconciler does not say."""
    devices: dict[str, Usage] = {}
    """Its whole `gpus`, its `vgpus` and its NICs' `vfs`. What is unbooked counts as used."""


class ClashView(Wire, frozen=True):
    kind: Literal["name", "clone"]
    id: str
    """The refused agent's. So are `name` and `machine`."""
    name: str
    machine: str | None
    host_id: str | None
    """The host that it clashes with, unless that is a provider without an agent."""
    host_name: str | None
    message: str


class HostList(Wire, frozen=True):
    hosts: tuple[HostView, ...]
    clashes: tuple[ClashView, ...]


class ProviderView(Wire, frozen=True):
    uuid: str
    name: str
    parent: str | None
    """By name."""
    generation: int
    inventories: dict[str, InventoryView]
    usage: dict[str, Usage]
    traits: tuple[str, ...]
    aggregates: tuple[str, ...]
    vanished: tuple[str, ...]
    """The classes that are no longer reported, but still allocated."""
    unbooked: dict[str, int] = {}
    """What domains use or block here beyond their claims, by class."""
    drive: Drive | None = None


class GuestView(Wire, frozen=True):
    """A consumer of the tree, a domain on the host, or as it should be, both."""

    uuid: str
    name: str | None
    state: DomainState | Literal["unreadable"] | None
    """None if no such domain is known."""
    allocations: AmountsByProvider


class TreeView(Wire, frozen=True):
    name: str
    host: HostView | None
    """None if no agent manages it."""
    providers: tuple[ProviderView, ...]
    """Depth first."""
    guests: tuple[GuestView, ...]
    clashes: tuple[ClashView, ...]


class TreePage(Wire, frozen=True):
    trees: tuple[TreeView, ...]
    next: str | None
    """The `after` of the following page."""


class TreeQuery(Input, frozen=True):
    host: Name | None = None
    after: Name | None = None
    limit: Annotated[int, Meta(ge=1, le=1000)] = 200


class HostChange(Input, frozen=True):
    """What is left out stays. A null level goes back to what the agent declares."""

    disabled: bool | UnsetType = UNSET
    disabled_reason: Name | None = None
    rack: Name | UnsetType | None = UNSET
    zone: Name | UnsetType | None = UNSET
    power: Name | UnsetType | None = UNSET


class Withhold(Input, frozen=True):
    device: DeviceName
    reason: Name


class GiveBack(Input, frozen=True):
    device: DeviceName
    wiped: bool = False
    """Needed for a one-time-use device that a guest has held."""


class DeviceChange(Wire, frozen=True):
    device: str
    """Its PCI address or mdev UUID."""
    changed: bool
    host: HostView


class Newcomer(Input, frozen=True):
    newcomer: Name | None = None
    """The refused agent's ID, name or machine. Needed only if there are several."""


class Retire(Input, frozen=True):
    apply: bool = False


class Retirement(Wire, frozen=True):
    host: HostView
    applied: bool
    plan: PlanView


class ReshapeQuestion(Wire, frozen=True):
    """`moorage-agent discover --json` prints one."""

    tree: HostTree
    incomplete: dict[Source, tuple[Sentence, ...]] = {}
    domains: tuple[Domain, ...] = ()
    """Used for the guests that the host's own agent has not described."""


class ReshapePreview(Wire, frozen=True):
    host_id: Uuid
    name: str
    blocked: str | None
    incomplete: dict[Source, tuple[str, ...]]
    notes: tuple[str, ...]
    over_capacity: tuple[str, ...]
    plan: PlanView
