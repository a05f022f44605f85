"""One HTTP/1.1 connection: llhttp reads its requests, and each is answered in its turn."""

import asyncio
import math
import socket
import struct
import time
from dataclasses import dataclass, field
from http import HTTPStatus
from itertools import chain
from types import SimpleNamespace
from typing import Any
from urllib.parse import unquote

import httptools
import msgspec
import structlog
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp

from moorage_reconciler.api.asgi import BODY_ARRIVED, CALLER_CLOSED
from moorage_reconciler.app.exchange import MOST_UNREAD_BYTES, Exchange, status_and_date

LONGEST_URL = 65_000
LONGEST_HEAD = 128 * 1024
HEAD_SECONDS = 20.0
IDLE_SECONDS = 120.0
HALF_CLOSED_SECONDS = 10.0
_FIRST_REQUEST_SECONDS = 0.25
_FRAMING = (b"content-length", b"transfer-encoding")
_RESET_ON_CLOSE = socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0)

log = structlog.get_logger()


@dataclass(slots=True)
class HttpServer:
    application: ASGIApp
    scheme: str
    loop: asyncio.AbstractEventLoop
    connections: set["HttpConnection"] = field(default_factory=set)
    requests: dict[Exchange, asyncio.Task[None]] = field(default_factory=dict)
    is_draining: bool = False
    """Then each answer closes its connection."""


