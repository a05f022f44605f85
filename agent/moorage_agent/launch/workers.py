"""One thread for each instance that has work to do. That thread is the instance's lock."""

import contextlib
import threading
from collections.abc import Collection, Iterator

import structlog

from moorage_agent.gaps import Unreadable
from moorage_agent.launch.attempt import LocalAttempt
from moorage_agent.launch.build import GuestBuilder
from moorage_agent.launch.failures import Interrupted, NotHere
from moorage_agent.launch.host import BuildHost
from moorage_agent.launch.recheck import take_devices_again
from moorage_agent.launch.records import AttemptRecord
from moorage_agent.moves import adopted
from moorage_agent.sync import Backoff
from moorage_agent.tasks.runner import drop_task, run_task
from moorage_agent.virt.control import VirtError
from moorage_common.wire.builds import Order, Progress

log = structlog.get_logger()


def needs_work(order: Order, record: AttemptRecord | None) -> bool:
    if order.want == "run" and order.guest is None:
        return False
    if record is None:
        return True
    if record.phase == "cleaned":
        return False
    if record.phase == "active":
        return order.want == "delete" or order.left is not None
    return order.want != "run" or order.may_start or record.phase == "building"


def _is_unwinding(record: AttemptRecord) -> bool:
    return record.phase == "cleaning" or (record.phase == "building" and bool(record.failure))


