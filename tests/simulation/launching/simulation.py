"""One seeded run of the real lifecycle, scheduler and ledger, with made-up hosts under faults.

Reports go straight into the evidence, as the simulation of healing covers the sync protocol.
"""

import asyncio
import contextlib
import functools
import itertools
import random
import uuid
from collections import Counter
from unittest import mock

from msgspec.structs import replace

from moorage_common.wire.builds import MIGRATE, PORTS, POWER, RESIZE, VOLUMES, BuildsRequest
from moorage_common.wire.groups import NewGroup
from moorage_common.wire.instances import NewInstance, NewSize, Shutdown, VolumeChange
from moorage_reconciler.hosts.sync import SyncService
from moorage_reconciler.instances.builds import BuildService
from moorage_reconciler.instances.config import LaunchConfig
from moorage_reconciler.instances.groups.service import GroupService
from moorage_reconciler.instances.instances import InstanceService
from moorage_reconciler.instances.moves.mover import Mover
from moorage_reconciler.instances.restoring import mark_restored
from moorage_reconciler.instances.scheduler import Scheduler
from moorage_reconciler.instances.tracker import Tracker
from moorage_reconciler.instances.wishes import WishService
from moorage_reconciler.ledger import ids
from moorage_reconciler.ledger.fencing import note_heard
from moorage_reconciler.ledger.unbooked import note_domains
from moorage_reconciler.model import catalogue
from moorage_reconciler.model.catalogue import FLAVORS, Flavor
from moorage_reconciler.model.errors import Conflict, Unavailable
from moorage_reconciler.model.evidence import Evidence, Scan
from moorage_reconciler.model.host import HOSTS
from moorage_reconciler.model.instance import INSTANCES, ORDERS_BY_HOST
from moorage_reconciler.model.token import Caller
from tests.simulation.invariants import Violation, require
from tests.simulation.launching import invariants
from tests.simulation.launching.hypervisor import Hypervisor
from tests.support.agents import SimAgent, host_tree
from tests.support.ledgers import ManualClock, MemoryStore, memory_ledger

STEPS = 22
SIZES = {1: 4, 2: 40, 3: 36, 4: 10, 6: 6, 12: 2, 30: 2}
"""How many fleets in 100 have so many hosts."""
MOST_LAUNCHES = 3
ROUNDS_TO_SETTLE = 30
CPUS = 4
VCPUS = {"tiny": 1, "small": 2, "large": 4}
ACTIONS = ("start", "stop", "reboot", "resize", "attach", "detach")
PROJECT = "shop"
ADMIN = Caller("operator", None, frozenset(["admin"]))


def simulate(seed, kind=None):
    """Returns a count of what happened, or raises Violation."""
    sim, numbers = (kind or Simulation)(seed), itertools.count(1)
    try:
        with (
            mock.patch.object(uuid, "uuid4", lambda: uuid.UUID(int=next(numbers))),
            mock.patch.object(ids, "urandom", lambda size: next(numbers).to_bytes(size)),
        ):
            asyncio.run(sim.run())
    except Violation as violation:
        raise Violation(f"seed {seed}, after {' '.join(sim.story)}: {violation}") from None
    return sim.tally


def _fill_catalogue(draft):
    for name, vcpus in VCPUS.items():
        draft.put(FLAVORS, Flavor(name, vcpus, 2048))
    draft.put(catalogue.VOLUMES, catalogue.Volume("data", PROJECT, "pool", "data"))


