"""Taking turns as the active reconciler.

The fleet in memory lasts as long as the process, but each term builds the application anew. What
an earlier term knew about agents is worthless once another reconciler has been active in between.
"""

import asyncio
import contextlib
import functools
import gc
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, NamedTuple

import structlog

from moorage_common.local import ADMIN_TOKEN_FILE
from moorage_common.systemd import notify
from moorage_reconciler.access.auth import Authenticator, Fresh, NoAuth, TokenAuth
from moorage_reconciler.access.tokens import ensure_admin_token
from moorage_reconciler.api.dispatch import Dispatcher
from moorage_reconciler.app.build import build, build_standby
from moorage_reconciler.app.config import ServerConfig, ServerOptions
from moorage_reconciler.app.parts import Parts, Worker, scheduled, working
from moorage_reconciler.app.warm import keep_warm
from moorage_reconciler.instances.spare_ranking import SpareRanking
from moorage_reconciler.ledger.clock import steady_clock
from moorage_reconciler.ledger.follower import Follower
from moorage_reconciler.ledger.image_writer import SharedImageWriter, SqliteImageWriter
from moorage_reconciler.ledger.ledger import Ledger
from moorage_reconciler.ledger.metrics import MetricSource
from moorage_reconciler.model.errors import Conflict, Unavailable
from moorage_reconciler.openstack.transfer.importing import Importer
from moorage_reconciler.store.base import StoreError
from moorage_reconciler.store.lease import Lease
from moorage_reconciler.store.location import IMAGE_FILE
from moorage_reconciler.store.shared import SharedDatabase
from moorage_reconciler.store.sql import Database
from moorage_reconciler.store.sqlite import SqliteStore

if TYPE_CHECKING:
    from moorage_reconciler.app.placement_conf import PlacementConf

_LOOK_SECONDS = 0.1
_STATUS_SECONDS = 0.5
_ACTIVE = "active"

log = structlog.get_logger()


class Role(NamedTuple):
    parts: Parts
    application: Dispatcher