class Workers:
    def __init__(self, site: BuildHost, stopping: threading.Event) -> None:
        self._site = site
        self._stopping = stopping
        self._lock = threading.Lock()
        self._orders: dict[str, Order] = {}
        self._tasks: dict[str, Order] | None = None
        """The orders that have one, by its ID. None until the reconciler has said."""
        self._threads: dict[str, threading.Thread] = {}

    def resume(self) -> None:
        """Clean-ups that were cut short need no order."""
        if self._site.settings.launches:
            self.restore_slices()
        with self._lock:
            self._start_due()

    def take(self, orders: Collection[Order]) -> None:
        """These replace all earlier orders."""
        builds = [e for e in orders if self._site.settings.launches or self._is_adopted(e)]
        tasks = {order.task.id: order for order in orders if order.task}
        if self._tasks and self._tasks.keys() - tasks.keys():
            self._site.rescan()  # The reconciler trusts only a scan from after a task's end.
        with self._lock:
            self._orders = {order.attempt: order for order in builds if not order.task}
            self._tasks = tasks
            self._start_due()

    @contextlib.contextmanager
    def holding(self, instance: str) -> Iterator[bool]:
        """Make the calling thread the instance's lock. False if it has a worker."""
        with self._lock:
            holder = self._threads.setdefault(instance, threading.current_thread())
        if holder is not threading.current_thread():
            yield False
            return
        try:
            yield True
        finally:
            with self._lock:
                del self._threads[instance]
                self._start_due()

    def progress(self) -> tuple[Progress, ...]:
        """Of what is ordered, and of what is unfinished although nobody asks for it."""
        builds = (
            record.progress()
            for record in self._attempts()
            if record.attempt in self._orders or record.phase not in ("active", "cleaned")
        )
        tasks = (
            Progress(
                order.instance,
                order.attempt,
                "active",
                task=record.progress(),
                functions=self._functions(order),
            )
            for id, order in (self._tasks or {}).items()
            if (record := self._site.tasks.get(id))
        )
        return (*builds, *tasks)

    def _functions(self, order: Order) -> dict[int, str]:
        records = self._site.records
        record = records.get(order.attempt) or records.active(order.instance)
        return record.functions if record else {}

    def join(self) -> None:
        with self._lock:
            threads = list(self._threads.values())
        for thread in threads:
            thread.join()

    def restore_slices(self) -> None:
        """vGPUs do not survive a reboot, and their guests could not be started without them."""
        for record in self._site.records.all():
            if record.phase == "active" and record.claim and record.claim.slices:
                try:
                    self._restore_slices(record)
                except (NotHere, OSError, Unreadable, VirtError) as error:
                    log.warning(
                        "a vGPU cannot be restored", instance=record.instance, error=str(error)
                    )

    def _restore_slices(self, record: AttemptRecord) -> None:
        try:
            own = LocalAttempt(self._site, record).domain()
        except VirtError:  # So soon after a boot, libvirtd may not be up.
            take_devices_again(self._site, record, None)
        else:
            if own and own.power == "off":
                take_devices_again(self._site, record, own)

    def _start_due(self) -> None:
        for instance in {order.instance for order in self._due()} - self._threads.keys():
            thread = threading.Thread(target=self._work, args=[instance], daemon=True)
            self._threads[instance] = thread
            thread.start()

    def _due(self) -> list[Order]:
        """Removals come first, since an instance's attempts share its UUID."""
        records = self._site.records
        unwinding = [
            Order(record.instance, record.attempt, "abandon")
            for record in self._attempts()
            if _is_unwinding(record)
        ]
        ordered = [
            each for each in self._orders.values() if needs_work(each, records.get(each.attempt))
        ]
        due = [*unwinding, *self._due_tasks(), *ordered]
        return sorted(due, key=lambda order: order.want == "run")

    def _due_tasks(self) -> list[Order]:
        """One that was withdrawn half done is wound up before the next begins."""
        if self._tasks is None:
            return []
        records = self._site.tasks
        begun = [each.order() for each in records.all() if each.state == "working"]
        return begun + [order for id, order in self._tasks.items() if not records.get(id)]

    def _attempts(self) -> list[AttemptRecord]:
        """A host that no longer allows launches leaves them as they are."""
        return [e for e in self._site.records.all() if self._site.settings.launches or e.adopted]

    def _is_adopted(self, order: Order) -> bool:
        record = self._site.records.get(order.attempt)
        return order.want != "run" and (order.adopted or bool(record and record.adopted))

    def _next(self, instance: str) -> Order | None:
        with self._lock:
            order = next((each for each in self._due() if each.instance == instance), None)
            if order and not self._stopping.is_set():
                return order
            del self._threads[instance]
            return None

    def _work(self, instance: str) -> None:
        backoff = Backoff(0.5, 30)
        while order := self._next(instance):
            try:
                self._follow(order)
            except Interrupted:
                continue
            except (VirtError, OSError, Unreadable) as error:
                log.warning("a build has to wait", instance=instance, error=str(error))
                self._stopping.wait(backoff.delay())
            except Exception:
                log.exception("internal error in a build", instance=instance)
                self._stopping.wait(backoff.delay())

    def _follow(self, order: Order) -> None:
        if order.task:
            self._follow_task(order.task.id)
            return
        if self._is_adopted(order):
            adopted.let_go(self._site, order)
            return
        attempt = LocalAttempt.of(self._site, order)
        if order.want == "delete":
            # A restored database may not know which attempt made the guest.
            for other in attempt.others():
                other.remove()
                attempt.note(kept=attempt.record.kept | other.record.kept)
            attempt.remove()
        elif order.left:
            if order.lives_on and attempt.was_not_taken():
                raise VirtError("no other host has its disk, though it was evacuated")
            for other in attempt.others():
                if other.record.move == order.left:
                    other.leave(order.left)
                    attempt.note(kept=attempt.record.kept | other.record.kept)
            attempt.leave(order.left)
        elif order.want == "abandon":
            attempt.roll_back()
        elif order.guest and attempt.record.phase != "active":
            GuestBuilder(attempt, order.guest, lambda: self._latest(order)).run()

    def _follow_task(self, id: str) -> None:
        def check() -> None:
            if id not in (self._tasks or ()) or self._stopping.is_set():
                raise Interrupted

        if latest := (self._tasks or {}).get(id):
            run_task(self._site, latest, check)
        elif record := self._site.tasks.get(id):
            drop_task(self._site, record)

    def _latest(self, order: Order) -> Order:
        """An attempt that has dropped out of the orders is left where it is."""
        latest = self._orders.get(order.attempt)
        if latest is None or self._stopping.is_set():
            raise Interrupted
        return latest
