"""`/v1/find`: guests, hosts, groups, devices, racks and zones, by a part of a name or address."""

from typing import Annotated, Literal

from msgspec import Meta

from moorage_common.wire.base import Input, Name, Wire

MatchKind = Literal["host", "guest", "group", "device", "rack", "zone"]
MatchField = Literal["name", "uuid", "ip", "mac", "pci", "mdev", "model"]


class FindQuery(Input, frozen=True):
    text: Name
    kind: MatchKind | None = None
    limit: Annotated[int, Meta(ge=1, le=200)] = 20


class Match(Wire, frozen=True, omit_defaults=True):
    kind: MatchKind
    id: str
    """Its UUID. A device's is its provider's, and so is that of a host without an agent. A rack or
    a zone has only its name."""
    name: str
    by: MatchField
    value: str
    """The name, UUID or address that the text is a part of."""
    exact: bool = False
    """The text is all of `value`."""
    project: str | None = None
    """Of a group, or of a guest that is an instance. Other guests are only domains or claims."""
    host: str | None = None
    """Where a guest or a device is. For administrators only."""


class Matches(Wire, frozen=True):
    matches: tuple[Match, ...]
    """Best first."""
    more: bool
    """Whether the limit left some out."""
