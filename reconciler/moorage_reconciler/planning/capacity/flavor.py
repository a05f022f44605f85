"""How many more of a flavor the scheduler would place before it found no valid host."""

from collections import Counter
from collections.abc import Collection

from moorage_common.wire.capacity import Capacity, Fragmentation
from moorage_reconciler.model.fleet import Steps
from moorage_reconciler.planning.capacity.host import Gauge, Stock
from moorage_reconciler.planning.capacity.query import POOL_RAN_OUT
from moorage_reconciler.planning.capacity.tally import Tally
from moorage_reconciler.planning.explain.filters import barriers, wrong_traits
from moorage_reconciler.planning.explain.hosts import Roster
from moorage_reconciler.planning.explain.launch import Launch
from moorage_reconciler.planning.fit.compute import DISK_GB
from moorage_reconciler.search.capacity import Room
from moorage_reconciler.search.explain.probe import Probe
from moorage_reconciler.search.explain.words import counted

_HOSTS_BETWEEN_PAUSES = 8


def capacity_for_launch(
    probe: Probe, roster: Roster, launch: Launch, without: Collection[str] = ()
) -> Steps[Capacity]:
    gauge = Gauge(probe, launch.needs)
    filling, tally = _Filling(gauge), Tally(roster, gauge.each)
    passed_over: Counter[str] = Counter()
    for done, host in enumerate(roster.by_root.values()):
        if host.root in without or (tree := probe.fleet.tree(host.root)) is None:
            continue
        room = None
        if barred := barriers(roster, host, tree.root, launch):
            passed_over[barred[0].summary] += 1
        else:
            room = yield from filling.fill(gauge.stock(host))
        tally.rooms.append((tree.root, room))
        if not done % _HOSTS_BETWEEN_PAUSES:
            yield
    notes = [f"{counted(n, 'host')} not counted: {why}." for why, n in passed_over.items()]
    notes += [POOL_RAN_OUT] if filling.pool_ran_out else []
    notes += launch.notes(probe, roster)
    return tally.capacity(launch.title, filling.free, notes)


class _Filling:
    def __init__(self, gauge: Gauge) -> None:
        self.free: Counter[str] = Counter()
        self.pool_ran_out = False
        self._gauge = gauge
        self._pools: dict[str, int] = {}
        compute = {name for choice in gauge.needs.compute for name in choice}
        self._others = gauge.each.keys() - compute
        self._certain = [*gauge.always, *sorted(self._others)]

    def fill(self, stock: Stock) -> Steps[Room | None]:
        """None if the host could not take the flavor however much room it had."""
        gauge, needs = self._gauge, self._gauge.needs
        choices = gauge.choices(stock)
        if not choices or not stock.holders.keys() >= self._others or wrong_traits(stock, needs):
            return None
        free = {name: stock.free(name) for name in stock.holders}
        store = stock.base[-1]
        if needs.disk_gb and not store.inventories[DISK_GB].allows(needs.disk_gb):
            return None
        for name, amount in free.items():
            self.free[name] += amount
        if store.uuid in self._pools:
            self.free[DISK_GB] -= free[DISK_GB]
            free[DISK_GB] = self._pools[store.uuid]
        enough = {name: free[name] / gauge.each[name] for name in self._certain}
        if pages := [name for each in choices for name in each if name not in gauge.always]:
            enough[pages[0]] = sum(free[name] // gauge.each[name] for name in pages)
        first_out = min(enough, key=enough.__getitem__)
        most = int(enough[first_out])
        fits = (yield from gauge.by_counting(stock, most)) if most else 0
        if fits is None:
            fits = yield from gauge.by_asking(stock, most)
        if len(stock.base) > 1:
            self._pools[store.uuid] = free[DISK_GB] - fits * needs.disk_gb
            self.pool_ran_out |= fits > 0 and self._pools[store.uuid] < needs.disk_gb
        return Room(
            fits, first_out, most - fits, self._cause(stock, fits) if most > fits else "other"
        )

    def _cause(self, stock: Stock, fits: int) -> Fragmentation:
        gauge = self._gauge
        if gauge.needs.extras.groups and gauge.holds_more_than(stock, fits):
            return "device"
        return "numa" if stock.layout.own > 1 else "other"
