"""A host and its agent, which keeps to docs/building.md. Only its records outlast a crash."""

from collections import Counter

from moorage_common.wire import builds
from moorage_common.wire.builds import Failure, Progress, TaskProgress
from moorage_common.wire.domain import Domain, DomainList, MemoryRange

_BROKEN = Failure("block_device_mapping", "the disk could not be made", "it is full", True)
_EXISTS = Failure("networking", "a guest with this ID exists already", "by another attempt", False)
_MEMORY = (MemoryRange(2048, None, ()),)


class Hypervisor:
    def __init__(self, id, flakiness):
        self.id, self.flakiness = id, flakiness
        self.is_linked, self.hangs = True, False
        self.records = {}
        """By attempt, as the progress that it would report."""
        self.domains = {}
        """By instance: the attempt that defined it, and its state."""
        self.tasks = {}
        """By ID, likewise."""
        self.stopped, self.vcpus, self.with_volume = set(), {}, set()
        """What tasks have made of the guests."""
        self.orders, self.late_orders = (), None
        self.scans = self.newest_scan = 0
        self._listed = ({}, {}), DomainList()

    def runs(self, id):
        return id in self.domains and self.domains[id][1] == "running"

    def has_run(self, id):
        return self.runs(id) or id in self.stopped

    def set_power(self, id, running):
        self.domains[id] = self.domains[id][0], "running" if running else "shutoff"
        (self.stopped.discard if running else self.stopped.add)(id)

    def crash(self):
        self.orders, self.late_orders = (), None

    def progress(self):
        ordered = {each.attempt for each in self.orders if not each.task}
        tasks = tuple(
            Progress(each.instance, each.attempt, "active", task=self.tasks[each.task.id])
            for each in self.orders
            if each.task and each.task.id in self.tasks
        )
        return tasks + tuple(
            each
            for each in self.records.values()
            if each.attempt in ordered or each.state in ("building", "ready")
        )

    def scan(self):
        if self._listed[0] != (self.domains, self.vcpus):
            listed = tuple(
                Domain(id, "vm", state, self.vcpus.get(id, 2), _MEMORY, disk_gb=0, ours=True)
                for id, (_, state) in self.domains.items()
            )
            self._listed = (dict(self.domains), dict(self.vcpus)), DomainList(listed)
        self.scans += 1
        return self.scans, self._listed[1]

    def work(self, rng):
        """Take each order one step further, removals first. Counts what came of it."""
        done = Counter()
        for order in sorted(self.orders, key=lambda each: each.want == "run"):
            if order.task:
                done[self._do_task(order, rng)] += 1
                continue
            record = self.records.get(order.attempt)
            state = record and record.state
            if state == "cleaned" or (state == "active" and order.want != "delete"):
                continue
            if order.want == "run":
                done[self._build(order, state, rng)] += 1
            else:
                doomed = {order.attempt}
                if order.want == "delete":
                    doomed |= {a for a, r in self.records.items() if r.instance == order.instance}
                for attempt in sorted(doomed):
                    self._remove(order.instance, attempt)
                done[order.want] += 1
        return done

    def _do_task(self, order, rng):
        id, task = order.instance, order.task
        known = self.tasks.get(task.id)
        if known and known.state != "working":
            return "repeated"
        if known is None and rng.random() < 0.3:
            self.tasks[task.id] = TaskProgress(task.id, "working")
            return "began a task"
        cannot_reboot = isinstance(task, builds.RebootTask) and not self.runs(id)
        is_off_already = isinstance(task, builds.StopTask) and id in self.stopped
        flakiness = 0 if is_off_already else self.flakiness + 0.15
        if not self.has_run(id) or cannot_reboot or rng.random() < flakiness:
            self.tasks[task.id] = TaskProgress(task.id, "failed", "it broke")
            return "failed a task"
        match task:
            case builds.StartTask() | builds.StopTask():
                self.set_power(id, isinstance(task, builds.StartTask))
            case builds.ResizeTask():
                self.vcpus[id] = task.guest.vcpus
            case builds.AttachTask():
                self.with_volume.add(id)
            case builds.DetachTask():
                self.with_volume.discard(id)
        self.tasks[task.id] = TaskProgress(task.id, "done", running=self.runs(id))
        return f"did {task.__struct_config__.tag}"

    def _build(self, order, state, rng):
        id, attempt = order.instance, order.attempt
        if state == "ready" and not order.may_start:
            return "waited"
        maker, power = self.domains.get(id, (attempt, None))
        if maker != attempt or rng.random() < self.flakiness:
            self._remove(id, attempt, _BROKEN if maker == attempt else _EXISTS)
            return "failed"
        if state is None and rng.random() < 0.3:
            self.records[attempt] = Progress(id, attempt, "building", "networking")
            return "began"
        if power == "shutoff" and rng.random() < 0.3:
            power = "paused"
        else:
            power = "running" if power else "shutoff"
        self.domains[id] = attempt, power
        state = "active" if power == "running" else "ready"
        self.records[attempt] = Progress(id, attempt, state, "spawning")
        return power

    def _remove(self, id, attempt, failure=None):
        if id in self.domains and self.domains[id][0] == attempt:
            del self.domains[id]
            self.stopped.discard(id)
            self.with_volume.discard(id)
            self.vcpus.pop(id, None)
        self.records[attempt] = Progress(id, attempt, "cleaned", failure=failure)
