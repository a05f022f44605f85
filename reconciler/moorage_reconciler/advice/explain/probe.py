"""A copy of the fleet to put many questions to, with what had been heard from its hosts."""

from collections.abc import Callable, Mapping
from functools import cached_property

from moorage_reconciler.model.evidence import HostEvidence
from moorage_reconciler.model.fleet import Fleet, FleetView, Steps, finish
from moorage_reconciler.model.host import HOSTS, Host, aggregate_names
from moorage_reconciler.model.provider import PROVIDERS, Provider, Tree
from moorage_reconciler.scheduling.filters import is_disabled, why_stale
from moorage_reconciler.search.bits import Bits, union
from moorage_reconciler.search.budget import MOST_STEPS, Budget
from moorage_reconciler.search.cohorts import Cohorts
from moorage_reconciler.search.columns import Columns
from moorage_reconciler.search.index import index_of
from moorage_reconciler.search.query import Query
from moorage_reconciler.search.requirements import Requirements
from moorage_reconciler.search.solve import first_solution, solve

EVERYWHERE: Bits = -1

_STEPS_FOR_A_COHORT = 30
_HOSTS_BETWEEN_PAUSES = 256


class Probe:
    """Sets of hosts are bits, by slot. All the queries share one budget."""

    def __init__(
        self, fleet: Fleet, columns: Columns, evidence: Mapping[str, HostEvidence], now: float
    ) -> None:
        self.fleet, self.columns, self.evidence, self.now = fleet, columns, evidence, now
        self._hosts: dict[str, Host] | None = None
        self.budget = Budget(2 * MOST_STEPS)
        layouts = columns.layouts
        self.slots = union(layouts.values())
        self.host_slots = union(slots for each, slots in layouts.items() if 0 not in each.sharing)
        """Trees whose root is there to be shared are not hosts."""

    @property
    def hosts(self) -> dict[str, Host]:
        """By root."""
        return finish(self.read_hosts()) if self._hosts is None else self._hosts

    def read_hosts(self) -> Steps[dict[str, Host]]:
        if self._hosts is None:
            hosts = {}
            for done, host in enumerate(self.fleet.all(HOSTS), 1):
                hosts[host.root] = host
                if not done % _HOSTS_BETWEEN_PAUSES:
                    yield
            self._hosts = hosts
        return self._hosts

    def root(self, slot: int) -> Provider:
        return self.columns.sites[slot].tree.root

    def providers(self, slot: int) -> list[Provider]:
        """The host's own, the root first, and then those lent to it."""
        return self.columns.sites[slot].providers(self.columns.lenders)

    def lent_to(self, fleet: FleetView, tree: Tree) -> list[Provider]:
        """The columns know who lends to whom, which spares the copy an index."""
        site = self.columns.site_of(tree.root.uuid)
        lent = site.uuids[site.layout.own :]
        return [each for uuid in lent if (each := fleet.get(PROVIDERS, uuid))] if lent else []

    def fitting(self, query: Query, among: Bits = EVERYWHERE, *, one: bool = False) -> Steps[Bits]:
        """The sites that have a candidate. With `one`, at least one of them."""
        if not among:
            return 0
        demand = Requirements(query, self.fleet)
        cohorts = Cohorts(self.columns, demand)
        self.budget.charge(_STEPS_FOR_A_COHORT * (1 + len(demand.by_want)))
        yield from cohorts.sift(self.budget)
        found = 0
        for site, cohort in cohorts:
            if cohort & among:
                self.budget.charge(_STEPS_FOR_A_COHORT)
                providers = site.providers(self.columns.lenders)
                solutions = solve(demand, site.layout, providers, self.budget)
                if (yield from first_solution(solutions)) is not None:
                    found |= cohort & among
            if found and one:
                break
            yield
        return found

    def out_of_service(self, roots: list[Provider]) -> Steps[dict[str, list[Provider]]]:
        """Those that are `disabled`, and the others that are `stale`."""
        found: dict[str, list[Provider]] = {}
        for done, root in enumerate(roots):
            host = self.hosts.get(root.uuid)
            if is_disabled(host, root):
                found.setdefault("disabled", []).append(root)
            elif host and why_stale(host, self.evidence, self.now):
                found.setdefault("stale", []).append(root)
            if not done % _HOSTS_BETWEEN_PAUSES:
                yield
        return found

    def aggregate_name(self, uuid: str) -> str:
        return self._aggregates.get(uuid, f"aggregate {uuid}")

    @cached_property
    def _aggregates(self) -> dict[str, str]:
        return finish(aggregate_names(self.hosts.values()))


def probe_of(
    fleet: Fleet, evidence: Mapping[str, HostEvidence], clock: Callable[[], float]
) -> Steps[Probe]:
    """It reads a copy of the fleet, taken at the same moment as the columns."""
    columns = yield from index_of(fleet).snapshot()
    return Probe(fleet.snapshot(), columns, evidence, clock())
