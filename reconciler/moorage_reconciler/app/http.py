"""Serving an ASGI application on a listener, and stopping without losing a request."""

import asyncio
import contextlib
import socket
import ssl
from collections.abc import AsyncIterator, Callable

from starlette.types import ASGIApp

from moorage_reconciler.app import listening
from moorage_reconciler.app.connection import HttpConnection, HttpServer

_LAST_REQUESTS_SECONDS = 2


@contextlib.asynccontextmanager
async def serving(
    application: ASGIApp,
    listener: socket.socket,
    tls: ssl.SSLContext | None,
    drain_seconds: Callable[[], float] = lambda: 0.0,
) -> AsyncIterator[None]:
    """While it drains at the end, it still takes requests, and closes each one's connection."""
    loop = asyncio.get_running_loop()
    server = HttpServer(application, "https" if tls else "http", loop)
    listening.start_listening(listener)
    accepting = await loop.create_server(
        lambda: HttpConnection(server), sock=listener, ssl=tls, backlog=listening.BACKLOG
    )
    try:
        yield
    finally:
        server.is_draining = True
        await asyncio.sleep(drain_seconds())
        accepting.close()
        listener.close()
        await _finish(server)


async def _finish(server: HttpServer) -> None:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_LAST_REQUESTS_SECONDS):
            while server.connections or server.requests:
                for connection in list(server.connections):
                    connection.shut_down()
                await asyncio.sleep(0.02)
    if late := list(server.requests.values()):
        for task in late:
            task.cancel()
        await asyncio.wait(late, timeout=_LAST_REQUESTS_SECONDS)
