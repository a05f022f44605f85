"""Findings, and the brakes on their repairs. Nothing here depends on where the evidence is from."""

import hashlib
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from datetime import UTC, datetime

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from moorage_common.wire.heal import HealAction, Outcome, Standing
from moorage_reconciler.model.consumer import Consumer
from moorage_reconciler.model.errors import Invalid
from moorage_reconciler.model.fleet import FleetView
from moorage_reconciler.model.healing import ACCEPTANCES, HOLDS, Acceptance, Hold
from moorage_reconciler.model.journal import JournalEntry
from moorage_reconciler.model.plan import ConsumerEdit, Plan, PortEdit
from moorage_reconciler.model.provider import Provider

SMALLEST_RELEASE_CAP = 5
MOST_FINDINGS = 50_000


class Finding(Struct, frozen=True, gc=False):
    kind: str
    reason: str
    """The evidence, in a sentence."""
    consumer: str | None = None
    action: HealAction = "none"
    plan: Plan = Plan()
    """The repair, if there is one to make."""
    standing: Standing = "drift"
    """What it means for as long as it is not repaired."""
    hosts: dict[str, str] = {}
    """Names by ID."""
    guest: str | None = None
    outcome: Outcome = "left"
    facts: object = None
    """What makes it this finding and no other, where `reason` also says what passes."""
    id: str | None = None
    accepted: bool = False

    def kept(self, why: str) -> "Finding":
        """The same drift, with its repair held back."""
        reason = f"{self.reason}; kept because {why}"
        return replace(self, action="keep", plan=Plan(), reason=reason, outcome="left")

    @property
    def repair_id(self) -> str | None:
        """The same for as long as the repair makes the same changes."""
        edits = [
            (each.uuid, [side and sorted(side.allocations) for side in (each.before, each.after)])
            for each in self.plan.consumers
        ]
        return hashlib.sha256(msgspec.json.encode(edits)).hexdigest()[:16] if edits else None

    def done(self) -> "Finding":
        return replace(self, outcome="done", standing="ok")

    def refused(self, why: object) -> "Finding":
        return replace(self, outcome="refused", reason=f"{self.reason}; refused because {why}")

    def journalled(self, at: float, run: str, who: str, applied: Plan) -> JournalEntry:
        entry = JournalEntry(at, run, self.action, who, self.reason, applied, self.hosts)
        return replace(entry, guest_name=self.guest)


def kinds_meant(typed: Iterable[str], known: Collection[str]) -> frozenset[str]:
    """The kinds of finding in a filter, which may list them with commas. None means all."""
    kinds = [kind.strip().lower().replace("-", "_") for each in typed for kind in each.split(",")]
    for kind in kinds:
        if kind not in known:
            raise Invalid(f"{kind!r} is not a kind of finding; expected {', '.join(known)}")
    return frozenset(kinds or known)


def repair(
    finding: Finding, action: HealAction, *edits: ConsumerEdit, ports: tuple[PortEdit, ...] = ()
) -> Finding:
    """The finding with a repair, whose edits are made together."""
    return replace(
        finding, action=action, plan=Plan(consumers=edits, ports=ports), outcome="planned"
    )


def same_claim(one: Consumer | None, other: Consumer | None) -> bool:
    """Whether owner and amounts agree, whatever the generations and times."""
    if one is None or other is None:
        return one is other
    same_owner = (one.project, one.user, one.type) == (other.project, other.user, other.type)
    return same_owner and sorted(one.allocations) == sorted(other.allocations)


def braked(finding: Finding, fleet: FleetView, switched_off: Collection[str]) -> Finding:
    """No repair is made to a consumer on hold, or of a kind that is switched off."""
    if why := why_held(finding.plan, fleet):
        return finding.kept(why)
    if finding.plan and finding.kind in switched_off:
        return finding.kept(f"heal.apply.{finding.kind} is switched off")
    return finding


def with_acceptance(finding: Finding, fleet: FleetView, now: float) -> Finding:
    """With its ID. If an operator has accepted just this, it has no repair and is no trouble."""
    if finding.standing == "ok":
        return finding
    facts = finding.reason if finding.facts is None else finding.facts
    same = msgspec.json.encode((finding.kind, finding.consumer, sorted(finding.hosts), facts))
    finding = replace(finding, id=(id := hashlib.sha256(same).hexdigest()[:12]))
    if (acceptance := fleet.get(ACCEPTANCES, id)) is None or acceptance.until <= now:
        return finding
    why = describe_acceptance(acceptance)
    noted = replace(finding, reason=f"{finding.reason}; {why}")
    return replace(finding.kept(why) if finding.plan else noted, standing="ok", accepted=True)


def describe_acceptance(acceptance: Acceptance) -> str:
    until = datetime.fromtimestamp(acceptance.until, UTC)
    return f"{acceptance.who} accepted it until {until:%Y-%m-%dT%H:%M:%SZ}: {acceptance.reason}"


def why_held(plan: Plan, fleet: FleetView) -> str | None:
    for edit in plan.consumers:
        if hold := fleet.get(HOLDS, edit.uuid):
            return describe_hold(hold)
    return None


def describe_hold(hold: Hold) -> str:
    return f"it is on hold since {hold.who} undid run {hold.run}; see `moorage holds`"


class HeldFindings:
    """Of each sort it holds only so many, and counts the rest, which are left to a later run."""

    def __init__(self) -> None:
        self.held: list[Finding] = []
        self._counts: Counter[tuple[str, HealAction, Standing]] = Counter()

    def add(self, finding: Finding) -> None:
        self._counts[sort := (finding.kind, finding.action, finding.standing)] += 1
        if self._counts[sort] <= MOST_FINDINGS:
            self.held.append(finding)

    def releases_left_out(self) -> int:
        return sum(n for (_, action, _), n in self._left_out() if action == "release")

    def summaries(self) -> list[Finding]:
        """One for each sort that is not all held, so that the run's standing is true."""
        then = f"a run takes {MOST_FINDINGS:,} at most; run again, or give --host"
        return [
            Finding(kind, f"{n:,} more guests are like this, and {then}", standing=standing)
            for (kind, _, standing), n in self._left_out()
        ]

    def _left_out(self) -> list[tuple[tuple[str, HealAction, Standing], int]]:
        return [(sort, n - MOST_FINDINGS) for sort, n in self._counts.items() if n > MOST_FINDINGS]


def cap_releases(
    findings: Sequence[Finding], cap: int | None, consumers: int, left_out: int = 0
) -> tuple[list[Finding], list[str]]:
    """So many orphans at once suggest bad evidence, so keep them all. Also returns how to go on."""
    cap = max(SMALLEST_RELEASE_CAP, consumers // 10) if cap is None else cap
    releases = left_out + sum(finding.action == "release" for finding in findings)
    if releases <= cap:
        return list(findings), []
    why = f"the run would release {releases}, above the cap of {cap} (see --max-releases)"
    note = (
        f"Releasing {releases} at once is above the cap of {cap}, so nothing is released. "
        f"If those guests are really gone, run again with --apply --max-releases {releases}."
    )
    return [each.kept(why) if each.action == "release" else each for each in findings], [note]


ProviderLookup = Callable[[str], Provider | None]
