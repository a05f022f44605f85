"""Running a heal, and undoing one: plan on a snapshot, then check again inside each write."""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from types import MappingProxyType

import structlog
from msgspec import UNSET
from msgspec.structs import replace

from moorage_common.typed import as_id
from moorage_common.validation import did_you_mean
from moorage_common.wire.heal import HealReport, HealRequest, Repairs, UndoRequest
from moorage_reconciler.heal.config import HealConfig
from moorage_reconciler.heal.findings import Finding, kinds_meant
from moorage_reconciler.heal.journal import Journal
from moorage_reconciler.heal.judge.afterwards import ended_doubts, narrow_suspects
from moorage_reconciler.heal.judge.case import KINDS, ClaimHistory, HealContext, HealPolicy
from moorage_reconciler.heal.judge.hosts import host_findings
from moorage_reconciler.heal.judge.planner import HealPlan, judge_with_brakes, plan_heal
from moorage_reconciler.heal.judge.undo import plan_undo, why_no_room
from moorage_reconciler.heal.metrics import HealMetrics
from moorage_reconciler.heal.report import after_heal, after_undo, report
from moorage_reconciler.heal.runs import Runs
from moorage_reconciler.heal.strays import stray_findings
from moorage_reconciler.hosts.owners import remember_owners, trim_owners
from moorage_reconciler.instances.sources import LinkService
from moorage_reconciler.ledger.bulk import forget
from moorage_reconciler.ledger.draft import Draft
from moorage_reconciler.ledger.groups import check_group
from moorage_reconciler.ledger.ledger import Ledger
from moorage_reconciler.ledger.plans import apply_plan
from moorage_reconciler.model.consumer import CONSUMERS, NO_TYPE
from moorage_reconciler.model.errors import Conflict, NotFound, Stale
from moorage_reconciler.model.evidence import Evidence, HostEvidence, remember
from moorage_reconciler.model.fleet import FleetView
from moorage_reconciler.model.healing import DOUBTS, HOLDS, Hold
from moorage_reconciler.model.host import HOSTS, HOSTS_BY_ROOT
from moorage_reconciler.model.journal import JOURNAL
from moorage_reconciler.model.link import LinkKind
from moorage_reconciler.model.lookup import guest_uuid, host_names, lookup_host
from moorage_reconciler.model.plan import Plan
from moorage_reconciler.model.provider import PROVIDERS, Provider
from moorage_reconciler.model.table import Changes

PERIODIC = "periodic heal"

log = structlog.get_logger()


