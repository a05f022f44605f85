"""The launch simulation on shared storage, with power cuts, partitions and evacuations.

Only after a restore does QEMU's lock count, so otherwise the rules alone must keep to one copy.
"""

import contextlib
from collections import Counter
from unittest import mock

from moorage_common.wire import builds
from moorage_common.wire.builds import BuildsRequest, Progress, TaskProgress
from moorage_common.wire.instances import Shutdown
from moorage_common.wire.migration import Endpoint, MigrationSupport
from moorage_reconciler.instances.evacuation import fence_agent
from moorage_reconciler.instances.evacuation.config import EvacuationConfig, FenceConfig
from moorage_reconciler.instances.evacuation.evacuator import Evacuator
from moorage_reconciler.instances.evacuation.service import EvacuationService
from moorage_reconciler.instances.wishes import WishService
from moorage_reconciler.model.errors import Conflict
from moorage_reconciler.model.instance import IN_SERVICE, INSTANCES, INSTANCES_BY_STATUS
from tests.simulation.launching import evacuation_invariants
from tests.simulation.launching.hypervisor import Hypervisor
from tests.simulation.launching.simulation import ADMIN, PROJECT, STEPS, Simulation
from tests.support.ledgers import uuid_of


class SharingHypervisor(Hypervisor):
    """It keeps to docs/evacuation.md."""

    def __init__(self, id, flakiness, sim):
        self.sim, self.has_power = sim, True
        self.rebooted, self.standing_by = set(), set()
        super().__init__(id, flakiness)

    @property
    def is_linked(self):
        return self._is_linked and self.has_power

    @is_linked.setter
    def is_linked(self, value):
        self._is_linked = value

    def has_run(self, id):
        attempt = self.domains.get(id, (None,))[0]
        is_whole = attempt in self.standing_by or (attempt and self._state(attempt) == "active")
        return bool(is_whole) and attempt in self.sim.disks

    def cut_power(self):
        self.has_power = False
        self.crash()
        self.rebooted |= set(filter(self.runs, self.domains))
        self.domains = {id: (attempt, "shutoff") for id, (attempt, _) in self.domains.items()}

    def is_locked_out(self, id):
        others = (each for each in self.sim.hosts if each is not self)
        return self.sim.tally["restore"] and any(each.runs(id) for each in others)

    def set_power(self, id, running):
        self.rebooted.discard(id)
        super().set_power(id, running and not self.is_locked_out(id))

    def work(self, rng):
        if not self.has_power:
            return Counter()
        done = Counter()
        for id, (attempt, _) in list(self.domains.items()):
            if attempt in self.sim.marks and self._state(attempt) == "active":
                self._remove(id, attempt)
                done["cleaned unasked"] += 1
        for order in self.orders:
            is_its_own = self.domains.get(order.instance, (None,))[0] == order.attempt
            has_only_name = self.sim.names_of(order.instance) == [order.attempt]
            if order.lives_on and has_only_name and order.attempt not in self.sim.marks:
                done["kept the only disk"] += 1
            elif order.left and not (is_its_own and self.runs(order.instance)):
                self._remove(order.instance, order.attempt)
            elif order.want == "abandon" and order.attempt in self.standing_by and has_only_name:
                self._activate(order)
        return done + super().work(rng)

    def _do_task(self, order, rng):
        id, task = order.instance, order.task
        if not isinstance(task, builds.EvacuationTask):
            return super()._do_task(order, rng)
        if task.id in self.tasks:
            return "repeated"
        if rng.random() < 0.3 and self.sim.faults:
            return "slow"
        is_free = task.source not in self.sim.marks and not self.is_locked_out(id)
        if isinstance(task, builds.StandByTask):
            can = task.source in self.sim.disks and id not in self.domains
            can = can and order.attempt not in self.records
        else:
            can = order.attempt in self.standing_by
            can = can and task.source in self.sim.disks  # Or its directory is gone.
        if not (can and is_free) or rng.random() < self.flakiness:
            self.tasks[task.id] = TaskProgress(task.id, "failed", "it broke")
            return "failed an evacuation"
        if isinstance(task, builds.StandByTask):
            self.sim.drop_uncovered_backups(id, self.id)
            self.standing_by.add(order.attempt)
            self.domains[id], self.vcpus[id] = (order.attempt, "shutoff"), task.guest.vcpus
            self.records[order.attempt] = Progress(id, order.attempt, "building", "spawning")
            self.sim.disks[order.attempt] = id
        else:
            self.sim.checks.check_start(self.sim, id, task.run)
            self._activate(order)
            self.sim.marks.add(task.source)
            del self.sim.disks[task.source]
            self.set_power(id, task.run)
        self.tasks[task.id] = TaskProgress(task.id, "done", running=self.runs(id))
        return f"did {task.__struct_config__.tag}"

    def _activate(self, order):
        self.standing_by.remove(order.attempt)
        self.records[order.attempt] = Progress(order.instance, order.attempt, "active", "spawning")

    def _build(self, order, state, rng):
        if (came := super()._build(order, state, rng)) == "running":
            self.sim.disks[order.attempt] = order.instance
            self.sim.has_data.add(order.instance)
        return came

    def _remove(self, id, attempt, failure=None):
        super()._remove(id, attempt, failure)
        self.standing_by.discard(attempt)
        self.sim.disks.pop(attempt, None)

    def _state(self, attempt):
        return self.records[attempt].state