class HttpConnection(asyncio.Protocol):
    __slots__ = (
        *("_deadline", "_head_bytes", "_headers", "_is_new", "_parser", "_reading", "_timer"),
        *("_timer_at", "_unanswered", "_url", "drained", "server", "transport"),
    )  # fmt: skip

    transport: asyncio.Transport

    def __init__(self, server: HttpServer) -> None:
        self.server = server
        self.drained: asyncio.Event | None = None
        """There is one while the caller is slow to read."""
        self._parser: httptools.HttpRequestParser | None = _parser_for(self)
        """None once nothing more is to be read."""
        self._url, self._head_bytes = b"", 0
        """Trailers count as a head does."""
        self._headers: list[tuple[bytes, bytes]] = []
        self._reading: Exchange | None = None
        """The one whose body is arriving."""
        self._unanswered: list[Exchange] = []
        self._is_new = True
        self._deadline = self._timer_at = math.inf
        self._timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: Any) -> None:
        self.transport = transport
        self.server.connections.add(self)
        self._hang_up_within(HEAD_SECONDS)

    def connection_lost(self, exc: Exception | None) -> None:
        self.server.connections.discard(self)
        self._give_up()
        if self._timer:
            self._timer.cancel()

    def eof_received(self) -> bool:
        """Whether to stay open. `nc -N` closes its side and listens on; TLS has no such state.

        Only a write tells that from a caller that has gone, so the answer must begin soon.
        """
        for each in self._unanswered:
            each.scope[CALLER_CLOSED] = True
        if self.server.scheme == "https" or not self._end_after_whole_requests():
            return False
        self._hang_up_within(HALF_CLOSED_SECONDS)
        return True

    def pause_writing(self) -> None:
        self.drained = asyncio.Event()

    def resume_writing(self) -> None:
        if self.drained:
            self.drained.set()
            self.drained = None

    def data_received(self, data: bytes) -> None:
        if self._parser is None:
            return
        self._head_bytes += len(data)
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            self._decline_upgrade(data[upgrade.args[0] :])
            return
        except httptools.HttpParserError:
            self._refuse()
            return
        if self._head_bytes > LONGEST_HEAD:
            self._refuse()
        elif not self._unanswered:
            self._hang_up_within(HEAD_SECONDS)

    # The parser calls these.

    def on_url(self, url: bytes) -> None:
        self._url += url

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers.append((name.lower(), value.rstrip(b" \t")))

    def on_headers_complete(self) -> None:
        assert self._parser
        if self._head_bytes > LONGEST_HEAD or not self._head_bytes:  # The count is not of it alone.
            self._head_bytes = sum(map(len, chain.from_iterable(self._headers)))
            if self._head_bytes > LONGEST_HEAD:
                raise ValueError(self._head_bytes)
        url = httptools.parse_url(self._url)
        path = url.path.decode("ascii")
        version = self._parser.get_http_version()
        scope = {
            "type": "http",
            "http_version": version,
            "scheme": self.server.scheme,
            "method": self._parser.get_method().decode(),
            "path": unquote(path) if "%" in path else path,
            "raw_path": url.path,
            "query_string": url.query or b"",
            "headers": self._headers,
        }
        keep_alive = version == "1.1" and self._parser.should_keep_alive()
        self._reading = exchange = Exchange(self, scope, keep_alive)
        self._url, self._headers, self._head_bytes = b"", [], 0
        self._is_new, self._deadline = False, math.inf
        self._unanswered.append(exchange)
        if len(self._unanswered) == 1:
            self._begin(exchange)
        else:
            self.transport.pause_reading()

    def on_body(self, body: bytes) -> None:
        assert self._reading
        self._head_bytes = 0
        self._reading.take(body)
        if self._reading.unread > MOST_UNREAD_BYTES:
            self.transport.pause_reading()

    def on_message_complete(self) -> None:
        assert self._reading and self._parser
        if self._parser.should_upgrade():
            return
        self._reading.is_whole = self._reading.scope[BODY_ARRIVED] = True
        self._reading.wake()
        self._reading, self._head_bytes = None, 0
        self._headers.clear()  # Trailers.

    def answered(self, exchange: Exchange) -> None:
        del self._unanswered[0]
        if not exchange.keep_alive:
            self._give_up()
            self.transport.close()
            return
        if self._unanswered:
            self._begin(self._unanswered[0])
        else:
            self._hang_up_within(IDLE_SECONDS)
        if len(self._unanswered) < 2:
            self.transport.resume_reading()

    def shut_down(self) -> None:
        """After the answer that is under way, if there is one."""
        if self._unanswered:
            self._unanswered[0].keep_alive = False
        elif self._is_new:  # It may have just been accepted, with its request on the way.
            self._hang_up_within(_FIRST_REQUEST_SECONDS)
        elif not self.transport.is_closing():
            self._hang_up()

    def _begin(self, exchange: Exchange) -> None:
        self.server.requests[exchange] = self.server.loop.create_task(self._answer(exchange))

    async def _answer(self, exchange: Exchange) -> None:
        try:
            await self.server.application(exchange.scope, exchange.receive, exchange.send)
        except Exception:
            log.exception("request failed", path=exchange.scope["path"])
            if not exchange.has_begun:
                exchange.keep_alive = False
                failure = PlainTextResponse("See the reconciler's log.\n", 500)
                await failure(exchange.scope, exchange.receive, exchange.send)
        finally:
            del self.server.requests[exchange]
            if not exchange.is_over:
                if exchange.ends_by_closing and not self.transport.is_closing():
                    # A part must not pass for all of it.
                    self.transport.get_extra_info("socket").setsockopt(*_RESET_ON_CLOSE)
                    self.transport.abort()
                self._give_up()
                self.transport.close()

    def _decline_upgrade(self, rest: bytes) -> None:
        """Java and `curl --http2` offer one with any request. The parser then skips its body."""
        assert self._reading
        self._reading.keep_alive = False
        headers = self._reading.scope["headers"]
        framing = b"".join(b"%s: %s\r\n" % each for each in headers if each[0] in _FRAMING)
        self._parser = _parser_for(
            SimpleNamespace(on_body=self.on_body, on_message_complete=self.on_message_complete)
        )
        self.data_received(b"PUT / HTTP/1.1\r\nconnection: close\r\n%s\r\n%s" % (framing, rest))

    def _refuse(self) -> None:
        """In Placement's error format, which is what most callers read."""
        if self._end_after_whole_requests():
            return  # They are being carried out, so this must not pass for their answer.
        status, detail = HTTPStatus.BAD_REQUEST, "The request is not valid HTTP."
        if len(self._url) > LONGEST_URL:
            status, detail = HTTPStatus(414), f"The URL is longer than {LONGEST_URL} bytes."
        elif self._head_bytes > LONGEST_HEAD:
            status, detail = HTTPStatus(431), f"The headers are larger than {LONGEST_HEAD} bytes."
        error = {"status": status.value, "title": status.phrase, "detail": detail}
        body = msgspec.json.encode({"errors": [error | {"code": "placement.undefined_code"}]})
        head = status_and_date(status, int(time.time())) + b"content-type: application/json\r\n"
        head += b"content-length: %d\r\nconnection: close\r\n\r\n" % len(body)
        if not (self._unanswered and self._unanswered[0].has_begun):
            self.transport.write(head + body)
        self._give_up()
        # Closing while the caller still sends would reset the connection and lose the answer.
        self.transport.resume_reading()
        self._hang_up_within(1)

    def _end_after_whole_requests(self) -> bool:
        """False if there are none to answer."""
        if whole := [each for each in self._unanswered if each.is_whole]:
            whole[-1].keep_alive, self._parser = False, None
        return bool(whole)

    def _give_up(self) -> None:
        self._parser = None
        while self._unanswered:
            self._unanswered.pop().end()
        self.resume_writing()

    def _hang_up_within(self, seconds: float) -> None:
        """A request only moves the deadline. The timer follows it when it goes off."""
        self._deadline = min(self._deadline, time.monotonic() + seconds)
        if self._deadline < self._timer_at:
            self._set_timer()

    def _set_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer_at = self._deadline
        self._timer = self.server.loop.call_later(self._timer_at - time.monotonic(), self._time_up)

    def _time_up(self) -> None:
        is_due, self._timer_at = self._deadline <= self._timer_at, math.inf
        if is_due and self._unanswered and self._unanswered[0].has_begun:
            self._deadline = math.inf  # Its writes show whether the caller is still there.
        elif is_due:
            self._hang_up()
        elif self._deadline < math.inf:
            self._set_timer()

    def _hang_up(self) -> None:
        self._give_up()
        if self.transport.get_write_buffer_size():
            self.transport.close()
        else:
            self.transport.abort()  # An idle client would never answer TLS's goodbye.


def _parser_for(callbacks: Any) -> httptools.HttpRequestParser:
    parser = httptools.HttpRequestParser(callbacks)
    parser.set_dangerous_leniencies(lenient_data_after_close=True)
    return parser
