"""What is known of a guest by its UUID alone, whether it is an instance, a claim or a domain."""

from moorage_common.wire.domain import Domain
from moorage_reconciler.model.consumer import CONSUMERS
from moorage_reconciler.model.evidence import Evidence
from moorage_reconciler.model.fleet import FleetView
from moorage_reconciler.model.host import HOSTS, HOSTS_BY_POOL
from moorage_reconciler.model.instance import ATTEMPTS_BY_CLAIM, INSTANCES
from moorage_reconciler.model.provider import PROVIDERS


def domains_of(fleet: FleetView, evidence: Evidence, uuid: str) -> dict[str, Domain]:
    """By the name of each host that lists one."""
    return {
        host.name: domain
        for id in evidence.hosts_listing(uuid)
        if (host := fleet.get(HOSTS, id)) and (domain := evidence.of(id).domains.get(uuid))
    }


def guest_name(fleet: FleetView, evidence: Evidence, uuid: str) -> str | None:
    """A share that is held for a move goes by the name of the guest that moves."""
    moving = fleet.find_one(ATTEMPTS_BY_CLAIM, uuid)
    if instance := fleet.get(INSTANCES, moving.instance if moving else uuid):
        return instance.name
    return next((each.name for each in domains_of(fleet, evidence, uuid).values()), None)


def hosts_with(fleet: FleetView, evidence: Evidence, uuid: str) -> tuple[str, ...]:
    """The names of the trees that its claim is on, pools aside, and of the hosts that list it."""
    claim, names = fleet.get(CONSUMERS, uuid), set(domains_of(fleet, evidence, uuid))
    for row in claim.allocations if claim else ():
        provider = fleet.get(PROVIDERS, row.provider)
        tree = provider and fleet.tree(provider.root)
        if tree and not fleet.find_one(HOSTS_BY_POOL, tree.root.uuid):
            names.add(tree.root.name)
    return tuple(sorted(names))
