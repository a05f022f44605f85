"""The whole reconciler in this process, with simulated hosts that build what they are told."""

import asyncio
import contextlib
import time
from typing import ClassVar

import msgspec
from msgspec.structs import replace

from moorage_common.wire import builds
from moorage_common.wire.builds import BUILDS_PATH, BuildsRequest, BuildsResponse, Progress
from moorage_common.wire.domain import Domain, MemoryRange
from moorage_reconciler.app.config import ServerConfig
from moorage_reconciler.app.parts import working
from moorage_reconciler.instances.config import LaunchConfig
from moorage_reconciler.instances.restoring import mark_restored
from moorage_reconciler.instances.tracker import Tracker
from moorage_reconciler.model.consumer import CONSUMERS
from tests.support.agents import SimAgent, host_tree
from tests.support.ledgers import ManualClock, MemoryStore, reconciler

INSTANCES = "/v1/projects/web/compute/instances"
TENANT = {"X-Auth-Token": "dev:web", "X-Roles": "member"}

_ABILITIES = (builds.POWER, builds.RESIZE, builds.VOLUMES, builds.PORTS, builds.RELAYED_IMAGES)
_ABILITIES += ("rbd-volumes", "iscsi-volumes", "share-volumes")


class SimBuilder(SimAgent):
    """Each `work` takes every order one stage further. Set `failure` to fail every build."""

    built: ClassVar = set()
    """The UUIDs of domains that any builder made. Like a real domain's marks, they migrate."""

    def __init__(self, name, tree=None, launches=True):
        abilities = _ABILITIES if launches else ()
        super().__init__(name, replace(tree or host_tree(), launches=launches, abilities=abilities))
        self.failure = self.task_failure = None
        self.tasks = {}
        """Those that it has carried out, by ID."""
        self.stages = {}
        self.destroyed = []

    async def exchange(self, http, *progress, **options):
        body = msgspec.json.encode(BuildsRequest(self.host_id, progress, **options))
        answer = (await http.post(BUILDS_PATH, content=body)).raise_for_status()
        return msgspec.json.decode(answer.content, type=BuildsResponse)

    async def orders(self, http):
        return (await self.exchange(http)).orders

    async def work(self, http):
        progress = [self.obey(order) for order in await self.orders(http)]
        await self.exchange(http, *progress)
        await self.sync(http)
        return bool(progress)

    def obey(self, order):
        def say(state, **more):
            self.stages[order.attempt] = state
            return Progress(order.instance, order.attempt, state, **more)

        if order.task:
            return Progress(order.instance, order.attempt, "active", task=self._carry_out(order))
        stage = self.stages.get(order.attempt)
        ours = order.instance in self.built
        if order.want == "delete" and ours and self.domains.pop(order.instance, None):
            self.destroyed.append(order.instance)
        if order.want != "delete" and stage == "active":
            return say("active")
        if order.want != "run":
            return say("cleaned")
        if stage is None:
            return say("building", step="networking")
        if self.failure:
            return say("cleaned", failure=self.failure)
        if not order.may_start:
            return say("ready", step="spawning")
        self.built.add(order.instance)
        self.start(self._domain(order.instance, order.guest))
        return say("active", step="spawning")

    def _carry_out(self, order):
        task, old = order.task, self.domains[order.instance]
        if self.task_failure:
            return builds.TaskProgress(task.id, "failed", self.task_failure)
        if task.id not in self.tasks:
            self.tasks[task.id] = task
            if isinstance(task, builds.ResizeTask):
                self.start(replace(self._domain(order.instance, task.guest), state=old.state))
            elif isinstance(task, builds.StartTask | builds.StopTask):
                stops = isinstance(task, builds.StopTask)
                self.start(replace(old, state="shutoff" if stops else "running"))
        running = self.domains[order.instance].state == "running"
        return builds.TaskProgress(task.id, "done", running=running)

    def _domain(self, id, guest):
        """Pinned and bound as its allocations say."""
        providers = {each.key: each for each in self.tree.providers}
        pinning, memory, devices = [], [], []
        for key, held in guest.allocations.items():
            provider = providers[key]
            nodes = (provider.numa_node,) if provider.kind == "numa" else ()
            pinning += [provider.shared_cpus] * held.get("VCPU", 0)
            pinning += [(cpu,) for cpu in provider.dedicated_cpus[: held.get("PCPU", 0)]]
            if mb := held.get("MEMORY_MB"):
                memory.append(MemoryRange(mb, None, nodes))
            if pages := held.get("CUSTOM_HUGEPAGES_2M"):
                memory.append(MemoryRange(2 * pages, 2048, nodes))
            devices += list(provider.functions)[: sum(held.values())]
        shape = {"pinning": tuple(pinning), "pci_devices": tuple(devices), "disk_gb": guest.disk_gb}
        return Domain(id, guest.name, "running", guest.vcpus, tuple(memory), **shape)


