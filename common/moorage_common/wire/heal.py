"""Heal runs, undo and holds, as they cross `/v1` and as `--json` prints them."""

from typing import Annotated, Literal

from msgspec import UNSET, Meta, UnsetType

from moorage_common.wire.base import Count, Input, Name, Wire

HealAction = Literal[
    "release", "adopt", "move", "resize", "rewrite", "trim", "restore", "keep", "none"
]
"""What a run does about a finding. `keep` is a repair held back; `none` is a report."""

Outcome = Literal["planned", "done", "refused", "left"]

Standing = Literal["ok", "drift", "incomplete"]
"""Whether the books are known to be right, known to be wrong, or cannot be checked."""

EXIT_STATUS: dict[Standing, int] = {"ok": 0, "drift": 3, "incomplete": 4}

MOST_NAMED_REPAIRS = 50_000
Repairs = Annotated[tuple[Name, ...], Meta(max_length=MOST_NAMED_REPAIRS)] | UnsetType
"""Make only these, each named by a preview's `repair`. One that has changed since is not made."""


class HealRequest(Input, frozen=True):
    apply: bool = False
    grace_seconds: Annotated[float, Meta(ge=0)] | None = None
    max_releases: Count | None = None
    host: Name | None = None
    consumer: Name | None = None
    kinds: tuple[Name, ...] = ()
    """Only findings of these kinds, and gaps in the evidence. Empty means all."""
    repairs: Repairs = UNSET


class UndoRequest(Input, frozen=True):
    apply: bool = False
    repairs: Repairs = UNSET


class RowChange(Wire, frozen=True):
    provider: str
    """Its name, or its UUID once it is gone."""
    resource_class: str
    before: int
    after: int


class ReportedFinding(Wire, frozen=True):
    kind: str
    consumer: str | None
    action: HealAction
    reason: str
    outcome: Outcome
    standing: Standing
    """As the run left it."""
    guest: str | None = None
    hosts: tuple[str, ...] = ()
    changes: tuple[RowChange, ...] = ()
    id: str | None = None
    """Of one that can be accepted. It is the same for as long as the finding is."""
    accepted: bool = False
    repair: str | None = None
    """Stands for exactly these changes to this claim."""


class HealReport(Wire, frozen=True):
    run: str
    applied: bool
    standing: Standing
    """The worst among the findings."""
    hosts: int
    consumers: int
    """How many of each were looked at."""
    findings: tuple[ReportedFinding, ...]
    notes: tuple[str, ...] = ()
    """What the operator should know or do next."""


class HealProgress(Wire, frozen=True):
    phase: Literal["idle", "checking", "repairing"] = "idle"
    done: int = 0
    total: int = 0


class ShownHold(Wire, frozen=True):
    consumer: str
    run: str
    """The heal run that was undone."""
    who: str
    since: str
    name: str | None = None
    """The guest's, if it is known."""


class HoldList(Wire, frozen=True):
    holds: tuple[ShownHold, ...]


class LiftHolds(Input, frozen=True):
    """Those of these consumers and of this run, or all."""

    consumers: tuple[Name, ...] = ()
    run: Name | None = None
    all: bool = False
