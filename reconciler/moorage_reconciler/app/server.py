"""Running a reconciler: open the ledger, serve, and stop cleanly on a signal."""

import asyncio
import contextlib
import gc
import signal
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, TypeVar

import structlog
import uvicorn
import uvloop
from starlette.types import ASGIApp

from moorage_common.config import load_config
from moorage_common.errors import ConfigError
from moorage_common.local import ADMIN_TOKEN_FILE, Endpoint, announce
from moorage_reconciler.app import listening
from moorage_reconciler.app.build import build
from moorage_reconciler.app.config import ServerConfig
from moorage_reconciler.app.parts import Parts
from moorage_reconciler.jobs.periodic import scheduled
from moorage_reconciler.ledger.clock import steady_clock
from moorage_reconciler.ledger.ledger import Ledger
from moorage_reconciler.services.auth import Authenticator, NoAuth, TokenAuth, ensure_admin_token
from moorage_reconciler.store.sqlite import SqliteStore

T = TypeVar("T")

DATABASE_FILE = "moorage.db"
_DRAIN_SECONDS = 2

log = structlog.get_logger()


@dataclass(frozen=True)
class ServerOptions:
    listen: str
    state_dir: Path
    config: Path | None = None
    auth: Literal["token", "noauth"] = "token"
    force_noauth: bool = False


def serve(
    options: ServerOptions, beside: Callable[[Endpoint], Awaitable[T]] | None = None
) -> T | None:
    """Serve until SIGTERM or SIGINT, or until `beside` returns, and give what it returned."""
    return uvloop.run(_serve(options, beside))


async def _serve(
    options: ServerOptions, beside: Callable[[Endpoint], Awaitable[T]] | None
) -> T | None:
    async def main() -> T:
        async with _reconciler(options) as endpoint:
            return await (beside(endpoint) if beside else asyncio.Future[T]())

    task = asyncio.create_task(main())
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(
            number, lambda: task.cancelling() or task.cancel()
        )
    await asyncio.wait([task])
    return None if task.cancelled() else task.result()


@contextlib.asynccontextmanager
async def _reconciler(options: ServerOptions) -> AsyncIterator[Endpoint]:
    config = load_config(options.config, ServerConfig) if options.config else ServerConfig()
    async with contextlib.AsyncExitStack() as stack:
        listener = stack.enter_context(listening.bind(options.listen))
        _check_exposure(options, listener)
        options.state_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        store = stack.enter_context(
            contextlib.closing(SqliteStore(options.state_dir / DATABASE_FILE))
        )
        parts = Parts(config, Ledger(store, steady_clock()))
        with _long_lived_objects():
            await stack.enter_async_context(parts.ledger.running())
        authenticator, token_file = await _authenticator(options, parts.ledger)
        application = build(parts, authenticator)
        url = listening.local_url(listener)
        stack.enter_context(scheduled(parts.jobs))
        stack.enter_context(announce(url, token_file))
        await stack.enter_async_context(_http(application, listener))
        log.info("serving", url=url, database=store.shown, auth=options.auth)
        yield Endpoint(url, token_file.read_text().strip() if token_file else "admin")


def _check_exposure(options: ServerOptions, listener: socket.socket) -> None:
    if options.auth == "noauth" and not (listening.is_loopback(listener) or options.force_noauth):
        raise ConfigError(
            f"--auth noauth would make an administrator of anyone who can reach {options.listen}; "
            "listen on a loopback address, or add --force-noauth"
        )


async def _authenticator(
    options: ServerOptions, ledger: Ledger
) -> tuple[Authenticator, Path | None]:
    if options.auth == "noauth":
        return NoAuth(), None
    token_file = options.state_dir / ADMIN_TOKEN_FILE
    await ensure_admin_token(ledger, token_file)
    return TokenAuth(ledger), token_file


@contextlib.contextmanager
def _long_lived_objects() -> Iterator[None]:
    """Keep the collector from walking the whole fleet, while it loads and ever after."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.set_threshold(50_000, 20, 50)
        gc.enable()


class _Uvicorn(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield


@contextlib.asynccontextmanager
async def _http(application: ASGIApp, listener: socket.socket) -> AsyncIterator[None]:
    config = uvicorn.Config(
        application,
        http="httptools",
        ws="none",
        lifespan="off",
        interface="asgi3",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        backlog=4096,
        timeout_keep_alive=120,
        timeout_graceful_shutdown=_DRAIN_SECONDS,
    )
    server = _Uvicorn(config)
    listening.start_listening(listener)
    serving = asyncio.create_task(server.serve([listener]))
    try:
        yield
    finally:
        server.should_exit = True
        await serving
