"""One seeded run: the real sync, heal and undo services and the real ledger, under faults.

The world keeps to the assumptions in docs/healing.md and to nothing else.
"""

import asyncio
import contextlib
import random
from collections import Counter

import msgspec

from moorage_common.wire.heal import HealRequest, LiftHolds
from moorage_reconciler.heal.config import HealConfig
from moorage_reconciler.heal.healer import Healer
from moorage_reconciler.heal.journal import Journal
from moorage_reconciler.heal.runs import Runs
from moorage_reconciler.hosts.sync import SyncService
from moorage_reconciler.ledger.claims import ClaimRefused, write_claims
from moorage_reconciler.model.consumer import CONSUMERS, INSTANCE, Consumer
from moorage_reconciler.model.errors import Unavailable
from moorage_reconciler.model.evidence import Evidence
from moorage_reconciler.model.healing import DOUBTS
from moorage_reconciler.model.host import HOSTS
from moorage_reconciler.model.journal import JournalEntry
from moorage_reconciler.model.on_host import providers_of
from moorage_reconciler.usage.domain import measure_domain
from tests.simulation import events, in_use, invariants
from tests.simulation.invariants import Violation, require
from tests.simulation.world import INTERVAL, LONG_INTERVAL, Machine
from tests.support.agents import domain
from tests.support.ledgers import ManualClock, MemoryStore, memory_ledger

STEPS = 50
PROJECT = "shop"
GRACE = 600.0
RELEASE_CAP = 1
ROUNDS_TO_CONVERGE = 3


def simulate(seed):
    """Returns a count of what happened, or raises Violation."""
    sim = Simulation(seed)
    try:
        asyncio.run(sim.run())
    except Violation as violation:
        raise Violation(f"seed {seed}, step {sim.step}: {violation}") from None
    return sim.tally


def _is_plain_leftover(copy, guest):
    is_plain = not (copy.pinning or copy.pci_devices or copy.memory[0].page_size_kib)
    return is_plain and copy.vcpus == guest.domain.vcpus and guest.domain.state == "running"


class WatchedStore(MemoryStore):
    """Checks each commit against the truth at the moment that it becomes durable."""

    def __init__(self, sim):
        super().__init__()
        self.sim = sim

    def _apply(self, batch):
        super()._apply(batch)
        entries = [msgspec.json.decode(row.body, type=JournalEntry) for row in batch.appended]
        for entry in entries:
            self.sim.tally[entry.action] += 1
            try:
                invariants.check_entry(self.sim, entry)
            except Violation as violation:
                self.sim.violations.append(f"{violation} ({entry.action}: {entry.why})")
        self.sim.violations += invariants.lost_without_a_trace(self.sim, batch, entries)


class InterruptedRuns(Runs):
    """Lets the world move between planning and writing, and in the middle of the writes."""

    def __init__(self, sim):
        super().__init__(sim.ledger)
        self.sim = sim

    async def write(self, run, groups, repair):
        written, middle = [], len(groups) // 2
        for part in filter(None, (groups[:middle], groups[middle:])):
            await self.sim.interrupt()
            written += await super().write(run, part, repair)
        return written


