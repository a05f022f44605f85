"""A minimal HTTP/1.1 client, so that the client's cost hides little of the server's."""

from __future__ import annotations

import asyncio
import contextlib
import os
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, TypeVar
from urllib.parse import urlsplit

import httptools
import msgspec

from benchmarks.placement.errors import require
from benchmarks.placement.servers import Server

T = TypeVar("T")

CLIENTS = 16


def http_request(method: str, path: str, body: object = None) -> bytes:
    """Encode a request once; Connection adds the URL prefix and the Host header."""
    payload = b"" if body is None else msgspec.json.encode(body)
    head = (
        f"{method} {path} HTTP/1.1\r\nX-Auth-Token: admin\r\nAccept: application/json\r\n"
        "OpenStack-API-Version: placement 1.39\r\n"
    )
    if payload:
        head += f"Content-Type: application/json\r\nContent-Length: {len(payload)}\r\n"
    return head.encode() + b"\r\n" + payload


class _Answers(asyncio.Protocol):
    """Gives `pending` the status and the body of the next answer."""

    def __init__(self) -> None:
        self.pending: asyncio.Future[tuple[int, bytes]] | None = None
        self.headers: dict[bytes, bytes] = {}
        self.is_open = True
        self._parser = httptools.HttpResponseParser(self)
        self._chunks: list[bytes] = []

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def connection_lost(self, exc: Exception | None) -> None:
        self.is_open = False
        if self.pending and not self.pending.done():
            self.pending.set_exception(exc or ConnectionResetError("closed before it had answered"))

    def on_message_begin(self) -> None:
        self.headers, self._chunks = {}, []

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers[name.lower()] = value

    def on_body(self, chunk: bytes) -> None:
        self._chunks.append(chunk)

    def on_message_complete(self) -> None:
        self.is_open = self._parser.should_keep_alive()
        if self.pending and not self.pending.done():
            self.pending.set_result((self._parser.get_status_code(), b"".join(self._chunks)))

    def time_out(self) -> None:
        if self.pending and not self.pending.done():
            self.pending.set_exception(TimeoutError())


class Connection:
    """One request at a time, reconnecting when the server does not keep alive."""

    def __init__(self, server: Server) -> None:
        url = urlsplit(server.url)
        self._server = server
        self._address = (url.hostname, url.port or 80)
        self._prefix = f" {url.path.rstrip('/')}/".encode()
        self._host = f"\r\nHost: {url.netloc}\r\n".encode()
        self._answers = _Answers()
        self._transport: asyncio.Transport | None = None

    @property
    def retry_after(self) -> float | None:
        """Of the last answer."""
        value = self._answers.headers.get(b"retry-after")
        return float(value) if value else None

    def close(self) -> None:
        if self._transport:
            self._transport.close()
            self._transport = None

    async def send(self, request: bytes) -> tuple[int, bytes]:
        loop = asyncio.get_running_loop()
        if self._transport is None or not self._answers.is_open:
            await self._connect(loop)
        answers = self._answers
        answers.pending = loop.create_future()
        self._write(request.replace(b" /", self._prefix, 1).replace(b"\r\n", self._host, 1))
        deadline = loop.call_later(self._server.timeout, answers.time_out)
        try:
            return await answers.pending
        except BaseException:
            self.close()  # Its answer would be taken for that of the next request.
            raise
        finally:
            deadline.cancel()

    def _write(self, data: bytes) -> None:
        """uvloop would hold it back for the other clients' requests, while the server idles."""
        with contextlib.suppress(OSError):
            if not self._transport.get_write_buffer_size():
                data = data[os.write(self._transport.get_extra_info("socket").fileno(), data) :]
        self._transport.write(data)

    async def _connect(self, loop: asyncio.AbstractEventLoop) -> None:
        self.close()
        async with asyncio.timeout(self._server.timeout):
            self._transport, self._answers = await loop.create_connection(_Answers, *self._address)

    async def call(self, method: str, path: str, body: object = None) -> Any:
        """Send a request that must succeed, and decode its answer."""
        status, answer = await self.send(http_request(method, path, body))
        require(status < 300, f"{self._server.name}: {method} {path}: {status} {answer[:300]!r}")
        return msgspec.json.decode(answer) if answer else None


async def fan_out(
    server: Server,
    items: Iterable[T],
    action: Callable[[Connection, T], Awaitable[object]],
    clients: int = CLIENTS,
) -> None:
    """Run action on every item, over a fixed number of concurrent connections."""
    pending = iter(items)

    async def client() -> None:
        with contextlib.closing(Connection(server)) as connection:
            for item in pending:
                await action(connection, item)

    await asyncio.gather(*(client() for _ in range(clients)))
