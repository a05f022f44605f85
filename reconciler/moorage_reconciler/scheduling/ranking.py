"""Every host in order of its score, kept up as the fleet changes."""

from bisect import insort
from collections import defaultdict
from collections.abc import Collection
from operator import gt

from moorage_reconciler.model.fleet import Fleet, FleetView, Steps
from moorage_reconciler.model.host import HOSTS, HOSTS_BY_POOL, HOSTS_BY_ROOT
from moorage_reconciler.model.instance import ORDERS_BY_HOST
from moorage_reconciler.model.provider import PROVIDERS, SHARES_VIA_AGGREGATE, Provider
from moorage_reconciler.model.table import Index
from moorage_reconciler.scheduling import weighers
from moorage_reconciler.scheduling.cells import carry_over, reading_of
from moorage_reconciler.scheduling.prospects import Prospects, RankedHost, rank_for, rank_of, remove
from moorage_reconciler.scheduling.shape import Shape
from moorage_reconciler.scheduling.weighers import Figures, Load, Weights
from moorage_reconciler.usage.compute import DISK_GB

MOST_KINDS_KEPT = 32
_HOSTS_BETWEEN_PAUSES = 10
_MOST_WEIGHED_AT_ONCE = 256


class Ranking:
    """It only advises: a claim is checked in its own write, so a stale entry costs one try."""

    def __init__(self, fleet: Fleet, weights: Weights) -> None:
        self.weights = weights
        self.best_first: list[RankedHost] = []
        self._by_host: dict[str, RankedHost] = {}
        self._prospects: dict[bytes, Prospects] = {}
        self._largest = Figures(1, 1, 1)
        self._stale_hosts = set(fleet.records(HOSTS))
        self._stale_roots = {each.root for each in fleet.find(_LENDERS, "lends")}
        self._lenders: dict[str, Provider] = {}
        self._failures: defaultdict[str, list[float]] = defaultdict(list)

    def prospects(self, shape: Shape) -> Prospects:
        """Those of the kinds of request that came last are kept."""
        kept = self._prospects
        found = kept.pop(shape.key) if shape.key in kept else Prospects(shape, self.best_first)
        kept[shape.key] = found
        if len(kept) > MOST_KINDS_KEPT:
            del kept[next(iter(kept))]
        return found

    def mark(self, hosts: Collection[str], roots: Collection[str] = ()) -> None:
        self._stale_hosts.update(hosts)
        self._stale_roots.update(roots)

    def note_failure(self, host: str, now: float) -> None:
        self._failures[host].append(now)
        self._stale_hosts.add(host)

    def forgive(self, before: float) -> None:
        for host in [each for each, times in self._failures.items() if times[0] < before]:
            self._stale_hosts.add(host)
            if recent := [at for at in self._failures.pop(host) if at >= before]:
                self._failures[host] = recent

    def refresh(self, fleet: FleetView) -> Steps[None]:
        while self._stale_roots:
            self._note_root(fleet, self._stale_roots.pop())
        for position in range(len(self._stale_hosts)):
            if self._stale_hosts:
                self.weigh(fleet, self._stale_hosts.pop())
            if position % _HOSTS_BETWEEN_PAUSES == 0:
                yield

    def refresh_if_quick(self, fleet: FleetView) -> bool:
        while 0 < len(self._stale_roots) <= _MOST_WEIGHED_AT_ONCE:
            self._note_root(fleet, self._stale_roots.pop())
        if self._stale_roots or len(self._stale_hosts) > _MOST_WEIGHED_AT_ONCE:
            return False
        while self._stale_hosts:
            self.weigh(fleet, self._stale_hosts.pop())
        return True

    def ask_all(self, fleet: FleetView, shape: Shape) -> Steps[None]:
        """Ask every host ahead of time, so that no write has to."""
        placer = self.prospects(shape).placer
        for entry in list(self.best_first):
            if shape.key not in entry.answers:
                entry.ask(fleet, placer)
                yield

    def weigh(self, fleet: FleetView, host_id: str) -> None:
        host = fleet.get(HOSTS, host_id)
        if host is None or (tree := fleet.tree(host.root)) is None:
            self._drop(host_id)
            return
        pool = fleet.get(PROVIDERS, host.pool) if host.pool else None
        pool_free = weighers.pool_free(pool) if pool else None
        builds = [each.order for each in fleet.find(ORDERS_BY_HOST, host_id)].count("run")
        circumstances = pool_free, builds, len(self._failures.get(host_id, ()))
        # The scheduler's own claim is weighed as it is made, and comes by again when committed.
        old = self._by_host.get(host_id)
        same_tree = old and old.host is host and old.tree.providers == tree.providers
        if old and same_tree and old.load == Load(old.load.free, *circumstances, old.load.has_gpus):
            return
        self._unlist(host_id)
        is_fuller = old is not None and carry_over(old.tree, tree) and old.host is host
        if old and is_fuller:
            load = Load(reading_of(tree).free_figures(), *circumstances, old.load.has_gpus)
        else:
            free, capacity, has_gpus = weighers.figures_of(tree)
            load = Load(free, *circumstances, has_gpus)
            if any(map(gt, capacity, self._largest)):
                self._largest = Figures(*map(max, self._largest, capacity))
                self._prospects.clear()
                self.best_first = sorted(map(self._ranked, self.best_first), key=rank_of)
        entry = self._by_host[host_id] = self._ranked(RankedHost(host, tree, load))
        insort(self.best_first, entry, key=rank_of)
        for each in self._prospects.values():
            each.replace(host_id, old, entry, is_fuller)

    def weigh_afresh(self, fleet: FleetView, host_id: str) -> None:
        """Its answers go even if it has not changed, since a provider that lends to it may have."""
        self._drop(host_id)
        self.weigh(fleet, host_id)

    def _drop(self, host_id: str) -> None:
        if old := self._unlist(host_id):
            for each in self._prospects.values():
                each.replace(host_id, old, None)

    def _unlist(self, host_id: str) -> RankedHost | None:
        if old := self._by_host.pop(host_id, None):
            remove(self.best_first, old)
        return old

    def _ranked(self, entry: RankedHost) -> RankedHost:
        score = weighers.score(entry.load, self._largest, self.weights)
        entry.rank = rank_for(score, entry.host)
        return entry

    def _forget_answers(self) -> None:
        self._prospects.clear()
        for entry in self.best_first:
            entry.answers.clear()

    def _note_root(self, fleet: FleetView, root: str) -> None:
        if host := fleet.find_one(HOSTS_BY_ROOT, root):
            self._stale_hosts.add(host.id)
            return
        tree = fleet.tree(root)
        if tree is None or not any(map(_lends, tree.providers.values())):
            if self._lenders.pop(root, None):
                self._forget_answers()
            return
        before = self._lenders.get(root)
        self._lenders[root] = lender = tree.root
        only_disk = len(tree.providers) == 1 and lender.inventories.keys() == {DISK_GB}
        same_offer = before and (before.traits, before.aggregates) == (
            lender.traits,
            lender.aggregates,
        )
        if not (same_offer and only_disk):
            self._forget_answers()
        if before is None or weighers.pool_free(before) != weighers.pool_free(lender):
            self._stale_hosts.update(host.id for host in fleet.find(HOSTS_BY_POOL, root))


def _lends(provider: Provider) -> bool:
    return SHARES_VIA_AGGREGATE in provider.traits


_LENDERS = Index(PROVIDERS, lambda each: ("lends",) if _lends(each) else ())
