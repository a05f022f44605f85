"""Where each request goes, by this reconciler's role, and how it leaves without failing any."""

import asyncio
import contextlib
import time
from collections.abc import Iterable

import structlog
from starlette.responses import PlainTextResponse
from starlette.types import Receive, Scope, Send

from moorage_common.durations import parse_duration
from moorage_common.wire.base import STANDBY
from moorage_reconciler.api.dispatch import refuse
from moorage_reconciler.api.placement.server import HOMES
from moorage_reconciler.api.web.files import page_files
from moorage_reconciler.app.front.address import Address
from moorage_reconciler.app.front.forwarding import AnswerCutShort, HeldRequest
from moorage_reconciler.app.front.peer import COULD_TAKE_OVER, FORWARDED_TO, MISDIRECTED
from moorage_reconciler.app.front.relay import Relay
from moorage_reconciler.app.leadership import Leadership, Role
from moorage_reconciler.ledger.metrics import Metric
from moorage_reconciler.model.errors import Refused, Unavailable

SERVING_PATH = "/servingz"

_STANDBY_HEARD_SECONDS = 2.0
_FINISH_SECONDS = 5.0
_RESIGN_SECONDS = 3.0

log = structlog.get_logger()


class Front:
    """The ASGI application of the whole process."""

    def __init__(
        self, leadership: Leadership, address: Address, *, trusts_the_network: bool
    ) -> None:
        self.is_leaving = False
        self.drain_seconds = 0.0
        """How long to go on answering after `leave`."""
        self.relay = Relay(self, lambda: trusts_the_network or leadership.config.allow_plain_http)
        self._leadership = leadership
        self._process = address.process.encode()
        self._handing_over = False
        self._in_term = 0
        self._standby_heard_at = -_STANDBY_HEARD_SECONDS
        self._reads = 0
        self._lag_seconds = 0.0
        leadership.metrics.extend([self.metrics, self.relay.metrics])
        self.advertise(address)

    def advertise(self, address: Address) -> None:
        if self._leadership.lease:
            self._leadership.lease.address = address.encode()

    @property
    def is_active(self) -> bool:
        return self._term is not None

    @property
    def active_address(self) -> str | None:
        return lease.holder if (lease := self._leadership.lease) else None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            for name, value in scope["headers"]:
                if name == FORWARDED_TO:
                    return await self._from_standby(value, scope, receive, send)
            if scope["path"] == SERVING_PATH:
                await (await self._serving_probe())(scope, receive, send)
            elif term := self._term:
                await self._as_active(term, scope, receive, send)
            else:
                await self._as_standby(scope, receive, send)
        except Refused as error:
            await refuse(error, scope, receive, send)
        except AnswerCutShort:
            log.warning("the active reconciler's answer was cut short", path=scope["path"])
        except asyncio.CancelledError:  # A stop has run out of patience with this request.
            stopping = Unavailable("the reconciler is stopping", retry_after=1)
            with contextlib.suppress(RuntimeError):  # Its answer had begun.
                await refuse(stopping, scope, receive, send)

    async def leave(self) -> None:
        """Hand over, if there is another to hand over to. A lone reconciler just stops."""
        self.is_leaving = True
        self._leadership.end_waits()
        self.relay.end_waits()
        if self.is_active:
            if time.monotonic() - self._standby_heard_at > _STANDBY_HEARD_SECONDS:
                return
        elif self.relay.cut_off:
            return
        self._handing_over = True
        self.drain_seconds = parse_duration(self._leadership.config.drain)
        log.info("draining", seconds=self.drain_seconds)
        deadline = time.monotonic() + _FINISH_SECONDS
        while self._in_term and time.monotonic() < deadline:
            await asyncio.sleep(0.005)
        with contextlib.suppress(TimeoutError):  # The database hangs.
            async with asyncio.timeout(_RESIGN_SECONDS):
                await self._leadership.resign()

    @property
    def _term(self) -> Role | None:
        return None if self._handing_over else self._leadership.term

    async def _as_active(self, term: Role, scope: Scope, receive: Receive, send: Send) -> None:
        self._in_term += 1
        try:
            await term.application(scope, receive, send)
        finally:
            self._in_term -= 1

    async def _from_standby(self, meant: bytes, scope: Scope, receive: Receive, send: Send) -> None:
        """It is never passed on again, so no request can go round in a circle."""
        try:
            if meant != self._process:
                raise Unavailable("another reconciler answers there; set `advertise` on it")
            if term := self._term:
                await term.parts.ledger.fresh()
            if term is None or term is not self._term:
                raise Unavailable("it is not active")
        except Unavailable as error:
            return await PlainTextResponse(str(error), MISDIRECTED)(scope, receive, send)
        if scope["path"] != "/readyz":
            return await self._as_active(term, scope, receive, send)
        if scope["query_string"] == COULD_TAKE_OVER:
            self._standby_heard_at = time.monotonic()
        proof = {FORWARDED_TO.decode(): meant.decode()}
        return await PlainTextResponse("ok\n", headers=proof)(scope, receive, send)

    async def _as_standby(self, scope: Scope, receive: Receive, send: Send) -> None:
        application, path = self._leadership.standby.application, scope["path"]
        if path == "/readyz":
            raise Unavailable("this reconciler is a standby", code=STANDBY, retry_after=1)
        if path in HOMES:
            await self._check_serving()
        elif path == "/metrics":
            await self._leadership.standby.parts.ledger.fresh()
        elif path == "/healthz" or path in page_files():
            pass
        elif not (application.has_read(scope) and await self._caught_up()):
            return await self._pass_on(scope, receive, send)
        return await application(scope, receive, send)

    async def _caught_up(self) -> bool:
        """If not, the active one may still be reached, and can answer instead."""
        began = time.perf_counter()
        try:
            await self._leadership.standby.parts.ledger.fresh()
        except Unavailable:
            return False
        self._reads += 1
        self._lag_seconds += time.perf_counter() - began
        return True

    async def _pass_on(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = await HeldRequest.read(scope, receive)
        if not await self.relay.pass_on(request, send) and (term := self._term):
            await self._as_active(term, scope, request.receive_again, send)

    async def _check_serving(self) -> None:
        if term := self._term:
            return await term.parts.ledger.fresh()
        await self._leadership.standby.parts.ledger.fresh()
        if why := self.relay.cut_off:
            raise Unavailable(why, code=STANDBY, retry_after=1)
        return None

    async def _serving_probe(self) -> PlainTextResponse:
        if self.is_leaving:  # HAProxy's `disable-on-404` then lets open connections finish.
            return PlainTextResponse("this reconciler is stopping\n", 404)
        try:
            await self._check_serving()
        except Unavailable as error:
            return PlainTextResponse(f"{error}\n", 503, {"Retry-After": "1"})
        return PlainTextResponse("active\n" if self.is_active else "standby\n")

    async def metrics(self) -> Iterable[Metric]:
        serving = self.is_active or not self.relay.cut_off
        lag = "Time that those reads waited for the newest commits."
        return [
            Metric("active", "1 on the active reconciler, 0 on a standby.", self.is_active),
            Metric("serving", "0 on a standby that cannot reach the active one.", serving),
            Metric("standby_reads", "Reads answered as a standby.", self._reads, kind="counter"),
            Metric("standby_lag_seconds", lag, self._lag_seconds, kind="counter"),
        ]
