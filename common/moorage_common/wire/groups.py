"""`/v1/projects/{project}/compute/placement-groups`."""

from datetime import datetime
from typing import Annotated, Literal

from msgspec import UNSET, Meta, UnsetType

from moorage_common.wire.base import Input, Wire

MOST_TAGS = 50
TAG_KEY_BYTES = 128
TAG_VALUE_BYTES = 256

Strategy = Literal["spread", "cluster"]
Level = Literal["host", "rack", "az"]
Satisfaction = Literal["strict", "best-effort"]
FailureDomain = Literal["host", "rack", "power", "zone"]

GroupName = Annotated[str, Meta(min_length=1, max_length=255)]
DisplayName = Annotated[str, Meta(max_length=1000)]
Tags = Annotated[
    dict[str, str],
    Meta(
        description=f"At most {MOST_TAGS}. Keys are 1 to {TAG_KEY_BYTES} bytes of UTF-8 with no "
        f"white space at the ends, and values at most {TAG_VALUE_BYTES} bytes."
    ),
]


class NewGroup(Input, frozen=True):
    name: GroupName
    display_name: DisplayName | None = None
    strategy: Strategy = "spread"
    level: Level = "host"
    satisfaction: Satisfaction = "strict"
    adopt_instance_ids: Annotated[tuple[str, ...], Meta(max_length=1000)] = ()
    tags: Tags = {}


class GroupPatch(Input, frozen=True):
    display_name: DisplayName | UnsetType | None = UNSET
    tags: Tags | UnsetType = UNSET
    """Replaces all of them."""


class Exposure(Wire, frozen=True):
    failure_domain: FailureDomain
    expressible: bool
    """Whether this fleet can tell two of these apart at all."""
    message: str


class Guarantee(Wire, frozen=True):
    level: Literal["host", "rack"]
    """The level in effect."""
    degraded: bool
    message: str
    protects_against: tuple[FailureDomain, ...]
    does_not_protect_against: tuple[Exposure, ...]


class Violation(Wire, frozen=True, omit_defaults=True):
    violated: bool
    message: str
    collocations: tuple[tuple[str, ...], ...] = ()
    """Sets of instance IDs."""


class GroupView(Wire, frozen=True, omit_defaults=True):
    id: str
    name: str
    display_name: str | None
    project: str
    strategy: Strategy
    level: Level
    satisfaction: Satisfaction
    tags: dict[str, str]
    members: tuple[str, ...]
    created_at: datetime
    guarantee: Guarantee | UnsetType = UNSET
    """Absent when the topology cannot be read."""
    violation: Violation | UnsetType = UNSET
    """Absent when the members cannot be read."""


class GroupList(Wire, frozen=True):
    placement_groups: tuple[GroupView, ...]
    next: str | None
    """The `marker` of the next page."""


class GroupPage(Input, frozen=True):
    limit: Annotated[int, Meta(ge=1, le=1000)] = 1000
    marker: str = ""
