"""Each simulation again, with a port for every guest in a service that fails in every way."""

from moorage_common.wire.instances import NewInstance
from moorage_reconciler.instances.instances import InstanceService
from moorage_reconciler.instances.linker import Linker
from moorage_reconciler.instances.sources import StepFailed
from moorage_reconciler.model.host import HOSTS
from moorage_reconciler.model.instance import INSTANCES
from moorage_reconciler.model.link import LINKS
from tests.simulation.invariants import require
from tests.simulation.launching.evacuating import EvacuatingSimulation
from tests.simulation.launching.moving import MovingSimulation
from tests.simulation.launching.simulation import ADMIN, PROJECT, Simulation
from tests.support.outside import Outside

_STEPS_AT_A_TIME = 4


class _Linking:
    def __init__(self, seed):
        super().__init__(seed)
        self.outside = Outside()
        self.outside.before, self.outside.after = self._before, self._after
        self._trouble = self.rng.choice([0, 0.05, 0.2])
        self._slow_step = self.rng.choice([None, "connect", "connect", "activate", "disconnect"])

    def _strikes(self, fault):
        strikes = self.faults and self.rng.random() < self._trouble
        self.tally[fault] += strikes
        return strikes

    async def _before(self, step, _link, _host):
        is_slow = self.faults and step == self._slow_step and self.rng.random() < 0.97
        if is_slow or self._strikes("service away"):
            raise StepFailed("it is away")
        if step == "connect" and self._strikes("step refused"):
            raise StepFailed("no", refused=True, elsewhere=True)

    async def _after(self, step, _link, _host):
        self.tally[f"made {step}"] += 1
        if self._strikes("answer lost"):
            raise StepFailed("no answer")
        if self._strikes("killed in a step"):
            self.store.fail = "before"

    async def _start(self):
        await super()._start()
        sources = self.outside.sources(self.ledger)
        self.instances = InstanceService(self.tracker, sources, self.placing_at_once)
        self.linker = Linker(self.tracker, sources.services)

    async def launch(self, _host):
        if self.tally["launch"] < self.launches:
            self.tally["launch"] += 1
            wanted = NewInstance("vm", "small", None, ("outside",), placement_group=self.group)
            await self.instances.create(ADMIN, PROJECT, wanted, None)

    async def _run_workers(self):
        for _ in range(_STEPS_AT_A_TIME):
            await super()._run_workers()
            if not (due := sorted(each.key for each in self.ledger.fleet.all(LINKS) if each.step)):
                break
            for key in due:
                await self.linker.step(key)
            self._check_ports()

    async def work(self, host):
        await super().work(host)
        self._check_ports()

    def _bindings(self, id):
        kept = self.outside.kept.get(f"{id}/0")
        return kept and ({each.host for each in kept.hosts.values()}, kept.active_on)

    def _check_ports(self):
        """A restore forgets guests, and what it has decided meanwhile may be about their ports."""
        for host in () if self.tally["restore"] else self.hosts:
            for id in filter(host.runs, host.domains):
                bound, _ = self._bindings(id) or ((), None)
                require(host.id in bound, f"{id} runs where its port is not bound")

    async def _settle(self):
        await super()._settle()
        await self._run_workers()
        fleet = self.ledger.fleet
        for each in () if self.tally["restore"] else fleet.all(INSTANCES):
            there = each.host and ({each.host}, fleet.get(HOSTS, each.host).name)
            if each.status == "ACTIVE" or not each.holds_attachments:
                require(self._bindings(each.id) == there, f"the port of {each.id} is astray")

    async def _stop_faults(self):
        await super()._stop_faults()
        require(not self.ledger.fleet.all(LINKS), "a link is left when all is deleted")
        require(self.tally["restore"] or not self.outside.kept, "a port is left")


class LinkedLaunches(_Linking, Simulation):
    pass


class LinkedMoves(_Linking, MovingSimulation):
    pass


class LinkedEvacuations(_Linking, EvacuatingSimulation):
    pass