class Healer:
    def __init__(
        self,
        ledger: Ledger,
        evidence: Evidence,
        config: Callable[[], HealConfig],
        runs: Runs,
        services: Mapping[LinkKind, LinkService] = MappingProxyType({}),
    ) -> None:
        self._services = services
        self._ledger = ledger
        self._evidence = evidence
        self._config = config
        self.runs = runs
        self._looks = Runs(ledger)
        self.metrics = HealMetrics()
        self._memory = ClaimHistory(ledger.clock())
        ledger.watch(self._note_releases)
        evidence.watchers.append(self._note_stops)

    async def heal(self, request: HealRequest, who: str) -> HealReport:
        """A run that an operator asked for. The per-kind switches do not apply to it."""
        result = await self._run(request, who, (), self.runs)
        if request.apply:
            log.info("heal applied", run=result.run, who=who, standing=result.standing)
        return result

    async def preview(self) -> HealReport:
        """It takes no turn among the runs, so it neither waits for one nor delays one."""
        return await self._run(HealRequest(), "preview", (), self._looks)

    async def heal_unattended(self) -> HealReport:
        switched_off = self._config().apply.switched_off
        try:
            result = await self._run(HealRequest(apply=True), PERIODIC, switched_off, self.runs)
        except Exception:
            self.metrics.failed()
            raise
        self.metrics.finished(result, self._ledger.clock())
        return result

    async def undo(self, undone: str, request: UndoRequest, who: str) -> HealReport:
        undone = as_id(undone)
        async with self.runs.next() as run:
            entries, cut = await Journal(self._ledger).entries_of(undone)
            fleet = self._ledger.fleet.snapshot()
            consumer, provider = fleet.records(CONSUMERS).get, functools.partial(_opened, fleet)
            groups = await self.runs.think(plan_undo(entries, consumer, provider))
            findings = [finding for group in groups for finding in group]
            if request.apply:
                named = _named(request.repairs)
                restore = functools.partial(_restore, run=run, undone=undone, who=who, named=named)
                restored = await self.runs.write(run, [g for g in groups if g[0].plan], restore)
                findings = restored + [finding for finding in findings if not finding.plan]
            notes = after_undo(findings, f"moorage holds lift --run {undone}")
            if cut:
                reason = (
                    f"run {undone} is the oldest in the journal, so retention may have dropped "
                    "some of its entries; those cannot be restored"
                )
                findings.append(Finding("undo", reason, standing="incomplete"))
            hosts = {host for entry in entries for host in entry.hosts}
            return await self.runs.think(
                report(
                    run,
                    findings,
                    provider,
                    applied=request.apply,
                    hosts=len(hosts),
                    consumers=len(entries),
                    notes=notes,
                )
            )

    async def _run(
        self, request: HealRequest, who: str, report_only: Collection[str], runs: Runs
    ) -> HealReport:
        ledger = self._ledger
        async with runs.next() as run:
            policy = await self._policy(request, report_only)
            fleet, evidence = ledger.fleet.snapshot(), self._evidence.snapshot()
            context = HealContext(fleet, evidence, self._memory, policy, ledger.clock())
            plan = await runs.think(plan_heal(context, runs.checked))
            findings = plan.findings
            if request.apply:
                if any(finding.plan for finding in findings):
                    findings = await self._repair(plan, run, who, _named(request.repairs))
                    fleet = ledger.fleet.snapshot()
                if request.grace_seconds is None and policy.covers_fleet:
                    await self._note_suspects(plan)
                await forget(ledger, DOUBTS, await ledger.run(ended_doubts(plan)))
                await trim_owners(ledger)
            strays = await stray_findings(ledger, self._services, policy)
            plain = request == HealRequest()
            to_apply = "`moorage heal --apply`" if plain else "The same command with --apply"
            return await runs.think(
                report(
                    run,
                    findings + await runs.think(host_findings(plan, fleet)) + strays,
                    context.provider,
                    applied=request.apply,
                    hosts=len(plan.hosts),
                    consumers=plan.consumers,
                    notes=plan.notes + after_heal(findings, to_apply, f"moorage undo {run}"),
                )
            )

    async def _repair(
        self, plan: HealPlan, run: str, who: str, named: Collection[str] | None
    ) -> list[Finding]:
        def write(group: Sequence[Finding], draft: Draft) -> list[Finding]:
            now = replace(plan.context, fleet=draft, evidence=self._evidence, now=draft.now)
            current = [rechecked(each, now) for each in group]
            _check_previewed(current, named)
            return [self._write(draft, each, run, who) for each in current]

        written = await self.runs.write(run, [[each] for each in plan.findings if each.plan], write)
        # A run is kept whole, however large, so that it can be undone.
        await Journal(self._ledger).trim(max(self._config().journal_entries, len(written)))
        return written + [finding for finding in plan.findings if not finding.plan]

    async def _note_suspects(self, plan: HealPlan) -> None:
        then = plan.context.evidence

        def write(draft: Draft) -> None:
            for host_id, suspects in changed.items():
                host = draft.get(HOSTS, host_id)
                before, now = then.of(host_id), self._evidence.of(host_id)
                if host and now.listed_after == before.listed_after:
                    draft.put(HOSTS, replace(host, may_hold=suspects))

        if changed := await self.runs.think(narrow_suspects(plan)):
            await self._ledger.write(write)

    def _write(self, draft: Draft, finding: Finding, run: str, who: str) -> Finding:
        """Whatever has to commit together with a repair, such as an adoption, goes here."""
        applied = apply_plan(draft, finding.plan, observed=True)
        draft.append(JOURNAL, finding.journalled(draft.now, run, who, applied))
        remember_owners(draft, applied)
        for edit in applied.consumers:
            remember(self._memory.repaired_at, edit.uuid, draft.now)
        return finding.done()

    async def _policy(self, request: HealRequest, report_only: Collection[str]) -> HealPolicy:
        config = self._config()
        return HealPolicy(
            grace=config.grace_for(request),
            max_releases=config.cap_for(request),
            consumer_types={None if each == NO_TYPE else each for each in config.consumer_types},
            report_only=report_only,
            agreed=request.grace_seconds == 0,
            kinds=kinds_meant(request.kinds, KINDS),
            only_host=request.host and self._host_id(request.host),
            only_guest=request.consumer and await self._guest_uuid(request.consumer),
        )

    def _host_id(self, typed: str) -> str:
        fleet = self._ledger.fleet
        if host := lookup_host(fleet, typed):
            return host.id
        raise NotFound(f"there is no host {typed!r}{did_you_mean(typed, host_names(fleet))}")

    async def _guest_uuid(self, typed: str) -> str:
        uuid = await self._ledger.run(guest_uuid(self._ledger.fleet, self._evidence, typed))
        if self._ledger.fleet.get(CONSUMERS, uuid) or self._evidence.hosts_listing(uuid):
            return uuid
        raise NotFound(f"no consumer or domain has the UUID {typed!r}")

    def _note_releases(self, changes: Changes, _roots: Collection[str]) -> None:
        for uuid, consumer in changes.get(CONSUMERS, {}).items():
            if consumer is None:
                remember(self._memory.released_at, uuid, self._ledger.clock())

    def _note_stops(self, _host: str, old: HostEvidence, new: HostEvidence) -> None:
        for uuid, was in old.domains.items() if old.domains is not new.domains else ():
            now = new.domains.get(uuid)
            if now and now.state == "shutoff" != was.state:
                remember(self._memory.stopped_at, uuid, new.heard_at)