class EvacuatingSimulation(Simulation):
    checks = evacuation_invariants
    migration = MigrationSupport(Endpoint("any"), "kvm", "x86_64", storage=uuid_of("nfs"))

    def __init__(self, seed):
        super().__init__(seed)
        rng = self.rng
        self.hosts = [SharingHypervisor(each.id, each.flakiness, self) for each in self.hosts]
        self.disks, self.marks, self.has_data = {}, set(), set()
        """The instance behind each attempt's name for a disk, and the attempts that lost theirs."""
        fence = {each.id: FenceConfig("true", {"plug": each.id}) for each in self.hosts}
        self.fencing = EvacuationConfig(automatic=rng.random() < 0.3, fence=fence)
        events = {self.evacuate: 3, self.fail: 1.5, self.power_on: 2, self.act: 1, self.calm: 1}
        more = rng.choices(list(events), list(events.values()), k=STEPS)
        mixed = [rng.choice(pair) for pair in zip(self.events, more, strict=False)]
        self.events = [self.launch, self.calm, rng.choice([self.act, self.stop]), self.fail, *mixed]

    def names_of(self, id):
        return [attempt for attempt, instance in self.disks.items() if instance == id]

    def drop_uncovered_backups(self, id, host):
        """docs/launching.md says what only a marked restore is protected from."""
        self.backups = [
            each
            for each in self.backups
            if self.marks_restores
            or each.get((IN_SERVICE.name, host))
            or '"BUILD"' not in (each.get((INSTANCES.name, id)) or "")
        ]

    async def run(self):
        with mock.patch.object(fence_agent, "power_off", self._power_off):
            await super().run()

    async def _power_off(self, fence, _timeout):
        if self.rng.random() < 0.1:
            raise fence_agent.FenceFailed("it has no answer")
        next(each for each in self.hosts if each.id == fence.options["plug"]).cut_power()
        self.tally["fenced"] += 1

    async def _start(self):
        await super()._start()
        self.evacuator = Evacuator(self.tracker, self.scheduler, lambda: self.fencing)
        self.evacuations = EvacuationService(self.tracker, self.evacuator, lambda: self.fencing)

    async def _run_workers(self):
        await super()._run_workers()
        await self.evacuations.fence_due()
        await self.evacuator.restart_due()

    async def calm(self, _host):
        for each in self.hosts:
            each.is_linked = each.is_linked or not each.domains
        for _ in range(self.rng.randint(2, 6)):
            await self._round(20)

    async def stop(self, host):
        for each in self.ledger.fleet.find(INSTANCES_BY_STATUS, "ACTIVE")[:1]:
            with contextlib.suppress(Conflict):
                who = ADMIN, PROJECT, each.id, None
                await WishService(self.tracker, self.mover).power(*who, "stop", Shutdown())
        await self.calm(host)

    async def fail(self, host):
        """A partition or a power cut, for long enough that it counts as silent."""
        host = self.rng.choice([each for each in self.hosts if each.domains] or [host])
        for each in self.hosts[:4]:
            each.is_linked = True
        host.is_linked = False
        if self.rng.random() < 0.5:
            host.cut_power()
        await self._pass(200)
        if self.rng.random() < 0.7:
            await self.evacuate(host)

    async def evacuate(self, host):
        """An operator says --fenced only of a host that is off."""
        host = self.rng.choice([e for e in self.hosts if e.domains and not e.is_linked] or [host])
        fenced = not host.has_power and self.rng.random() < 0.5
        try:
            await self.evacuations.evacuate(host.id, "operator", fenced=fenced)
        except Conflict as refusal:
            self.tally[refusal.body.code] += 1

    async def power_on(self, _host):
        for host in [each for each in self.hosts if not each.has_power][:1]:
            host.has_power, host.is_linked = True, self.rng.random() < 0.7
            await self.exchange(host)

    async def poll(self, host):
        await super().poll(host)
        if host.is_linked and host.rebooted:
            asking = BuildsRequest(host.id, rebooted=tuple(sorted(host.rebooted)))
            for id in filter(host.has_run, (await self.builds.exchange(asking)).may_restart):
                host.set_power(id, running=True)
                self.tally["restarted"] += 1
            self.checks.check_host(self, host)

    async def _stop_faults(self):
        self.fencing = EvacuationConfig()
        building = {each.id for each in self.ledger.fleet.find(INSTANCES_BY_STATUS, "BUILD")}
        for host in self.hosts:
            host.has_power, host.stopped = True, set(filter(host.has_run, building))
        await super()._stop_faults()
