"""One HTTP request and its answer, as ASGI's `receive` and `send`."""

import asyncio
import functools
import time
from email.utils import formatdate
from http import HTTPStatus
from typing import TYPE_CHECKING

from starlette.types import Message, Scope

if TYPE_CHECKING:
    from moorage_reconciler.app.connection import HttpConnection

MOST_UNREAD_BYTES = 64 * 1024

_LONGEST_JOINED = 16 * 1024
_PHRASES = {each.value: each.phrase.encode() for each in HTTPStatus}


class Exchange:
    __slots__ = (
        *("_chunked", "_connection", "_continued", "_head", "_news", "_pieces"),
        *("ends_by_closing", "has_begun", "is_over", "is_whole", "keep_alive", "scope", "unread"),
    )  # fmt: skip

    def __init__(self, connection: "HttpConnection", scope: Scope, keep_alive: bool) -> None:
        self.scope, self.keep_alive = scope, keep_alive
        self.unread = 0
        """Bytes of the body that the application has yet to take."""
        self.is_whole = False
        """Whether all of the request has arrived."""
        self.has_begun = False
        """Whether the answer has."""
        self.is_over = False
        """It is answered, or its caller has gone."""
        self.ends_by_closing = False
        """Whether nothing else marks the answer's end: HTTP/1.0 has no chunks."""
        self._connection = connection
        self._pieces: list[bytes] | None = []
        """None once the application has had the last."""
        self._head = b""
        self._chunked = self._continued = False
        self._news: asyncio.Event | None = None

    def take(self, piece: bytes) -> None:
        if self._pieces is not None and not self.is_over:
            self._pieces.append(piece)
            self.unread += len(piece)
            self.wake()

    def end(self) -> None:
        self.is_over, self._pieces, self.unread = True, None, 0
        self.wake()

    def wake(self) -> None:
        if self._news:
            self._news.set()

    async def receive(self) -> Message:
        while not self.is_over:
            if self._pieces or (self.is_whole and self._pieces is not None):
                body = b"".join(self._pieces)
                self._pieces, self.unread = None if self.is_whole else [], 0
                return {"type": "http.request", "body": body, "more_body": not self.is_whole}
            if not self.is_whole:
                self._ask_for_body()
            self._news = self._news or asyncio.Event()
            self._news.clear()
            await self._news.wait()
        return {"type": "http.disconnect"}

    async def send(self, message: Message) -> None:
        connection = self._connection
        if connection.drained and not self.is_over:
            await connection.drained.wait()
        if self.is_over:
            return
        if (message["type"] == "http.response.start") == self.has_begun:
            raise RuntimeError(f"{message['type']} is out of turn")
        if not self.has_begun:
            self._head = self._head_of(message["status"], message.get("headers", ()))
            self.has_begun = True
            return
        body, more = message.get("body", b""), message.get("more_body", False)
        if self.scope["method"] == "HEAD":
            body = b""
        elif self._chunked:
            body = as_chunk(body, more)
        if len(body) > _LONGEST_JOINED:
            connection.transport.writelines((self._head, body))
        else:
            connection.transport.write(self._head + body)
        self._head = b""
        if not more:
            self.end()
            connection.answered(self)

    def _head_of(self, status: int, headers: list[tuple[bytes, bytes]]) -> bytes:
        lines = b"".join([b"%s: %s\r\n" % (name, value) for name, value in headers])
        if not lines.count(b"\r") == lines.count(b"\n") == len(headers) or b"\0" in lines:
            raise ValueError("a header of the answer has a control character")
        head = status_and_date(status, int(time.time())) + lines
        if status not in (204, 304) and b"\ncontent-length:" not in head.lower():
            if self.scope["http_version"] == "1.1":
                self._chunked = True
                head += b"transfer-encoding: chunked\r\n"
            else:
                self.ends_by_closing = True
        if self.keep_alive and not self._connection.server.is_draining:
            return head + b"\r\n"
        self.keep_alive = False
        return head + b"connection: close\r\n\r\n"

    def _ask_for_body(self) -> None:
        self._connection.transport.resume_reading()
        if not (self._continued or self.has_begun) and self.scope["http_version"] == "1.1":
            self._continued = True
            if dict(self.scope["headers"]).get(b"expect", b"").lower() == b"100-continue":
                self._connection.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")


def as_chunk(piece: bytes, more: bool) -> bytes:
    """An empty chunk ends the body, so an empty piece makes none."""
    chunk = b"%x\r\n%s\r\n" % (len(piece), piece) if piece else b""
    return chunk if more else chunk + b"0\r\n\r\n"


@functools.lru_cache(maxsize=16)
def status_and_date(status: int, second: int) -> bytes:
    date = formatdate(second, usegmt=True).encode()
    return b"HTTP/1.1 %d %s\r\ndate: %s\r\n" % (status, _PHRASES.get(status, b""), date)
