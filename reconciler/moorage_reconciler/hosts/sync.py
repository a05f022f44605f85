"""Answering an agent's report: whether it is new and whole, and whether it needs a write."""

import asyncio
import functools
import operator
from collections import defaultdict

import structlog
from msgspec.structs import force_setattr, replace

from moorage_common.wire.base import LONGEST_SENTENCE
from moorage_common.wire.domain import DomainList
from moorage_common.wire.sync import Report, ReportSection, SyncRequest, SyncResponse, digest
from moorage_reconciler.hosts import identity
from moorage_reconciler.hosts.intake import Intake
from moorage_reconciler.hosts.reshape.check import check_report, trait_notes
from moorage_reconciler.hosts.sync_order import GONE_MEANWHILE, AgentSession, Arrival, Tickets
from moorage_reconciler.ledger.ledger import Ledger
from moorage_reconciler.model.consumer import CONSUMERS
from moorage_reconciler.model.errors import Stale, Throttled
from moorage_reconciler.model.evidence import Evidence, HostEvidence
from moorage_reconciler.model.fleet import FleetView
from moorage_reconciler.model.host import HOSTS, Clash, Host
from moorage_reconciler.model.instance import INSTANCES
from moorage_reconciler.model.provider import PROVIDERS, shared
from moorage_reconciler.model.unbooked import UNBOOKED
from moorage_reconciler.usage.withholding import watches

MOST_QUEUED = 256
"""Reports that wait to be planned. Beyond that, hosts are told to come back before they upload."""
_MOST_UPLOADED = 4 * MOST_QUEUED
_MOST_WRITING = 48
"""Claims queue behind these."""
_RETURNS_PER_SECOND = 500
_SHORTEST_WAIT_SECONDS, _LONGEST_WAIT_SECONDS = 2, 180

log = structlog.get_logger()


class SyncService:
    def __init__(
        self, ledger: Ledger, evidence: Evidence, witnesses: dict[str, HostEvidence] | None = None
    ) -> None:
        self._ledger = ledger
        self._evidence = evidence
        self._witnesses = {} if witnesses is None else witnesses
        self._queued = 0
        self._writing = asyncio.Semaphore(_MOST_WRITING)
        self._last_return = 0.0
        self._tickets = Tickets()
        self.sessions: defaultdict[str, AgentSession] = defaultdict(AgentSession)

    async def sync(self, request: SyncRequest) -> SyncResponse:
        if request.host_id not in self._evidence:
            most = MOST_QUEUED if request.report is None else _MOST_UPLOADED
            self._shed_above(most, request.host_id)
        answer = SyncResponse("")
        if request.report is not None:
            check_report(request.name, request.report.tree, request.report.domains)
            if request.report.domains:
                _share(request.report.domains, self._ledger.fleet)
            answer = await self._take(request, request.report)
        return replace(answer, ticket=self._tickets.issue(request.host_id, self._ledger.clock()))

    def forget(self, host_id: str) -> None:
        """What was heard under this ID says nothing of the host that it stands for from now on."""
        self._evidence.pop(host_id, None)
        self.sessions[host_id].start_over(self._ledger.clock())

    async def _take(self, agent: SyncRequest, report: Report) -> SyncResponse:
        began_after = self._tickets.issued_at(agent.host_id, report.ticket)
        if identity.is_witness(self._ledger.fleet, agent):
            return self._take_from_witness(Arrival(agent.host_id, agent, report, began_after))
        host_id = agent.host_id
        if clone := identity.known_clone(self._ledger.fleet, agent):
            if clone.separated_as is None:
                raise identity.refusal(self._ledger.fleet, clone)
            host_id = clone.separated_as
        arrival, session = Arrival(host_id, agent, report, began_after), self.sessions[host_id]
        async with session.turn:
            if answer := session.answer_unless_new(arrival):
                return answer
            host, seen = self._ledger.fleet.get(HOSTS, host_id), self._evidence.get(host_id)
            if need := _lacking(report, session, host, seen):
                return SyncResponse("", need=need)
            if not (host and seen and _is_quiet(self._ledger.fleet, arrival, session, host, seen)):
                await self._settle(arrival, session, host)
            elif _has_other_domains(self._ledger.fleet, report, session, host):
                await self._ledger.write(Intake(arrival, self._evidence).write_domains)
            seen = self._evidence.get(host_id)  # It may have been forgotten meanwhile.
            self._evidence[host_id] = session.accept(arrival, seen, self._ledger.clock())
            return SyncResponse("", applied=True, problems=session.problems)

    def _take_from_witness(self, arrival: Arrival) -> SyncResponse:
        name = arrival.agent.name
        session, seen = self.sessions[f"witness/{name}"], self._witnesses.get(name)
        if answer := session.answer_unless_new(arrival):
            return answer
        if not (arrival.report.domains or session.knows_domains(arrival.report, seen)):
            return SyncResponse("", need=("domains",))
        self._witnesses[name] = session.accept(arrival, seen, self._ledger.clock())
        return SyncResponse("", applied=True)

    async def _settle(self, arrival: Arrival, session: AgentSession, before: Host | None) -> None:
        self._shed_above(_MOST_UPLOADED, arrival.host_id)
        basis = _basis(self._ledger.fleet, before) if before else ()
        self._queued += 1
        try:
            async with self._writing:
                if session.answer_unless_new(arrival):
                    raise Stale(GONE_MEANWHILE)
                intake, interloper = Intake(arrival, self._evidence), session.interloper(arrival)
                outcome = await self._ledger.write(functools.partial(intake.write_all, interloper))
        finally:
            self._queued -= 1
        if isinstance(outcome, Clash):
            raise identity.refusal(self._ledger.fleet, outcome)
        # From before the write: if anything changed meanwhile, the next report plans once more.
        session.settled = basis
        session.problems = _problems(outcome)
        if before is None:
            log.info("host registered", host=outcome.name, host_id=outcome.id)
        if outcome.blocked and outcome.blocked != (before and before.blocked):
            log.warning("reshape blocked", host=outcome.name, cause=outcome.blocked)

    def _shed_above(self, most: int, host_id: str) -> None:
        """Each host is told a later time, so that the crowd does not come back as one."""
        if self._queued < most:
            return
        now = self._ledger.clock()
        wait = max(self._last_return - now + 1 / _RETURNS_PER_SECOND, _SHORTEST_WAIT_SECONDS)
        self._last_return = now + min(wait, _LONGEST_WAIT_SECONDS)
        self._evidence.note_turned_away(host_id, now, wait)
        raise Throttled("too many hosts are reporting at once", retry_after=round(wait))


