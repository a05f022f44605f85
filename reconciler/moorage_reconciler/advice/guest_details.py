"""One guest by its UUID: whose it is, what the caller may do to it, and where it is."""

from moorage_common.typed import as_id
from moorage_common.wire.attention import GuestDetails
from moorage_reconciler.access.permissions import may, require
from moorage_reconciler.hosts.guests import domains_of, guest_name, hosts_with
from moorage_reconciler.hosts.plan_view import holdings_of
from moorage_reconciler.model.consumer import CONSUMERS
from moorage_reconciler.model.errors import NotFound
from moorage_reconciler.model.evidence import Evidence
from moorage_reconciler.model.fleet import FleetView
from moorage_reconciler.model.instance import INSTANCES
from moorage_reconciler.model.policy import Action, ResourceKind
from moorage_reconciler.model.token import Caller

_ON_INSTANCES = [each for each in Action if each.applies_to is ResourceKind.INSTANCE]


def guest_details(fleet: FleetView, evidence: Evidence, caller: Caller, typed: str) -> GuestDetails:
    id, project, actions = as_id(typed), None, []
    instance = fleet.get(INSTANCES, id)
    if instance and (caller.is_admin or instance.project == caller.project):
        require(caller, Action.GET_INSTANCE, instance.name, id)
        project = instance.project
        actions = [each for each in _ON_INSTANCES if may(caller, each, instance.name, id)]
        if not caller.is_admin:
            return GuestDetails(id, instance.name, project, tuple(actions))
    claim, domains = fleet.get(CONSUMERS, id), domains_of(fleet, evidence, id)
    if not (caller.is_admin and (instance or claim or domains)):
        raise NotFound(f"there is no guest with the UUID {typed[:255]!r}")
    return GuestDetails(
        id,
        guest_name(fleet, evidence, id),
        project,
        tuple(actions),
        hosts_with(fleet, evidence, id),
        holdings_of(claim, fleet) if claim else {},
        {host: domain.state for host, domain in domains.items()},
    )