def tracker_of(parts):
    owners = (getattr(each, "__self__", None) for each in parts.workers)
    return next(each for each in owners if isinstance(each, Tracker))


class Site:
    """`async with Site(max_attempts=2) as site`. The keywords are those of `[launch]`."""

    def __init__(self, **launch):
        self.config = ServerConfig(launch=msgspec.convert(launch, LaunchConfig))
        self.store, self.clock = MemoryStore(), ManualClock()
        self.hosts = {}

    async def __aenter__(self):
        await self._start()
        await self.flavor("small")
        return self

    async def __aexit__(self, *_):
        await self._stack.aclose()

    @contextlib.asynccontextmanager
    async def started(self):
        """On a `store` that already has its records."""
        await self._start()
        async with self._stack:
            yield

    async def _start(self):
        self._stack = contextlib.AsyncExitStack()
        running = reconciler(self.config, self.store, self.clock)
        self.parts, self.http = await self._stack.enter_async_context(running)
        await self._stack.enter_async_context(working(self.parts.workers))
        self.tracker = tracker_of(self.parts)
        self._ticked_at = self.clock.now

    async def restart(self, records=None):
        """No host has reported afterwards. `records` is a backup of `store.records` to restore."""
        await self._stack.aclose()
        if records is not None:
            self.store.records = dict(records)
        await self._start()

    async def restore(self, records):
        """As `moorage db restore` does it, which unlike a database's own tools leaves its marks."""
        backup = MemoryStore()
        backup.records = dict(records)
        mark_restored(backup)
        await self.restart(backup.records)

    @property
    def claims(self):
        return self.parts.ledger.fleet.records(CONSUMERS)

    async def host(self, name, launches=True, **tree):
        self.hosts[name] = SimBuilder(name, host_tree(**tree), launches)
        await self.hosts[name].sync(self.http)
        await self.tracker.caught_up()
        return self.hosts[name]

    async def add(self, kind, /, **body):
        answer = await self.http.post(f"/v1/{kind}s", json=body)
        assert answer.status_code == 201, answer.text

    async def flavor(self, name, vcpus=2, ram=2048, disk=10, specs=None):
        size = {"vcpus": vcpus, "ramMb": ram, "diskGb": disk}
        await self.add("flavor", name=name, **size, extraSpecs=specs or {})

    async def ask(self, headers=TENANT, **fields):
        body = {"name": "vm", "flavor": "small"} | fields
        return await self.http.post(INSTANCES, json=body, headers=headers)

    async def create(self, **fields):
        """Its view for an administrator, once the scheduler has decided."""
        answer = await self.ask(**fields)
        assert answer.status_code == 202, answer.text
        return await self.until(answer.json()["id"], lambda v: "host" in v or v["fault"])

    async def show(self, id, headers=None):
        """None if it is gone. If the clock has jumped, the tracker's next tick comes first."""
        if self.clock.now - self._ticked_at > 1:
            self._ticked_at = self.clock.now
            self.tracker.tick()
            await self.tracker.catch_up()
        answer = await self.http.get(f"{INSTANCES}/{id}", headers=headers)
        return None if answer.status_code == 404 else answer.raise_for_status().json()

    async def until(self, id, condition):
        deadline = time.monotonic() + 60
        while not condition(view := await self.show(id)):
            assert time.monotonic() < deadline, view
            await asyncio.sleep(0.001)
        return view

    async def delete(self, id):
        return (await self.http.delete(f"{INSTANCES}/{id}")).raise_for_status().json()

    async def events(self, id, headers=None):
        answer = await self.http.get(f"{INSTANCES}/{id}/events", headers=headers)
        return answer.raise_for_status().json()["events"]

    async def used(self):
        return (await self.http.get("/v1/projects/web/compute/quota")).json()["used"]

    async def build(self, *names):
        """Let these hosts, or all, work until none has an order."""
        for _ in range(50):
            if not any([await self.hosts[name].work(self.http) for name in names or self.hosts]):
                return
        raise AssertionError("the orders never end")

    async def heal(self, apply=True):
        for host in [*self.hosts.values()] * 2:
            await host.sync(self.http)
        body = {"apply": apply, "graceSeconds": 0}
        return (await self.http.post("/v1/heal", json=body)).raise_for_status().json()
