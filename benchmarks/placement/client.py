"""A minimal HTTP/1.1 client, so that the client's cost hides little of the server's."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, TypeVar
from urllib.parse import urlsplit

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


class Connection:
    """One request at a time, reconnecting when the server does not keep alive."""

    def __init__(self, server: Server) -> None:
        url = urlsplit(server.url)
        self._server = server
        self._head = b""
        self._address = (url.hostname, url.port or 80)
        self._prefix = f" {url.path.rstrip('/')}/".encode()
        self._host = f"\r\nHost: {url.netloc}\r\n".encode()
        self._streams: tuple[asyncio.StreamReader, asyncio.StreamWriter] | None = None

    @property
    def retry_after(self) -> float | None:
        """Of the last answer."""
        value = self._head.partition(b"\r\nretry-after:")[2].partition(b"\r")[0]
        return float(value) if value else None

    def close(self) -> None:
        if self._streams:
            self._streams[1].close()
            self._streams = None

    async def send(self, request: bytes) -> tuple[int, bytes]:
        async with asyncio.timeout(self._server.timeout):
            if self._streams is None:
                self._streams = await asyncio.open_connection(*self._address, limit=1 << 26)
            reader, writer = self._streams
            writer.write(request.replace(b" /", self._prefix, 1).replace(b"\r\n", self._host, 1))
            self._head = head = (await reader.readuntil(b"\r\n\r\n")).lower()
            status = int(head[9:12])
            closing = b"\r\nconnection: close" in head or head.startswith(b"http/1.0")
            if status == 204:
                body = b""
            elif length := head.partition(b"\r\ncontent-length:")[2]:
                body = await reader.readexactly(int(length[: length.index(b"\r")]))
            elif b"\r\ntransfer-encoding: chunked" in head:
                chunks = []
                while size := int((await reader.readline()).partition(b";")[0], 16):
                    chunks.append((await reader.readexactly(size + 2))[:-2])
                await reader.readline()
                body = b"".join(chunks)
            else:
                body, closing = await reader.read(), True
        if closing:
            self.close()
        return status, body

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
