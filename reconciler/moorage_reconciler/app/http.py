"""Serving HTTP with uvicorn, which alone limits neither a request's head nor the wait for it."""

import asyncio
import contextlib
import socket
import ssl
from collections.abc import AsyncIterator, Callable, Iterator
from http import HTTPStatus
from itertools import chain
from typing import Any

import msgspec
import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from moorage_reconciler.api.asgi import BODY_ARRIVED
from moorage_reconciler.app import listening

LONGEST_URL = 65_000
LONGEST_HEAD = 128 * 1024
HEAD_SECONDS = 20.0
_IDLE_SECONDS = 120
_LAST_REQUESTS_SECONDS = 2
_FIRST_REQUEST_SECONDS = 0.25


class _GuardedProtocol(HttpToolsProtocol):
    _deadline: asyncio.TimerHandle | None = None
    _head_bytes = 0
    _refused = False

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._expect_request()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_expecting()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if not self._refused:
            super().data_received(data)
        if self._refused:
            return
        if self.cycle is not None and not self.cycle.response_complete:
            if self._deadline is not None:
                self._stop_expecting()
            if not self.cycle.more_body:
                self.cycle.scope[BODY_ARRIVED] = True  # type: ignore[literal-required]
            return
        self._expect_request()
        if self.cycle is None or self.scope is not self.cycle.scope:
            self._head_bytes += len(data)
            if self._head_bytes > LONGEST_HEAD:
                self.send_400_response("")

    def on_headers_complete(self) -> None:
        """A head that came in one read has not been counted."""
        if (size := sum(map(len, chain.from_iterable(self.headers)))) > LONGEST_HEAD:
            self._head_bytes = size
            raise ValueError(size)  # The parser turns this into `send_400_response`.
        super().on_headers_complete()

    def shutdown(self) -> None:
        if self.cycle is None:  # It may have just been accepted, with its request on the way.
            self.loop.call_later(_FIRST_REQUEST_SECONDS, self._shut_down)
        else:
            self._shut_down()

    def _shut_down(self) -> None:
        super().shutdown()
        if self.transport.is_closing() and not self.transport.get_write_buffer_size():
            self.transport.abort()  # An idle client would never answer TLS's goodbye.

    def send_400_response(self, msg: str) -> None:
        """In Placement's error format, which is what most callers read."""
        status, detail = HTTPStatus.BAD_REQUEST, "The request is not valid HTTP."
        if len(getattr(self, "url", b"")) > LONGEST_URL:
            status, detail = HTTPStatus(414), f"The URL is longer than {LONGEST_URL} bytes."
        elif self._head_bytes > LONGEST_HEAD:
            status, detail = HTTPStatus(431), f"The headers are larger than {LONGEST_HEAD} bytes."
        error = {"status": status.value, "title": status.phrase, "detail": detail}
        body = msgspec.json.encode({"errors": [error | {"code": "placement.undefined_code"}]})
        head = (
            f"HTTP/1.1 {status.value} {status.phrase}\r\ncontent-type: application/json\r\n"
            f"content-length: {len(body)}\r\nconnection: close\r\n\r\n"
        )
        self.transport.write(head.encode() + body)
        # Closing while the client still sends would reset the connection and lose the answer.
        self._refused = True
        self._stop_expecting()
        self._deadline = self.loop.call_later(1, self.transport.close)
        if self.cycle is not None:
            self.cycle.disconnected = True
            self.cycle.message_event.set()

    def _expect_request(self) -> None:
        if self._deadline is None:
            self._deadline = self.loop.call_later(HEAD_SECONDS, self.transport.abort)

    def _stop_expecting(self) -> None:
        if self._deadline is not None:
            self._deadline.cancel()
        self._deadline, self._head_bytes = None, 0


class _ServerWithoutSignals(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield


@contextlib.asynccontextmanager
async def serving(
    application: ASGIApp,
    listener: socket.socket,
    tls: ssl.SSLContext | None,
    drain_seconds: Callable[[], float] = lambda: 0.0,
) -> AsyncIterator[None]:
    """While it drains at the end, it still takes requests, and closes each one's connection."""
    config = uvicorn.Config(
        application,
        http=_GuardedProtocol,
        ws="none",
        lifespan="off",
        interface="asgi3",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        backlog=listening.BACKLOG,
        timeout_keep_alive=_IDLE_SECONDS,
        timeout_graceful_shutdown=_LAST_REQUESTS_SECONDS,
    )
    config.load()
    config.ssl = tls
    server = _ServerWithoutSignals(config)
    listening.start_listening(listener)
    task = asyncio.create_task(server.serve([listener]))
    try:
        yield
    finally:
        config.timeout_lame_duck = drain_seconds()  # type: ignore[assignment]
        server.should_exit = True
        await task
