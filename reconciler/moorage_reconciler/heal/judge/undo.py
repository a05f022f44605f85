"""Reversing a heal run as a new plan, against the books as they are today."""

from collections import Counter
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from moorage_reconciler.heal.findings import Finding, ProviderLookup, repair, same_claim
from moorage_reconciler.model.consumer import Consumer
from moorage_reconciler.model.errors import Invalid
from moorage_reconciler.model.fleet import Steps
from moorage_reconciler.model.journal import JournalEntry
from moorage_reconciler.model.plan import ConsumerEdit, usage_shifts
from moorage_reconciler.usage.packing import Pair

ConsumerLookup = Callable[[str], Consumer | None]

REPAIRS = frozenset(["release", "adopt", "move", "resize", "rewrite", "trim"])


def plan_undo(
    entries: Sequence[JournalEntry], consumer: ConsumerLookup, provider: ProviderLookup
) -> Steps[list[list[Finding]]]:
    """A finding for each entry of one run, given newest first.

    They come in groups, to be written in order and each in one write. A group has several only
    when they trade places, so that none fits alone. Nobody else is ever moved to make room.
    """
    for entry in entries:
        if entry.action not in REPAIRS:
            raise Invalid(f"run {entry.run} is a {entry.action}; only a heal run can be undone")
    waiting: list[Finding] = []
    left: list[Finding] = []
    for entry in entries:
        finding = _reversal(entry, consumer, provider)
        (waiting if finding.plan else left).append(finding)
        yield
    groups = yield from _in_fitting_order(waiting, provider)
    return groups + [[finding] for finding in left]


def why_no_room(group: Sequence[Finding], provider: ProviderLookup) -> str | None:
    """For checking a group again at the moment of its write."""
    return next(iter(_shortages(_shifts(group), Counter(), provider).values()), None)


def _reversal(entry: JournalEntry, consumer: ConsumerLookup, provider: ProviderLookup) -> Finding:
    edits = entry.plan.consumers
    subject = f"the {entry.action} of run {entry.run}"
    as_before = all(same_claim(consumer(edit.uuid), edit.before) for edit in edits)
    reason = f"reverses {subject}"
    finding = Finding("undo", reason, edits[0].uuid, hosts=entry.hosts, guest=entry.guest_name)
    if as_before and not entry.plan.ports:
        return replace(finding, reason=f"it is already as it was before {subject}", standing="ok")
    for edit in () if as_before else edits:
        if why := _why_overtaken(edit, consumer(edit.uuid)) or _why_homeless(edit, provider):
            return _unrestored(finding, why)
    restored = (ConsumerEdit(each.uuid, consumer(each.uuid), each.before) for each in edits)
    ports = tuple(each.inverse() for each in entry.plan.ports)
    return repair(finding, "restore", *restored, ports=ports)


def _why_overtaken(edit: ConsumerEdit, current: Consumer | None) -> str | None:
    if same_claim(current, edit.after):
        return None
    if current is None:
        return "it has been released since"
    return "it has been claimed anew since" if edit.after is None else "it has changed since"


def _why_homeless(edit: ConsumerEdit, provider: ProviderLookup) -> str | None:
    for row in edit.before.allocations if edit.before else ():
        found = provider(row.provider)
        if found is None:
            return f"provider {row.provider} no longer exists"
        if row.resource_class not in found.inventories:
            return f"{found.name} no longer has {row.resource_class}"
    return None


def _in_fitting_order(
    waiting: list[Finding], provider: ProviderLookup
) -> Steps[list[list[Finding]]]:
    restored: Counter[Pair] = Counter()
    groups: list[list[Finding]] = []
    while True:
        stuck: list[Finding] = []
        for finding in waiting:
            shifts = _shifts([finding])
            if _shortages(shifts, restored, provider):
                stuck.append(finding)
            else:
                restored.update(shifts)
                groups.append([finding])
            yield
        if len(stuck) == len(waiting):
            return groups + (yield from _together(stuck, restored, provider))
        waiting = stuck


def _together(
    stuck: list[Finding], restored: Counter[Pair], provider: ProviderLookup
) -> Steps[list[list[Finding]]]:
    """Give up on those that lack room even when all move at once. The rest are one group."""
    failed: list[list[Finding]] = []
    while short := _shortages(_shifts(stuck), restored, provider):
        rest: list[Finding] = []
        for finding in stuck:
            wanted = (key for key, amount in _shifts([finding]).items() if amount > 0)
            if why := next((short[key] for key in wanted if key in short), None):
                failed.append([_unrestored(finding, why)])
            else:
                rest.append(finding)
            yield
        stuck = rest
    return [stuck, *failed] if stuck else failed


def _shifts(findings: Sequence[Finding]) -> Counter[Pair]:
    return usage_shifts(edit for finding in findings for edit in finding.plan.consumers)


def _shortages(
    shifts: Counter[Pair], restored: Counter[Pair], provider: ProviderLookup
) -> dict[Pair, str]:
    short = {}
    for (uuid, name), amount in shifts.items():
        found = provider(uuid)
        if found and amount > (free := max(0, found.unclaimed(name) - restored[uuid, name])):
            short[uuid, name] = f"{found.name} has only {free} {name} free, and no one is evicted"
    return short


def _unrestored(finding: Finding, why: str) -> Finding:
    reason = f"cannot be restored: {why}"
    return Finding(
        "undo", reason, finding.consumer, "keep", hosts=finding.hosts, guest=finding.guest
    )
