"""Findings as a report for the operator."""

from collections.abc import Iterable, Sequence

from moorage_common.wire.heal import EXIT_STATUS, HealReport, ReportedFinding, RowChange, Standing
from moorage_reconciler.heal.findings import Finding, ProviderLookup
from moorage_reconciler.model.fleet import Steps
from moorage_reconciler.model.plan import Plan
from moorage_reconciler.usage.packing import amounts_of

_FINDINGS_PER_STEP = 100


def report(
    run: str,
    findings: Sequence[Finding],
    provider: ProviderLookup,
    *,
    applied: bool,
    hosts: int = 0,
    consumers: int = 0,
    notes: Iterable[str] = (),
) -> Steps[HealReport]:
    shown: list[ReportedFinding] = []
    for start in range(0, len(findings), _FINDINGS_PER_STEP):
        shown += (_reported(f, provider) for f in findings[start : start + _FINDINGS_PER_STEP])
        yield
    standings: set[Standing] = {"ok", *(finding.standing for finding in findings)}
    worst = max(standings, key=EXIT_STATUS.__getitem__)
    return HealReport(run, applied, worst, hosts, consumers, tuple(shown), tuple(notes))


def _reported(finding: Finding, provider: ProviderLookup) -> ReportedFinding:
    return ReportedFinding(
        kind=finding.kind,
        consumer=finding.consumer,
        action=finding.action,
        reason=finding.reason,
        outcome=finding.outcome,
        standing=finding.standing,
        guest=finding.guest,
        hosts=tuple(finding.hosts.values()),
        changes=row_changes(finding.plan, provider) if finding.plan else (),
        id=finding.id,
        accepted=finding.accepted,
        repair=finding.repair_id,
    )


def row_changes(plan: Plan, provider: ProviderLookup) -> tuple[RowChange, ...]:
    changes: list[RowChange] = []
    for edit in plan.consumers:
        before, after = (
            amounts_of(side.allocations if side else ()) for side in (edit.before, edit.after)
        )
        changes += (
            RowChange(provider_name(key[0], provider), key[1], before[key], after[key])
            for key in before | after
            if before[key] != after[key]
        )
    return tuple(sorted(changes, key=lambda each: (each.provider, each.resource_class)))


def provider_name(uuid: str, provider: ProviderLookup) -> str:
    found = provider(uuid)
    return found.name if found else uuid


def after_heal(findings: Sequence[Finding], to_apply: str, to_undo: str) -> list[str]:
    """What the operator can do next, given the commands for it."""
    if any(finding.outcome == "planned" for finding in findings):
        return [f"Nothing was changed. {to_apply} makes these repairs."]
    if any(finding.outcome == "done" for finding in findings):
        return [f"`{to_undo}` reverses this run."]
    return []


def after_undo(findings: Sequence[Finding], to_lift: str) -> list[str]:
    if any(finding.outcome == "done" for finding in findings):
        return [f"Heal leaves what was restored alone until `{to_lift}`."]
    return []