class Simulation:
    def __init__(self, seed):
        self.rng = random.Random(seed)
        # Without a grace period the scan rules stand alone, but guests must not migrate unseen.
        self.grace = 0.0 if seed % 4 == 3 else GRACE
        pool = "nfs" if seed % 3 == 1 else None
        intervals = {"h1": INTERVAL, "h2": INTERVAL, "h3": INTERVAL if seed % 5 else LONG_INTERVAL}
        self.machines = [Machine(name, self.rng, pool, each) for name, each in intervals.items()]
        self.arriving = None
        self.guests, self.held, self.pending = {}, set(), []
        self.repairing_runs, self.violations = [], []
        self.step, self.now, self.faults = 0, 0.0, True
        self.tally = Counter()
        self.clock, self.store = ManualClock(), WatchedStore(self)
        self.process = contextlib.AsyncExitStack()

    async def run(self):
        async with self.process:
            await self.restart()
            await self.tick(0)
            await self._claim_for_another_system()
            for _ in range(STEPS):
                await self._happen(events.EVENTS)
            await self._stop_faults()
            await self._converge()

    async def restart(self):
        await self.process.aclose()
        self.clock.advance(self.rng.uniform(-60, 60))  # The next machine's clock differs.
        self.ledger = await self.process.enter_async_context(memory_ledger(self.store, self.clock))
        self.evidence = Evidence()
        config = HealConfig(grace=self.grace, max_releases=RELEASE_CAP)
        self.sync = SyncService(self.ledger, self.evidence)
        self.healer = Healer(self.ledger, self.evidence, lambda: config, InterruptedRuns(self))
        self.undoer = Healer(self.ledger, self.evidence, lambda: config, Runs(self.ledger))
        for machine in self.machines:
            machine.forget()
            self.violations += in_use.wrongly_free(self, machine)
        self.ledger.watch(self._after_a_commit)

    def _after_a_commit(self, _changes, roots):
        for machine in self.machines:
            host = self.ledger.fleet.get(HOSTS, machine.agent.host_id)
            if host and (host.root in roots or host.pool in roots):
                self.violations += in_use.wrongly_free(self, machine)

    async def tick(self, seconds):
        self.now += seconds
        self.clock.advance(seconds)
        due = [each for each in self.pending if each[0] <= self.now]
        self.pending = [each for each in self.pending if each[0] > self.now]
        for _, guest, act in due:
            act()
            guest.busy = False
        for machine in self.machines:
            if machine.next_scan <= self.now:
                machine.next_scan = self.now + machine.agent.interval * machine.drift
                await self.report(machine)

    async def report(self, machine):
        self.step += 1
        if machine.link == "up":
            await machine.agent.get_ticket(self.sync)
        sent = *machine.scan(), self.step
        if machine.link != "down":
            machine.in_flight = [*machine.in_flight[-5:], sent]
        if machine.link == "up":
            await self.deliver(machine, *sent)

    async def deliver(self, machine, scan, listed, step):
        self.arriving = machine, scan.report.domains.domains
        try:
            answer = await machine.agent.deliver(self.sync, scan)
        except Unavailable:  # Its commit may have taken hold.
            machine.known = {each.uuid: each for each in in_use.reported(self, machine)}
            raise
        finally:
            self.arriving = None
        if answer.applied and step > machine.told_step:
            machine.told_step, machine.heard_at = step, self.now
            known = machine.known
            machine.hear(scan, listed)
            if machine.known != known:
                self.violations += in_use.wrongly_free(self, machine)

    async def heal(self):
        try:
            report = await self.healer.heal_unattended()
        except Unavailable:
            self.tally["crash"] += 1
            await self.restart()
            return
        if self.store.fail:  # The refused repairs wrote nothing, so the crash did not come.
            self.store.fail = None
        self.tally.update(each.outcome for each in report.findings)
        done = [each.action for each in report.findings if each.outcome == "done"]
        require(done.count("release") <= RELEASE_CAP, "a run released more than the cap")
        if done:
            self.repairing_runs.append(report.run)

    async def interrupt(self):
        self.store.fail = None
        if self.faults and self.rng.random() < 0.4:
            await self._happen(events.DURING_A_HEAL)
        if self.faults and self.rng.random() < 0.06:
            self.store.fail = self.rng.choice(["before", "after"])

    async def claim(self, guest, shape, machine, kind=INSTANCE):
        """Claim as a scheduler would. A rival, planned from the same books, races for the room."""
        fleet = self.ledger.fleet
        host = fleet.get(HOSTS, machine.agent.host_id)
        rows = measure_domain(shape, host, providers_of(host, fleet)).allocations
        mine, rival = (Consumer(u, PROJECT, "u", rows, kind) for u in (shape.uuid, "rival"))
        before = invariants.usage(fleet)
        claims = self.rng.sample([mine, rival], 2) if self.rng.random() < 0.3 else [mine]
        writes = [self.ledger.write(lambda d, c=each: write_claims(d, [c])) for each in claims]
        outcomes = await asyncio.gather(*writes, return_exceptions=True)
        assert all(each is None or isinstance(each, ClaimRefused) for each in outcomes), outcomes
        invariants.check_not_overbooked(fleet, before)
        await self.ledger.write(lambda draft: draft.delete(CONSUMERS, "rival"))
        granted = outcomes[claims.index(mine)] is None
        self.tally["claim" if granted else "claim refused"] += 1
        if granted and guest:
            guest.vouched, guest.project = True, PROJECT
        return granted

    def put(self, guest, shape, machine):
        self.step += 1
        guest.domain, guest.home, guest.changed_step = shape, machine, self.step
        guest.has_run_on.add(machine)
        machine.defined[guest.uuid] = shape

    def soon(self, guest, act, within=200):
        """By default well within the grace period, and at once if there is none."""
        if self.grace:
            guest.busy = True
            self.pending.append((self.now + self.rng.uniform(0, within), guest, act))
        else:
            act()

    def idle_guest(self):
        idle = [guest for guest in self.guests.values() if guest.alive and not guest.busy]
        idle = [guest for guest in idle if not guest.home.is_astray]
        return self.rng.choice(idle) if idle else None

    def destination(self, guest):
        """A host that was in touch lately, for a guest that is known where it is, or claimed."""
        target = self.rng.choice([each for each in self.machines if each is not guest.home])
        seen = self.evidence.get(target.agent.host_id)
        lately = self.grace and max(self.grace, 3 * target.agent.interval)
        in_touch = seen and self.clock.now - seen.listed_after < lately - 300
        claim = self.ledger.fleet.get(CONSUMERS, guest.uuid)
        booked = guest.home in invariants.machines_under(claim, invariants.roots_of(self))
        known = guest.home.agent.host_id in self.evidence.hosts_listing(guest.uuid)
        return target if in_touch and (known or booked) and not target.is_astray else None

    async def _claim_for_another_system(self):
        await self.claim(None, domain("other", 1, 512), self.machines[0], kind="MIGRATION")

    async def _happen(self, choices):
        self.step += 1
        (event,) = self.rng.choices(list(choices), list(choices.values()))
        await event(self)
        require(not self.violations, "; ".join(self.violations))
        invariants.check_books_balance(self.ledger.fleet)

    async def _stop_faults(self):
        """An operator also undefines the copies that heal cannot tell are idle, and lifts holds."""
        self.faults = False
        for _, _, act in self.pending:
            act()
        self.pending.clear()
        for machine in self.machines:
            machine.link, machine.libvirt, machine.unread = "up", "up", None
            machine.agent.interval, machine.next_scan = INTERVAL, 0.0
            for guest in self.guests.values():
                copy = machine.defined.get(guest.uuid)
                if copy and guest.home is not machine and not _is_plain_leftover(copy, guest):
                    del machine.defined[guest.uuid]
            await self.report(machine)
        await Journal(self.ledger).lift_holds(LiftHolds(all=True))
        self.held.clear()

    async def _converge(self):
        """A round is five minutes of reports and a heal. The last agrees to what is in doubt."""
        for rounds_left in reversed(range(ROUNDS_TO_CONVERGE)):
            await self.tick(150)
            await self.tick(150)
            agrees = self.ledger.fleet.all(DOUBTS) and not rounds_left
            request = HealRequest(apply=True, max_releases=100, grace_seconds=0 if agrees else None)
            await self.healer.heal(request, "operator")
            require(not self.violations, "; ".join(self.violations))
            if not (difference := invariants.difference_from_truth(self)):
                return
        raise Violation(f"the ledger did not converge: {difference}")