class Leadership:
    """The active reconciler during a term, and a standby between them."""

    def __init__(
        self,
        options: ServerOptions,
        config: ServerConfig,
        database: Database,
        placement_conf: "PlacementConf | None" = None,
    ) -> None:
        self.settled = asyncio.Event()
        """Set once it is active, or has loaded the ledger and knows that another is."""
        self.token_file = None if options.auth == "noauth" else options.state_dir / ADMIN_TOKEN_FILE
        self.lease: Lease | None = None
        self.follower: Follower | None = None
        """With the lease, on a database server."""
        self._options = options
        self._placement_conf = placement_conf
        self._database = database
        self._committer = ThreadPoolExecutor(1)
        self._reader = ThreadPoolExecutor(1, thread_name_prefix="follow")
        self._clock = steady_clock()
        self._ranking = SpareRanking(lambda: self.config.launch.signed_weights)
        self._workers: list[Worker] = []
        """Those that a reconciler on a server has in either role."""
        if isinstance(database, SharedDatabase):
            self.lease = database.lease
            image = options.state_dir / IMAGE_FILE
            self.follower = follower = Follower(database, self._clock, self._reader, image)
            warm = functools.partial(keep_warm, follower, self._ranking)
            writer = SharedImageWriter(follower, database, image)
            self._workers = [follower.keep_up, warm, writer.work]
        ledger = self.follower or Ledger(database, self._clock)
        self._parts = parts = Parts(config, ledger, None, placement_conf)
        self.standby = Role(parts, build_standby(parts, self._authenticator(ledger)))
        self.term: Role | None = None
        self._reschedule: Callable[[], None] = lambda: None
        self._polled_at = time.monotonic()
        self._resigned = asyncio.Event()
        self._in_term = asyncio.Lock()

    def close(self) -> None:
        """Wait for a commit or a load that is still under way."""
        self._committer.shutdown()
        self._reader.shutdown()

    @property
    def config(self) -> ServerConfig:
        return self._parts.config

    @property
    def metrics(self) -> list[MetricSource]:
        """Those that the process has in either role."""
        return self.standby.parts.metrics

    @property
    def last_progress(self) -> float:
        return max(self._polled_at, self._parts.ledger.last_turn)

    def reconfigure(self, config: ServerConfig) -> None:
        self._parts.config = self.standby.parts.config = config
        self._reschedule()

    async def run(self) -> None:
        async with contextlib.AsyncExitStack() as stack:
            if self.follower:
                await self._look_at_lease()  # A dead holder's time runs out during the load.
                with _long_lived_objects():
                    await self.follower.load()
                await stack.enter_async_context(working(self._workers))
            if self._placement_conf and self._placement_conf.policy:
                await stack.enter_async_context(working([self._placement_conf.policy.follow]))
            await self._take_turns()

    async def resign(self) -> None:
        """End the term, let a standby take over at once, and only follow from now on."""
        self._resigned.set()
        async with self._in_term:
            if self.lease:
                await asyncio.to_thread(self.lease.release)

    async def _take_turns(self) -> None:
        said = ""
        while True:
            try:
                async with self._in_term:
                    if await self._try_to_lead():
                        said = ""
                        await self._serve_a_term()
                why = "another reconciler is active"
            except (StoreError, Unavailable) as error:
                if not self.settled.is_set():
                    raise
                why = str(error)
            if why != said:
                log.info("standing by", cause=(said := why))
                notify(f"STATUS=standby: {why}")
            self.settled.set()
            self._polled_at = time.monotonic()
            await asyncio.sleep(_LOOK_SECONDS)

    async def _try_to_lead(self) -> bool:
        """One that could not serve at once leaves the lease to the others."""
        if self._resigned.is_set() or (self.follower and self.follower.is_held_up):
            await self._look_at_lease()
            return False
        return await asyncio.to_thread(self._database.try_to_lead)

    async def _look_at_lease(self) -> None:
        if isinstance(self._database, SharedDatabase):
            await asyncio.to_thread(self._database.look_at_lease)

    async def _serve_a_term(self) -> None:
        async with contextlib.AsyncExitStack() as stack:
            ledger = await self._open_ledger(stack)
            stack.callback(self._stand_down)
            self._parts = parts = Parts(
                self.config, ledger, self._options.state_dir, self._placement_conf
            )
            with contextlib.suppress(Conflict):  # It is logged, and must not keep us down.
                await Importer(ledger).finish()
            if self.token_file:
                await ensure_admin_token(ledger, self.token_file)
            parts.metrics += self.metrics
            parts.ranking = stack.enter_context(self._ranking.given_to_a_term())
            self.term = Role(parts, build(parts, Fresh(ledger, self._authenticator(ledger))))
            if not self.follower:
                parts.workers.append(functools.partial(keep_warm, ledger))
            if isinstance(self._database, SqliteStore):
                parts.workers.append(
                    SqliteImageWriter(ledger, self._database, self._committer).work
                )
            self._reschedule = stack.enter_context(scheduled(parts.jobs))
            await stack.enter_async_context(working(parts.workers))
            stack.callback(parts.stopping.set)
            log.info("active", database=self._database.shown)
            notify(f"STATUS={_ACTIVE}")
            self.settled.set()
            stack.callback(asyncio.create_task(_keep_status(ledger)).cancel)
            ends = [asyncio.create_task(e.wait()) for e in (ledger.superseded, self._resigned)]
            for each in ends:
                stack.callback(each.cancel)
            await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)

    async def _open_ledger(self, stack: contextlib.AsyncExitStack) -> Ledger:
        self._committer = committer = ThreadPoolExecutor(1, thread_name_prefix="commit")
        if self.follower:
            opening = self.follower.leading(committer)
        else:
            opening = Ledger(self._database, self._clock, executor=committer).running()
        is_warm = self.follower and self.follower.is_loaded
        with contextlib.nullcontext() if is_warm else _long_lived_objects():
            return await stack.enter_async_context(opening)

    def end_waits(self) -> None:
        """Answer the requests that are only waiting, so that they do not hold up a stop."""
        self._parts.stopping.set()

    def _stand_down(self) -> None:
        self.term, self._parts = None, self.standby.parts
        self._reschedule = lambda: None

    def _authenticator(self, ledger: Ledger) -> Authenticator:
        issued = TokenAuth(ledger)
        if self._placement_conf and (keystone := self._placement_conf.keystone(issued)):
            return keystone
        return issued if self.token_file else NoAuth(issued)


async def _keep_status(ledger: Ledger) -> None:
    """`systemctl status` must not say "active" of a reconciler that has lost its database."""
    said = _ACTIVE
    while True:
        await asyncio.sleep(_STATUS_SECONDS)
        status = _ACTIVE
        try:
            ledger.check_available()
        except Unavailable as error:
            status = f"unavailable: {error}"
        if status != said:
            notify(f"STATUS={(said := status)}")


@contextlib.contextmanager
def _long_lived_objects() -> Iterator[None]:
    """Keep the collector from walking the whole fleet, while it loads and ever after."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.set_threshold(50_000, 2, 500)  # What is not old is walked in small portions.
        gc.enable()
