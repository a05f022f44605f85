"""Following who is active, and holding a standby's requests while nobody is."""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterable
from typing import Protocol

import structlog
from starlette.types import Send

from moorage_common.wire.base import STANDBY
from moorage_reconciler.api.asgi import CALLER_CLOSED
from moorage_reconciler.app.front.address import decode_address
from moorage_reconciler.app.front.forwarding import HeldRequest, OutcomeUnknown, forward
from moorage_reconciler.app.front.peer import Peer, Untouched
from moorage_reconciler.app.parts import working
from moorage_reconciler.ledger.metrics import Metric
from moorage_reconciler.model.errors import Unavailable

PATIENCE_SECONDS = 10.0
"""Longer than a takeover from a frozen reconciler."""
_TICK_SECONDS = 0.05
_LAST_ANSWERS_SECONDS = 0.5
_RESULTS = ("answered", "unknown", "refused")

log = structlog.get_logger()


class OwnState(Protocol):
    """What the relay needs to know of the reconciler that it is part of."""

    @property
    def is_active(self) -> bool: ...

    @property
    def is_leaving(self) -> bool: ...

    @property
    def active_address(self) -> str | None: ...


class Relay:
    def __init__(self, own: OwnState, allows_plain_http: Callable[[], bool]) -> None:
        self._own = own
        self._allows_plain_http = allows_plain_http
        self._peer: Peer | None = None
        self._patient_until: float | None = None
        """None until an active one is first reached: before that, no failover is under way."""
        self._settled = asyncio.Event()
        """Wakes its waiters at each tick at which a request can be passed on, or refused."""
        self._results = Counter[str]()
        self._requests: set[HeldRequest] = set()
        self._waiting = 0

    @property
    def cut_off(self) -> str | None:
        """Why requests cannot be passed on, once that has lasted longer than a failover."""
        peer = self._peer
        if time.monotonic() < (self._patient_until or 0.0) or (peer and peer.ready):
            return None
        if peer is None:
            return "this reconciler is a standby, and knows of no active one that it could ask"
        why = peer.trouble or "it does not answer"
        return f"this standby cannot reach the active reconciler at {peer.address}: {why}"

    async def pass_on(self, request: HeldRequest, send: Send) -> bool:
        """False if this reconciler has become the active one, and is to answer by itself."""
        self._requests.add(request)
        try:
            return await self._pass_on(request, send)
        finally:
            self._requests.remove(request)

    def end_waits(self) -> None:
        for request in self._requests:
            request.stop_waiting()

    async def _pass_on(self, request: HeldRequest, send: Send) -> bool:
        deadline = None
        while not self._own.is_active:
            if (peer := self._peer) and peer.ready:
                if self._own.is_leaving:
                    request.stop_waiting()
                try:
                    await forward(request, peer, send)
                except Untouched as error:
                    peer.trouble = str(error)
                except OutcomeUnknown:
                    self._results["unknown"] += 1
                    why = "the active reconciler did not answer; it may have made this write"
                    raise Unavailable(why, retry_after=1) from None
                else:
                    self._results["answered"] += 1
                    return True
            deadline = deadline or time.monotonic() + PATIENCE_SECONDS
            await self._wait(deadline)
            if await request.is_abandoned():  # Its write must not follow the caller's clean-up.
                return True
            if CALLER_CLOSED in request.scope and not request.only_reads:
                self._results["refused"] += 1
                why = "this write was not made: its caller closed the connection during a failover"
                raise Unavailable(why, code=STANDBY, retry_after=1)
        return False

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """It begins once it is known whether the active one can be reached."""
        async with working([self._run]):
            await self._settled.wait()
            yield

    async def _run(self) -> None:
        while True:
            text = self._own.active_address
            address = decode_address(text) if text else None
            peer = self._peer = Peer(address, self._allows_plain_http) if address else None
            with contextlib.ExitStack() as stack:
                if peer:
                    checks = peer.keep_checking(lambda: not self._own.is_leaving)
                    stack.callback(self._part_from, peer)
                    stack.callback(asyncio.create_task(checks).cancel)
                await self._while_active_is(text)

    async def metrics(self) -> Iterable[Metric]:
        results = {each: self._results[each] for each in _RESULTS}
        return [
            Metric("forwarded", "Requests for the active one.", results, "result", "counter"),
            Metric("waiting_requests", "Requests that wait for an active one.", self._waiting),
        ]

    async def _while_active_is(self, text: str | None) -> None:
        said = None
        while self._own.active_address == text:
            await asyncio.sleep(_TICK_SECONDS)
            peer = self._peer
            if self._own.is_active or (peer and peer.ready):
                self._patient_until = time.monotonic() + PATIENCE_SECONDS
                if said:
                    log.info("the active reconciler is reached again")
                said = None
            elif not (why := self.cut_off) or (peer and not peer.trouble):
                continue
            elif peer and why != said:
                log.warning(said := why)
                peer.give_up_requests()
            self._settled.set()
            self._settled.clear()

    def _part_from(self, peer: Peer) -> None:
        peer.close()
        successor = decode_address(self._own.active_address or "")
        if not (successor and successor.process == peer.address.process):  # Or a new certificate.
            asyncio.get_running_loop().call_later(_LAST_ANSWERS_SECONDS, peer.give_up_requests)

    async def _wait(self, deadline: float) -> None:
        if not (why := self.cut_off):
            self._waiting += 1
            try:
                async with asyncio.timeout(deadline - time.monotonic()):
                    await self._settled.wait()
                    return
            except TimeoutError:
                why = self.cut_off or f"no reconciler was active for {PATIENCE_SECONDS:g} seconds"
            finally:
                self._waiting -= 1
        self._results["refused"] += 1
        raise Unavailable(why, code=STANDBY, retry_after=1)
