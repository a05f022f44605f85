"""`/v1/devices`: the fleet's GPUs and other cards, and who holds them."""

from typing import Annotated, Literal

from msgspec import Meta

from moorage_common.wire.base import Input, Name, Wire
from moorage_common.wire.hosts import Usage

DeviceKind = Literal["gpu", "nic", "other"]
CardState = Literal["free", "partly_used", "used", "withheld", "unavailable", "unknown"]


class DeviceQuery(Input, frozen=True):
    kind: Literal["gpu", "nic", "other", "all"] = "gpu"
    host: Name | None = None
    state: CardState | None = None
    limit: Annotated[int, Meta(ge=1, le=1000)] = 200
    after: Annotated[str, Meta(pattern=r"^[0-9]{1,6}/.", max_length=262)] | None = None
    """The `next` of the page before."""


class Holder(Wire, frozen=True, omit_defaults=True):
    uuid: str
    name: str | None = None
    project: str | None = None
    """If it is an instance."""
    parts: tuple[str, ...] = ()
    """The PCI addresses and mdev UUIDs of this card that its domain has."""
    claimed: int = 0
    """How many of the card's units its claim counts."""


class DeviceView(Wire, frozen=True, omit_defaults=True):
    host: str
    provider: str
    """By name."""
    kind: DeviceKind
    state: CardState
    usage: dict[str, Usage]
    """By class, bandwidth aside."""
    free: int
    """How many of its units a new guest can have: the card, or its VFs or vGPUs."""
    holders: tuple[Holder, ...]
    address: str | None = None
    """None if no agent manages its host."""
    model: str | None = None
    """Such as `NVIDIA_A100`, or else its PCI IDs."""
    numa_node: int | None = None
    reason: str | None = None
    """Why it, or a part of it, is withheld, unavailable or unknown."""


class DevicePage(Wire, frozen=True):
    devices: tuple[DeviceView, ...]
    """By host, and then by address."""
    next: str | None
