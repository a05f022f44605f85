"""The journal, as `GET /v1/journal` gives it and `moorage history --json` prints it."""

from typing import Annotated

from msgspec import Meta

from moorage_common.wire.base import Input, Name, Wire
from moorage_common.wire.plans import PlanView

MOST_ENTRIES_PER_PAGE = 1000


class HistoryQuery(Input, frozen=True):
    host: Name | None = None
    consumer: Name | None = None
    run: Name | None = None
    limit: Annotated[int, Meta(ge=1, le=MOST_ENTRIES_PER_PAGE)] = 50
    before: Annotated[int, Meta(ge=1, le=2**53)] | None = None
    """Only entries with a lower number."""


class HistoryEntry(Wire, frozen=True):
    number: int
    at: str
    run: str
    action: str
    who: str
    why: str
    hosts: tuple[str, ...]
    plan: PlanView
    guests: dict[str, str | None] = {}
    """Whom it is about: by UUID, the name if the guest is still known."""
    aggregates: dict[str, str] = {}
    """By UUID, what those in the plan stand for, such as `rack r1`, if a host is still there."""


class History(Wire, frozen=True):
    entries: tuple[HistoryEntry, ...]
    """Newest first."""
    next: int | None = None
    """The `before` of the next page, if there is one."""
