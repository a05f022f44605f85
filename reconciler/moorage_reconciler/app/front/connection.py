"""One HTTP/1.1 connection to the active reconciler, which carries one request at a time."""

import asyncio
import time
from typing import Any

import httptools

_MOST_BUFFERED = 1 << 20
_OF_ONE_HOP = frozenset([b"connection", b"date", b"keep-alive", b"transfer-encoding"])


class Broken(Exception):
    """The connection ended before the answer did. The request may have been carried out."""


class PeerConnection(asyncio.Protocol):
    def __init__(self) -> None:
        self.transport: asyncio.Transport
        self.used_at = 0.0
        self.status = 0
        """Of the final answer, once its head is here."""
        self.headers: list[tuple[bytes, bytes]] = []
        self.complete = False
        self.may_send = asyncio.Event()
        """Set while the other side has asked for the request's body, and keeps up with it."""
        self._parser = httptools.HttpResponseParser(self)
        self._pieces: list[bytes] = []
        self._buffered = 0
        self._only_head = self._keep_alive = False
        self._news: asyncio.Future[None] | None = None

    @property
    def reusable(self) -> bool:
        return self.complete and self._keep_alive and not self.transport.is_closing()

    def ask(self, request: bytes) -> None:
        self.used_at, self.status, self.headers, self.complete = time.monotonic(), 0, [], False
        self._only_head = request.startswith(b"HEAD ")
        self.may_send.clear()
        self.transport.write(request)

    async def next_piece(self) -> bytes:
        """More of the answer's body. It is the last if `complete` is set afterwards."""
        while not (self._pieces or self.complete):
            if self.transport.is_closing():
                raise Broken
            self._news = asyncio.get_running_loop().create_future()
            await self._news
        if self._buffered > _MOST_BUFFERED and not self.transport.is_closing():
            self.transport.resume_reading()
        piece, self._pieces, self._buffered = b"".join(self._pieces), [], 0
        return piece

    def connection_made(self, transport: Any) -> None:
        self.transport = transport

    def connection_lost(self, exc: Exception | None) -> None:
        self._wake()

    def data_received(self, data: bytes) -> None:
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self.transport.abort()
        if self._buffered > _MOST_BUFFERED and not self.transport.is_closing():
            self.transport.pause_reading()
        if self._pieces or self.complete:
            self._wake()

    def pause_writing(self) -> None:
        self.may_send.clear()

    def resume_writing(self) -> None:
        self.may_send.set()

    def on_header(self, name: bytes, value: bytes) -> None:
        if name not in _OF_ONE_HOP:
            self.headers.append((name, value))

    def on_headers_complete(self) -> None:
        if (status := self._parser.get_status_code()) == 100:
            self.may_send.set()
            return
        self.status = status
        # The parser would wait for the body that the answer to a HEAD only describes.
        self.complete = self._only_head
        self._keep_alive = self._parser.should_keep_alive() and not self._only_head

    def on_body(self, body: bytes) -> None:
        self._pieces.append(body)
        self._buffered += len(body)

    def on_message_complete(self) -> None:
        self.complete = bool(self.status)

    def _wake(self) -> None:
        if self._news is not None and not self._news.done():
            self._news.set_result(None)
