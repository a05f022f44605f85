"""Nothing in use is free: each provider's room, against the domains that its host has reported."""

from collections import Counter

from moorage_reconciler.model.consumer import CONSUMERS
from moorage_reconciler.model.host import HOSTS
from moorage_reconciler.model.provider import PROVIDERS
from tests.simulation.world import CORE, PAGES, needs_of


def wrongly_free(sim, machine):
    fleet = sim.ledger.fleet
    host, domains = fleet.get(HOSTS, machine.agent.host_id), reported(sim, machine)
    if not (host and domains):
        return
    pinned = {cpu for domain in domains for cpus in domain.pinning for cpu in cpus}
    pinned.update(CORE if pinned.intersection(CORE) else ())
    attached = {address for domain in domains for address in domain.pci_devices}
    # A definition that is shut off may be a leftover, unless nothing else accounts for the guest.
    loads = [d for d in domains if d.state != "shutoff" or not fleet.get(CONSUMERS, d.uuid)]
    taken = Counter()
    for wanted in host.tree.providers:
        provider = fleet.get(PROVIDERS, host.providers[wanted.key])
        idle = {name: len(wanted.functions.keys() - attached) for name in wanted.functions.values()}
        idle["PCPU"] = len(set(wanted.dedicated_cpus) - pinned)
        for name, inventory in provider.inventories.items():
            taken[name] += inventory.capacity - provider.free(name)
            if wanted.kind == "numa" and name in ("MEMORY_MB", PAGES):
                bound = (d for d in loads if d.memory[0].nodes == (wanted.numa_node,))
                idle[name] = inventory.capacity - _use(bound, name)
            if name in idle and provider.free(name) > idle[name]:
                yield f"{provider.name} offers {name} that is in use"
    if host.pool:
        pool = fleet.get(PROVIDERS, host.pool)
        taken["DISK_GB"] = pool.inventories["DISK_GB"].capacity - pool.free("DISK_GB")
        others = (d for each in sim.machines if each is not machine for d in reported(sim, each))
        disks = {d.uuid: d for d in (*(d for d in others if d.state != "shutoff"), *loads)}
    for name in "VCPU", "MEMORY_MB", PAGES, "DISK_GB":
        if taken[name] < _use(disks.values() if host.pool and name == "DISK_GB" else loads, name):
            yield f"{machine.name} offers {name} that is in use"


def reported(sim, machine):
    """While a report is being taken, only what it and the one before agree on is sure."""
    if sim.arriving and sim.arriving[0] is machine:
        return [each for each in machine.known.values() if each in sim.arriving[1]]
    return list(machine.known.values())


def _use(domains, name):
    return sum(needs_of(domain).get(name, 0) for domain in domains)
