"""`/v1/attention`, which says what needs an operator, and `/v1/guests/{guest}`."""

from typing import Annotated

from msgspec import Meta

from moorage_common.wire.base import Input, Name, Uuid, Wire
from moorage_common.wire.plans import AmountsByProvider


class AttentionQuery(Input, frozen=True):
    host: Name | None = None
    guest: Uuid | None = None
    limit: Annotated[int, Meta(ge=0, le=1000)] = 10
    """Of the concerns of each kind."""
    by_host: bool = False
    """Also give the hosts that have drift, a hold or a violated group."""
    again: bool = False
    """Look now, even if a large fleet's last answers are not yet due to be renewed."""


class Concern(Wire, frozen=True, omit_defaults=True):
    name: str
    """Of the host, rack, guest, group or plan."""
    text: str
    hosts: tuple[str, ...] = ()
    guests: tuple[str, ...] = ()
    """By UUID."""
    id: str | None = None
    """Of the group or the plan, or of the run that a hold is from."""


class Concerns(Wire, frozen=True):
    kind: str
    total: int | None
    """None until it has been worked out."""
    first: tuple[Concern, ...] = ()
    age_seconds: float = 0.0


class Attention(Wire, frozen=True):
    concerns: tuple[Concerns, ...]
    hosts: int | None
    usage: dict[str, tuple[int, int]]
    """What the fleet uses and its capacity, by class."""
    by_host: dict[str, list[str]]


class GuestDetails(Wire, frozen=True):
    """An instance or, for an administrator, any claim or domain."""

    id: str
    name: str | None
    project: str | None
    """If it is an instance."""
    actions: tuple[str, ...]
    """What the caller's policy allows on the instance."""
    hosts: tuple[str, ...] = ()
    """Those with its claim or its domain. This and the fields below are for administrators."""
    allocations: AmountsByProvider = {}
    domains: dict[str, str] = {}
    """The state of its domain, by the name of each host that lists one."""
