"""What the features of a reconciler share, what each adds to it, and running that."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import structlog
from apscheduler.schedulers.asyncio import AsyncIOScheduler
from starlette.types import ASGIApp

from moorage_common.errors import MoorageError
from moorage_reconciler.app.config import ServerConfig
from moorage_reconciler.instances.sources import LinkService
from moorage_reconciler.ledger.ledger import Ledger
from moorage_reconciler.ledger.metrics import MetricSource
from moorage_reconciler.model.errors import Unavailable
from moorage_reconciler.model.evidence import Evidence, HostEvidence
from moorage_reconciler.model.link import LinkKind
from moorage_reconciler.scheduling.ranking import Ranking

if TYPE_CHECKING:
    from moorage_reconciler.app.placement_conf import PlacementConf

Worker = Callable[[], Coroutine[Any, Any, None]]

_RESTART_SECONDS = 1.0
_WIND_UP_SECONDS = 1.0

log = structlog.get_logger()


@dataclass(frozen=True)
class Job:
    name: str
    interval: Callable[[], float]
    """Seconds from one start to the next."""
    run: Callable[[], Awaitable[object]]


@dataclass
class Parts:
    config: ServerConfig
    """Replaced on a reload, so hand a service a function that reads it."""
    ledger: Ledger
    state_dir: Path | None = None
    placement_conf: "PlacementConf | None" = None
    evidence: Evidence = field(default_factory=Evidence)
    witnesses: dict[str, HostEvidence] = field(default_factory=dict)
    """What agents on Nova's hypervisors have seen, by host name."""
    ranking: Ranking | None = None
    """Of the hosts, if this reconciler made one as a standby."""
    routes: list[object] = field(default_factory=list)
    link_services: dict[LinkKind, LinkService] = field(default_factory=dict)
    nova_events: ASGIApp | None = None
    """What Neutron posts to, if the networks are its."""
    jobs: list[Job] = field(default_factory=list)
    workers: list[Worker] = field(default_factory=list)
    """Each runs as a task for the whole term, and is started again if it ends."""
    metrics: list[MetricSource] = field(default_factory=list)
    stopping: asyncio.Event = field(default_factory=asyncio.Event)
    """Set when the term ends. A request that waits for something waits for this too."""


@contextlib.contextmanager
def scheduled(jobs: Sequence[Job]) -> Iterator[Callable[[], None]]:
    """A job never overlaps itself, and runs that were missed collapse into one.

    Gives a function that takes up changed intervals.
    """
    defaults = {"coalesce": True, "max_instances": 1, "misfire_grace_time": None}
    scheduler = AsyncIOScheduler(timezone="UTC", job_defaults=defaults)
    intervals: dict[str, float] = {}

    def reschedule() -> None:
        for job in jobs:
            if intervals.get(job.name) != (seconds := job.interval()):
                intervals[job.name] = seconds
                scheduler.add_job(
                    _run, "interval", [job], id=job.name, seconds=seconds, replace_existing=True
                )

    reschedule()
    scheduler.start()
    try:
        yield reschedule
    finally:
        scheduler.shutdown(wait=False)


async def _run(job: Job) -> None:
    try:
        await job.run()
    except MoorageError as error:
        log.warning("job did not finish", job=job.name, cause=str(error))


@contextlib.asynccontextmanager
async def working(workers: Sequence[Worker]) -> AsyncIterator[None]:
    """No worker outlives it, even one that swallows its cancellation or fails on the way out."""
    ended = asyncio.Event()
    tasks = {asyncio.create_task(_keep_running(worker, ended)) for worker in workers}
    try:
        yield
    finally:
        ended.set()
        while tasks:
            for task in tasks:
                task.cancel()
            _, tasks = await asyncio.wait(tasks, timeout=_WIND_UP_SECONDS)


async def _keep_running(worker: Worker, ended: asyncio.Event) -> None:
    while True:
        try:
            await worker()
        except Unavailable:
            pass  # The ledger has said why.
        except Exception:
            log.exception("worker failed")
        if ended.is_set():
            return
        await asyncio.sleep(_RESTART_SECONDS)
