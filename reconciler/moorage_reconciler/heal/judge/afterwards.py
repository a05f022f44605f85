"""What a run that applies leaves for later runs: whom dark hosts may have, and what is doubted."""

from collections.abc import Sequence

from moorage_reconciler.heal.judge import rules
from moorage_reconciler.heal.judge.case import DarkHost, Guest, HealContext, gather
from moorage_reconciler.heal.judge.planner import HealPlan
from moorage_reconciler.model.doubts import stands
from moorage_reconciler.model.fleet import Steps
from moorage_reconciler.model.healing import DOUBTS, Doubt

_MOST_SUSPECTS = 1000  # Past this, the outage is too wide for a list on each host.
_MOST_HOSTS_PER_RUN = 100


def narrow_suspects(plan: HealPlan) -> Steps[dict[str, frozenset[str] | None]]:
    """The new `may_hold` of each dark host whose list changes, by host ID.

    A restart forgets when each guest was last seen, which would put every older claim under
    suspicion. So the answer is stored with the host while the evidence for it is still there.
    """
    if len(plan.unsettled) > _MOST_SUSPECTS:
        return {}
    context, candidates = plan.context, set(plan.unsettled)
    changed: dict[str, frozenset[str] | None] = {}
    due = _due(context)
    for host in context.dark_hosts if due else ():
        if seen := context.evidence.get(host.id):
            candidates.update(seen.domains, seen.unreadable)
        if len(candidates) > _MOST_SUSPECTS:
            return changed
    for host in due:
        guests = (gather(uuid, context) for uuid in candidates.union(host.may_hold or ()))
        suspects = frozenset(guest.uuid for guest in guests if _may_hold(host, guest))
        if suspects != host.may_hold:
            changed[host.id] = suspects if len(suspects) <= _MOST_SUSPECTS else None
        if len(changed) == _MOST_HOSTS_PER_RUN:
            break
        yield
    return changed


def _due(context: HealContext) -> Sequence[DarkHost]:
    """Those that no guest could have set out for since the other hosts' latest lists."""
    if context.oldest_list is None:
        return ()
    return [host for host in context.dark_hosts if host.until < context.oldest_list[0]]


def _may_hold(host: DarkHost, guest: Guest) -> bool:
    if any(site.host.id == host.id for site in guest.sites):
        return True
    runs_elsewhere = any(site.is_active and not rules.why_unheard(site) for site in guest.sites)
    if runs_elsewhere and not rules.why_migrating(guest):
        return False
    return any(rules.dark_destinations(guest, guest.holdings, [host]))


def ended_doubts(plan: HealPlan) -> Steps[list[Doubt]]:
    """A doubt that was raised during the run is not agreed to."""
    fleet, evidence, policy = plan.context.fleet, plan.context.evidence, plan.context.policy
    agreed = {host.root for host in plan.hosts if policy.agreed and "orphaned" in policy.kinds}
    unsettled, ended = plan.unsettled, []
    for doubt in fleet.all(DOUBTS):
        is_agreed = doubt.root in agreed and policy.only_guest in (None, doubt.guest)
        # Another libvirt has the very guest that the claim describes.
        is_listed = policy.covers_fleet and evidence.hosts_listing(doubt.guest)
        is_right = is_listed and doubt.guest not in unsettled
        if is_agreed or is_right or not stands(doubt, fleet, evidence):
            ended.append(doubt)
        yield
    return ended
