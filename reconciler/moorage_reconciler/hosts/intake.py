"""What a report writes: the host's tree, its domains, and the doubts that their list raises."""

from msgspec.structs import replace

from moorage_common.wire.sync import SyncRequest
from moorage_reconciler.hosts import identity
from moorage_reconciler.hosts.journal import write_reshape
from moorage_reconciler.hosts.reshape.check import check_report
from moorage_reconciler.hosts.reshape.planner import new_host, plan_report
from moorage_reconciler.hosts.sync_order import GONE_MEANWHILE, Arrival
from moorage_reconciler.ledger.draft import Draft
from moorage_reconciler.ledger.fencing import note_heard
from moorage_reconciler.ledger.plans import apply_plan
from moorage_reconciler.ledger.unbooked import note_domains
from moorage_reconciler.model.doubts import ListChange
from moorage_reconciler.model.errors import Stale
from moorage_reconciler.model.evidence import Evidence, Scan
from moorage_reconciler.model.healing import DOUBTS, LAST_LISTS
from moorage_reconciler.model.host import CLASHES_BY_ID, HOSTS, Clash, Host


class Intake:
    def __init__(self, arrival: Arrival, evidence: Evidence) -> None:
        self._host_id, self._agent, self._report, self._began_after = arrival
        self._evidence = evidence
        scan = Scan(0.0, None, 0.0, self._report.incomplete, self._report.domains)
        self._seen = evidence.of(self._host_id).after(scan)
        """With the domains as they will be known after this report."""

    def write_all(self, interloper: SyncRequest | None, draft: Draft) -> Host | Clash:
        host_id, agent = self._host_id, self._agent
        known = draft.get(HOSTS, host_id)
        if known and interloper:
            identity.record(draft, identity.clone_of(known, agent, interloper, draft.now))
        elif clash := identity.find_clash(draft, host_id, agent, self._evidence, draft.now):
            identity.record(draft, clash)
            return clash
        host = self._write_tree(draft, known)
        if known is None or draft.find(CLASHES_BY_ID, host_id):
            identity.forget_resolved(draft, host_id, agent)
        self.write_domains(draft)
        return host

    def write_domains(self, draft: Draft) -> None:
        """A doubt is durable before the list that raised it can be used against a guest."""
        note_heard(self._host_id, draft)
        if (host := draft.get(HOSTS, self._host_id)) is None:
            return
        seen = self._seen
        scope = {"is_complete": seen.domains_complete, "has_libvirt": seen.has_libvirt}
        note_domains(draft, host.id, seen.domains, seen.unreadable, self._began_after, **scope)
        change = ListChange(draft, self._evidence, host, self._report)
        for doubt in change.ended_doubts():
            draft.delete(DOUBTS, doubt.key)
        for doubt in change.new_doubts():
            if draft.get(DOUBTS, doubt.key) is None:
                draft.put(DOUBTS, doubt)
        draft.put(LAST_LISTS, change.to_keep(self._agent))

    def _write_tree(self, draft: Draft, known: Host | None) -> Host:
        name, report, seen = self._agent.name, self._report, self._seen
        old = known or new_host(draft, self._host_id, name)
        if report.tree is None and old.tree_digest != report.tree_digest:
            raise Stale(GONE_MEANWHILE)
        tree = report.tree or old.reported or old.tree
        if name != old.name:
            check_report(name, tree, None)
        done = plan_report(draft, old, name, tree, report.incomplete, seen.domains, seen.unreadable)
        machine = self._agent.machine or old.machine
        host = replace(done.host, tree_digest=report.tree_digest, machine=machine)
        if "domains" not in report.incomplete:
            host = replace(host, may_hold=None)  # Guests can move there again.
        if known is None:
            apply_plan(draft, done.plan, observed=True)  # A first tree has no history to tell.
            draft.put(HOSTS, host)
        else:
            write_reshape(draft, old, host, done.plan, f"agent on {host.name}")
        return host
