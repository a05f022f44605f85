"""A standby's connections to the active reconciler, and whether that one answers."""

import asyncio
import ipaddress
import os
import time
from collections import deque
from collections.abc import Callable

from moorage_reconciler.app.front.address import Address, any_certificate, fingerprint
from moorage_reconciler.app.front.connection import Broken, PeerConnection

FORWARDED_TO = b"moorage-forwarded-to"
"""Names the process that a request is meant for, which never passes it on. It grants nothing."""
MISDIRECTED = 421
"""The answer to such a request when nothing was done with it. Its body says why."""
COULD_TAKE_OVER = b"standby"
"""The query of a standby's check, unless it is stopping."""

_CHECK_SECONDS = 0.25
_RETRY_SECONDS = 0.05
_OVERDUE_SECONDS = 1.0
_CONNECT_SECONDS = 3.0
_CHECK_TIMEOUT_SECONDS = 5.0
_IDLE_SECONDS = 60.0  # Well below the other side's patience, so that it never closes first.


class Untouched(Exception):
    """The active reconciler did nothing with the request."""


class Peer:
    def __init__(self, address: Address, allows_plain_http: Callable[[], bool]) -> None:
        self.address = address
        self.header = b"%s: %s\r\n" % (FORWARDED_TO, address.process.encode())
        self.trouble: str | None = None
        """Why the last check or request failed."""
        self._allows_plain_http = allows_plain_http
        self._tls = any_certificate() if address.certificate else None
        self._heard_at = -_OVERDUE_SECONDS
        self._idle: deque[PeerConnection] = deque()
        self._busy: set[PeerConnection] = set()
        self._closed = False

    @property
    def ready(self) -> bool:
        """Requests wait while a check is overdue: a frozen process would leave writes in doubt."""
        return self.trouble is None and time.monotonic() - self._heard_at < _OVERDUE_SECONDS

    async def borrow(self) -> PeerConnection:
        while self._idle and not self._idle[-1].reusable:
            self._idle.pop()
        connection = self._idle.pop() if self._idle else await self._connect()
        self._busy.add(connection)
        return connection

    def give_back(self, connection: PeerConnection, *, sent_whole: bool = True) -> None:
        self._busy.discard(connection)
        if sent_whole and connection.reusable and not self._closed:
            self._idle.append(connection)
        else:
            connection.transport.abort()

    def close(self) -> None:
        """Requests under way go on."""
        self._closed = True
        while self._idle:
            self._idle.pop().transport.abort()

    def give_up_requests(self) -> None:
        for connection in self._busy:
            connection.transport.abort()

    async def keep_checking(self, could_take_over: Callable[[], bool]) -> None:
        while True:
            try:
                async with asyncio.timeout(_CHECK_TIMEOUT_SECONDS):
                    await self._check(COULD_TAKE_OVER if could_take_over() else b"")
            except Untouched as error:
                self.trouble = str(error)
            except (Broken, TimeoutError):
                self.trouble = "it does not answer"
            else:
                self.trouble, self._heard_at = None, time.monotonic()
            while self._idle and time.monotonic() - self._idle[0].used_at > _IDLE_SECONDS:
                self._idle.popleft().transport.abort()
            await asyncio.sleep(_RETRY_SECONDS if self.trouble else _CHECK_SECONDS)

    async def _check(self, query: bytes) -> None:
        connection = await self.borrow()
        try:
            connection.ask(b"GET /readyz?%s HTTP/1.1\r\n%s\r\n" % (query, self.header))
            body = await connection.next_piece()
            if connection.status == MISDIRECTED:
                raise Untouched(body[:200].decode(errors="replace"))
            if (FORWARDED_TO, self.address.process.encode()) not in connection.headers:
                raise Untouched("something else answers there; set `advertise` on it")
        finally:
            self.give_back(connection)

    async def _connect(self) -> PeerConnection:
        loop, address = asyncio.get_running_loop(), self.address
        try:
            async with asyncio.timeout(_CONNECT_SECONDS):
                transport, connection = await loop.create_connection(
                    PeerConnection, address.host, address.port, ssl=self._tls
                )
        except TimeoutError:
            raise Untouched("it does not answer") from None
        except (OSError, UnicodeError) as error:
            known = isinstance(error, ConnectionError) and error.errno
            raise Untouched(
                os.strerror(known) if known else str(error) or "the TLS handshake failed"
            ) from None
        if why := self._why_not_use(transport):
            transport.abort()
            raise Untouched(why)
        return connection

    def _why_not_use(self, transport: asyncio.Transport) -> str | None:
        if self._closed or transport.is_closing():
            return "the connection was closed"
        if self._tls:
            if fingerprint(transport.get_extra_info("ssl_object")) != self.address.certificate:
                return "another certificate is presented there; set `advertise` on it"
        elif not self._allows_plain_http():
            reached = transport.get_extra_info("peername")
            if not (reached and ipaddress.ip_address(reached[0]).is_loopback):
                return "it has no TLS, and this one has no `allow_plain_http`"
        return None
