"""The durable record of each task. It outlasts the order, so that no task is ever done twice."""

from typing import Literal

from msgspec.structs import replace

from moorage_agent.launch.records import RecordFolder
from moorage_agent.stored import Versioned
from moorage_common.wire.base import Uuid
from moorage_common.wire.builds import Order, Task, TaskProgress
from moorage_common.wire.first_boot import Seed
from moorage_common.wire.migration import MoveProgress


class TaskRecord(Versioned, frozen=True):
    instance: Uuid
    attempt: Uuid
    task: Task
    state: Literal["working", "done", "failed"] = "working"
    stage: str = ""
    """Where it resumes after a kill. Each kind of task names its own."""
    reason: str = ""
    detail: str = ""
    warnings: tuple[str, ...] = ()
    was_running: bool = False
    running: bool | None = None
    """When it ended."""
    old_xml: str = ""
    """The definition to fall back to."""
    move: MoveProgress | None = None

    def order(self) -> Order:
        return Order(self.instance, self.attempt, "run", task=self.task)

    def progress(self) -> TaskProgress:
        return TaskProgress(
            self.task.id,
            self.state,
            self.reason,
            self.detail,
            self.warnings,
            self.running,
            self.move,
        )


class TaskRecords(RecordFolder[TaskRecord]):
    kind = TaskRecord

    def put(self, record: TaskRecord) -> TaskRecord:
        """The record of a task that has ended outlives its instance, and secrets must not."""
        if self._has_ended(record):
            record = replace(record, task=_without_secrets(record.task))
        return super().put(record)

    def _key(self, record: TaskRecord) -> str:
        return record.task.id

    def _has_ended(self, record: TaskRecord) -> bool:
        return record.state != "working"

    def is_damaged(self, id: str) -> bool:
        return self.get(id) is None and self._path(id).exists()


def _without_secrets(task: Task) -> Task:
    if guest := getattr(task, "guest", None):
        volumes = tuple(replace(each, remote=None) for each in guest.volumes)
        return replace(task, guest=replace(guest, seed=Seed(), volumes=volumes))
    if volume := getattr(task, "volume", None):
        return replace(task, volume=replace(volume, remote=None))
    return task