def rechecked(planned: Finding, now: HealContext) -> Finding:
    """The finding as the claim and the evidence stand at this moment, if it is still the same."""
    (edit,) = planned.plan.consumers
    if now.fleet.get(CONSUMERS, edit.uuid) != edit.before:
        raise Stale("its claim changed during the run")
    current = judge_with_brakes(edit.uuid, now)
    if current is None or (current.kind, current.action) != (planned.kind, planned.action):
        raise Stale("the evidence changed during the run")
    return current


def _named(repairs: Repairs) -> Collection[str] | None:
    return None if repairs is UNSET else frozenset(repairs)


def _check_previewed(group: Sequence[Finding], named: Collection[str] | None) -> None:
    if named is not None and any(each.repair_id not in named for each in group):
        raise Stale("the preview did not have this repair")


def _restore(
    group: Sequence[Finding],
    draft: Draft,
    *,
    run: str,
    undone: str,
    who: str,
    named: Collection[str] | None,
) -> list[Finding]:
    _check_previewed(group, named)
    if why := why_no_room(group, functools.partial(_opened, draft)):
        raise Conflict(why)
    # Room is checked above. The unit limits are not: an adopted amount never had to meet them.
    plan = Plan(consumers=tuple(edit for finding in group for edit in finding.plan.consumers))
    applied = apply_plan(draft, plan, observed=True)
    for finding, edit in zip(group, applied.consumers, strict=True):
        if edit.after:
            check_group(draft, edit.before, edit.after)
        draft.append(JOURNAL, finding.journalled(draft.now, run, who, Plan(consumers=(edit,))))
        draft.put(HOLDS, Hold(edit.uuid, undone, who, draft.now, finding.guest))
    return [finding.done() for finding in group]


def _opened(fleet: FleetView, uuid: str) -> Provider | None:
    """What is disabled or withheld takes no new claims, but takes back one it should have kept."""
    provider = fleet.get(PROVIDERS, uuid)
    host = fleet.find_one(HOSTS_BY_ROOT, provider.root) if provider else None
    return host.unreserved(provider) if host and provider else provider