@functools.cache
def _prepared(size, migration):
    """The records of a fleet with a flavor and a strict group, and the IDs of its hosts."""
    tree = replace(host_tree("flat", nodes=1, cpus=CPUS), launches=True)
    tree = replace(tree, abilities=(POWER, RESIZE, VOLUMES, MIGRATE, PORTS), migration=migration)
    store, agents = MemoryStore(), [SimAgent(f"h{n}", tree) for n in range(size)]

    async def fill():
        async with memory_ledger(store) as ledger:
            tracker = Tracker(ledger, Evidence(), LaunchConfig)
            for agent in agents:
                await agent.sync(SyncService(ledger, tracker.reports))
            await tracker.catch_up()
            await ledger.write(_fill_catalogue)
            group = NewGroup("apart", satisfaction="strict")
            await GroupService(ledger, tracker.caught_up).create(ADMIN, PROJECT, group)

    asyncio.run(fill())
    return store.records, [agent.host_id for agent in agents]


class Simulation:
    cpus, checks, migration = CPUS, invariants, None

    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.is_seldom_behind = seed % 5 in (0, 2)
        """In the other runs every launch waits for a round of the scheduler, as in a backlog."""
        self.marks_restores = seed % 4 == 3
        """As `moorage db restore` does. The other runs restore with the database's own tools."""
        (size,) = rng.choices(list(SIZES), list(SIZES.values()))
        records, ids = _prepared(size, self.migration)
        self.hosts = [Hypervisor(id, rng.choice([0, 0, 0.1, 0.5])) for id in ids]
        self.config = LaunchConfig(max_attempts=rng.choice([2, 3, 3]))
        self.group = rng.choice([None, "apart"])
        self.launches = rng.randint(1, MOST_LAUNCHES + size // 4)
        self.clock, self.store = ManualClock(), MemoryStore()
        self.store.records = dict(records)
        self.backups, self.late, self.deleted = [], [], set()
        self.tally, self.story = Counter({f"{size} hosts": 1}), []
        self.process, self.faults = contextlib.AsyncExitStack(), True
        # Each run leaves some kinds of event out, so that the others go deeper.
        events = {self.launch: 4, self.delete: 1, self.crash_in_a_commit: 0.7, self.restart: 0.7}
        events |= {self.crash_an_agent: 0.5, self.disable: 0.7, self.deliver_late: 2}
        events = {each: weight for each, weight in events.items() if rng.random() < 0.6}
        events |= {self.poll: 2, self.work: 2, self.report: 2, self.scan: 1, self.exchange: 7}
        events |= {self.cut_or_mend: 3, self.wait: 1, self.spell: 3, self.restore: 2 * (seed % 2)}
        opening = []
        if seed % 3 == 2:  # These runs are about guests that have been launched.
            opening, events[self.act] = [self.launch, self.spell, self.spell, self.act], 9
        self.events = opening + rng.choices(list(events), list(events.values()), k=STEPS)

    async def run(self):
        async with self.process:
            await self._start()
            self.rng.choice(self.hosts).is_linked = self.rng.random() < 0.6
            await self._pass(self.rng.choice([1, 160, 160]))
            for event in (self.launch, *self.events):
                await self._happen(event)
            await self._stop_faults()

    async def _happen(self, event):
        self.story.append(event.__name__)
        try:
            await event(self._busy_host())
            if self.rng.random() < 0.7:
                await self._run_workers()
        except Unavailable:
            self.tally["crash"] += 1
            await self._start()
        if self.ledger.commits != self.checked_at:
            self.checked_at = self.ledger.commits
            self.checks.check_books(self)
            if self.rng.random() < (0.1 if self.backups else 0.6):
                self.backups.append(dict(self.store.records))

    def _busy_host(self):
        ordered = self.ledger.fleet.postings(ORDERS_BY_HOST)
        busy = [each for each in self.hosts if each.id in ordered or each.orders]
        return self.rng.choice(busy if busy and self.rng.random() < 0.8 else self.hosts)

    async def _start(self):
        await self.process.aclose()
        self.store.fail, self.checked_at = None, -1
        self.clock.advance(self.rng.uniform(-60, 60))  # The next machine's clock differs.
        self.ledger = await self.process.enter_async_context(memory_ledger(self.store, self.clock))
        self.tracker = Tracker(self.ledger, Evidence(), lambda: self.config)
        self.scheduler = Scheduler(self.tracker)
        self.placing_at_once = self.scheduler if self.is_seldom_behind else None
        self.instances = InstanceService(self.tracker, scheduler=self.placing_at_once)
        self.mover = Mover(self.tracker, self.scheduler)
        self.builds = BuildService(self.tracker, asyncio.Event())

    async def _run_workers(self):
        await self.tracker.catch_up()
        if any(each.is_pending for each in self.ledger.fleet.all(INSTANCES)):
            await self.scheduler.schedule_pending()
        await self.mover.start_due()  # A resize may ask for a move.

    async def _pass(self, seconds):
        self.clock.advance(seconds)
        for host in self.hosts:
            await self.scan(host)
        self.tracker.tick()

    async def _send(self, host, deliver):
        """Now, or never, or late. A message that arrives now may arrive again."""
        if self.faults and self.rng.random() < 0.2:
            self.late.append(deliver)
        if host.is_linked and not (self.faults and self.rng.random() < 0.1):
            await deliver()

    async def launch(self, _host):
        if self.tally["launch"] < self.launches:
            self.tally["launch"] += 1
            launcher = "external" if self.rng.random() < 0.05 else "moorage"
            wanted = NewInstance("vm", "small", launcher=launcher, placement_group=self.group)
            await self.instances.create(ADMIN, PROJECT, wanted, None)

    async def delete(self, _host):
        if ids := sorted(self.ledger.fleet.records(INSTANCES)):
            await self._delete(self.rng.choice(ids))

    async def _delete(self, id):
        self.deleted.add(id)
        await self.instances.delete(ADMIN, PROJECT, id)

    async def act(self, _host):
        rng, service = self.rng, WishService(self.tracker, self.mover)
        active = sorted(each.id for each in self.ledger.fleet.all(INSTANCES) if each.built_at)
        if not active:
            return
        id, action = rng.choice(active), rng.choice(ACTIONS)
        if action in ("attach", "detach"):
            has_it = self.ledger.fleet.get(INSTANCES, id).attached_volumes
            action = "detach" if has_it else "attach"
        who = ADMIN, PROJECT, id, None
        self.story.append(f"({action})")
        self.tally[f"asked {action}"] += 1
        try:
            if action == "resize":
                await service.resize(*who, NewSize(flavor=rng.choice(list(VCPUS))))
            elif action in ("attach", "detach"):
                await service.volume(*who, action, VolumeChange("data"))
            else:
                await service.power(*who, action, Shutdown(force=rng.random() < 0.5))
        except Conflict as refusal:
            self.tally[f"asked {action}"] -= 1
            self.tally[refusal.body.code] += 1

    async def restart(self, _host):
        await self._start()

    async def restore(self, _host):
        """Unless it is marked, backups of the future that it loses go with it."""
        if self.backups:
            chosen = self.rng.randrange(len(self.backups))
            await self.process.aclose()
            self.store.records, self.store.fail = dict(self.backups[chosen]), None
            if self.marks_restores:
                mark_restored(self.store)
            else:
                del self.backups[chosen + 1 :]
            self.tally["restore"] += 1
            await self._start()
            worst = self.rng.random() < 0.5  # Those that know of a guest are out of touch.
            for host in self.hosts:
                knows = any(map(host.has_run, host.domains))
                host.is_linked = not knows if worst else self.rng.random() < 0.8
            for _ in range(3 * worst):
                await self._round(50)

    async def crash_in_a_commit(self, _host):
        self.store.fail = self.rng.choice(["before", "after"])

    async def crash_an_agent(self, host):
        host.crash()

    async def disable(self, host):
        known = self.ledger.fleet.get(HOSTS, host.id)
        await self.ledger.write(lambda d: d.put(HOSTS, replace(known, disabled=not known.disabled)))

    async def cut_or_mend(self, host):
        host.is_linked = not host.is_linked

    async def wait(self, _host):
        await self._pass(self.rng.choice([20, 100, 250, 250, 2000]))

    async def deliver_late(self, _host):
        if self.late:
            self.tally["late"] += 1
            await self.late.pop(self.rng.randrange(len(self.late)))()

    async def poll(self, host):
        """Orders come by one connection, so an answer that is late holds up the next."""
        if host.late_orders is not None:
            host.orders, host.late_orders = host.late_orders, None
        elif host.is_linked:
            orders = (await self.builds.exchange(BuildsRequest(host.id))).orders
            if self.faults and self.rng.random() < 0.15:
                host.late_orders = orders
            else:
                host.orders = orders

    async def work(self, host):
        host.hangs = False
        self.tally += host.work(self.rng)
        self.checks.check_host(self, host)

    async def report(self, host):
        if progress := host.progress():
            await self._send(host, lambda: self.builds.exchange(BuildsRequest(host.id, progress)))

    async def scan(self, host):
        (number, domains), asked, began = host.scan(), self.tracker, self.clock()

        async def deliver():
            if number <= host.newest_scan:
                return
            host.newest_scan, reports = number, self.tracker.reports
            # A ticket proves nothing to another reconciler than the one that gave it.
            since, old = began if asked is self.tracker else None, reports.of(host.id)
            news = None if domains == old.latest else domains
            seen = old.after(Scan(self.clock(), since, 60.0, {}, news))
            if self.ledger.fleet.get(HOSTS, host.id).fenced:
                await self.ledger.write(functools.partial(note_heard, host.id))
            if news or host.id not in reports:
                await self.ledger.write(lambda d: note_domains(d, host.id, seen.domains, (), since))
            reports[host.id] = seen

        await self._send(host, deliver)

    async def exchange(self, host):
        """An agent can hang just before it starts a guest, and then only its scans go on."""
        if self.faults and any(each.may_start for each in host.orders):
            host.hangs |= self.rng.random() < 0.3
        steps = (self.work, self.report, self.scan, self.poll)
        for step in [self.scan] if host.hangs else steps[:: self.rng.choice([1, -1])]:
            await step(host)

    async def spell(self, host):
        """Some minutes in which no link changes, so that hosts are replaced and guests start."""
        if self.rng.random() < 0.5:
            for each in self.hosts[:4]:
                each.is_linked = each is not host
        for _ in range(self.rng.randint(2, 5)):
            await self._round(110)

    async def _round(self, seconds):
        await self._pass(seconds)
        await self._run_workers()
        ordered = self.ledger.fleet.postings(ORDERS_BY_HOST)
        for host in [h for h in self.hosts if h.id in ordered or h.late_orders or h.progress()]:
            if host.is_linked:
                await self.exchange(host)
        await self._run_workers()

    async def _stop_faults(self):
        self.faults, self.store.fail = False, None
        self.story.append("and no more faults")
        for host in self.hosts:
            host.is_linked, host.flakiness = True, 0
            await self.work(host)
        for host in self.hosts if self.tally["restore"] else ():
            for id in sorted(host.stopped):  # As the note of a launch that it holds up asks.
                host.set_power(id, running=True)
        await self._settle()
        for each in self.ledger.fleet.all(INSTANCES):
            self.tally[each.error or each.status] += 1
        for id in sorted(self.ledger.fleet.records(INSTANCES)):
            await self._delete(id)
        await self._settle()
        self.checks.check_nothing_left(self)

    async def _settle(self):
        """No build may have to time out for it, though a reservation has to expire."""
        for _ in range(ROUNDS_TO_SETTLE):
            await self._round(50)
            self.checks.check_books(self)
            if not (why := self.checks.why_unsettled(self)):
                return
            if self.tally["restore"]:  # A guest that turns up after its delete needs another.
                for each in [each for each in self.ledger.fleet.all(INSTANCES) if each.deleting]:
                    await self._delete(each.id)
        require(False, why)