def _share(listed: DomainList, fleet: FleetView) -> None:
    """Evidence is kept, so its values are replaced by equal ones that are held anyway."""
    for domain in listed.domains:
        if claim := fleet.get(CONSUMERS, domain.uuid):
            force_setattr(domain, "uuid", claim.uuid)
        if (instance := fleet.get(INSTANCES, domain.uuid)) and instance.name == domain.name:
            force_setattr(domain, "name", instance.name)
        force_setattr(domain, "memory", shared(domain.memory))
        if domain.pinning or domain.project or domain.user:
            for name in ("pinning", "emulator_cpus", "project", "user"):
                force_setattr(domain, name, shared(getattr(domain, name)))


def _lacking(
    report: Report, session: AgentSession, host: Host | None, seen: HostEvidence | None
) -> tuple[ReportSection, ...]:
    has_tree = host is not None and host.tree_digest == report.tree_digest
    if host and has_tree and session.current is None:
        # Digests are only labels. One of another release does not match, and this release may
        # understand more of that agent's tree than the one that stored it, so ask once.
        has_tree = digest(host.reported or host.tree) == report.tree_digest
    lacks: dict[ReportSection, bool] = {
        "tree": not (has_tree or report.tree),
        "domains": not (report.domains or session.knows_domains(report, seen)),
        "addresses": session.lacks_addresses(report, seen),
    }
    return tuple(section for section in lacks if lacks[section])


def _is_quiet(
    fleet: FleetView, arrival: Arrival, session: AgentSession, host: Host, seen: HostEvidence
) -> bool:
    """Whether planning a reshape would change nothing."""
    agent, report = arrival.agent, arrival.report
    return (
        session.current is not None
        and host.blocked is None
        and host.fenced is None
        and (session.current.agent.run_id, host.name) == (agent.run_id, agent.name)
        and agent.machine in (None, host.machine)
        and host.tree_digest == report.tree_digest
        and seen.interval == agent.interval
        and seen.incomplete.keys() == report.incomplete.keys()
        and not (_has_other_domains(fleet, report, session, host) and watches(fleet, host))
        and bool(session.settled)
        and all(map(operator.is_, session.settled, _basis(fleet, host)))
    )


def _has_other_domains(fleet: FleetView, report: Report, session: AgentSession, host: Host) -> bool:
    known = fleet.get(UNBOOKED, host.root)
    return session.domains_digest != report.domains_digest or bool(known and known.gone)


def _basis(fleet: FleetView, host: Host) -> tuple[object, ...]:
    """Records are immutable, so while these are the same objects, nothing has changed."""
    pool = fleet.get(PROVIDERS, host.pool) if host.pool else None
    of_pool = (pool.inventories, pool.traits, pool.aggregates) if pool else (None, None, None)
    return host, fleet.tree(host.root), *of_pool


def _problems(host: Host) -> tuple[str, ...]:
    problems = [f"the reshape is blocked: {host.blocked}"] if host.blocked else []
    return tuple(each[:LONGEST_SENTENCE] for each in problems + trait_notes(host.reported))
