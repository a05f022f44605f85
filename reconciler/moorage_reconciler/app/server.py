"""The reconciler as a process: start, signals, systemd, and a clean stop."""

import asyncio
import os
import signal
import socket
import ssl
import sys
import threading
import time
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, closing, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import structlog
import uvloop

from moorage_common.errors import ConfigError
from moorage_common.files import secret_in
from moorage_common.local import announce
from moorage_common.systemd import notify, notify_reloading, watchdog_seconds
from moorage_reconciler.app import http, listening
from moorage_reconciler.app.config import ServerConfig, ServerOptions
from moorage_reconciler.app.front.address import own_address
from moorage_reconciler.app.front.front import Front
from moorage_reconciler.app.leadership import Leadership
from moorage_reconciler.app.sources import check_sources
from moorage_reconciler.store.location import DATABASE_FILE, Location, note_url

if TYPE_CHECKING:
    from moorage_reconciler.app.placement_conf import PlacementConf

WhileServing = Callable[[str, str], Awaitable[None]]
"""Work to do while serving, given the reconciler's URL and the admin token."""

_STOP_SECONDS = 15.0
_LONGEST_WAIT_FOR_THE_GIL = 0.0003
"""A thread needs it several times for each SQL statement, and Python's default is 5 ms."""

log = structlog.get_logger()


def serve(options: ServerOptions, beside: WhileServing | None = None) -> None:
    """Serve until SIGTERM or SIGINT, or until `beside` returns."""
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    sys.setswitchinterval(_LONGEST_WAIT_FOR_THE_GIL)
    config = options.read_config()
    check_sources(config.sources)
    conf = _placement_conf(options, config)
    placements = conf.database if conf else None
    location = Location.parse(placements or config.database, options.state_dir)
    context = listening.tls_context(config.tls) if config.tls else None
    with listening.bind(config.listen) as listener:
        _check_exposure(options, config, listener)
        address = own_address(config.advertise, listener, context)
        _make_state_dir(options.state_dir)
        deadline = threading.Timer(_STOP_SECONDS, _leave)
        with ExitStack() as stack:
            stack.callback(deadline.cancel)
            database = stack.enter_context(closing(location.open()))
            if placements or config.database:
                note_url(options.state_dir, placements)
            leadership = stack.enter_context(closing(Leadership(options, config, database, conf)))
            has_no_secrets = options.auth == "noauth" and options.force_noauth
            front = Front(leadership, address, trusts_the_network=has_no_secrets)
            process = _Process(options, leadership, front, listener, context, deadline)
            uvloop.run(process.run(beside))


def _placement_conf(options: ServerOptions, config: ServerConfig) -> "PlacementConf | None":
    if options.auth != "keystone" and not options.placement_conf:
        return None
    from moorage_reconciler.app.placement_conf import PlacementConf

    has_database = bool(config.database) or (options.state_dir / DATABASE_FILE).exists()
    conf = PlacementConf(options.placement_conf, options.auth, has_database)
    for warning in conf.warnings:
        log.warning(warning)
    return conf


def _leave() -> None:
    """A hung database must not hold up a stop. Whatever was acknowledged is durable already."""
    log.error("stopped without waiting any longer for the database")
    os._exit(1)


def _make_state_dir(path: Path) -> None:
    try:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        cause = "it is a file" if isinstance(error, FileExistsError) else error.strerror
        raise ConfigError(f"{path} cannot be the state directory: {cause}") from error


def _check_exposure(options: ServerOptions, config: ServerConfig, listener: socket.socket) -> None:
    if options.auth != "noauth":
        listening.check_encrypted(config, listener)
    elif not (listening.is_loopback(listener) or options.force_noauth):
        raise ConfigError(
            f"--auth noauth would make an administrator of anyone who can reach {config.listen}"
            "; listen on a loopback address, or add --force-noauth"
        )


@dataclass(frozen=True)
class _Process:
    options: ServerOptions
    leadership: Leadership
    front: Front
    listener: socket.socket
    context: ssl.SSLContext | None
    stop_deadline: threading.Timer

    async def run(self, beside: WhileServing | None) -> None:
        loop = asyncio.get_running_loop()
        leading = asyncio.create_task(self.leadership.run())
        serving = asyncio.create_task(self._serve(beside))
        watchdog = asyncio.create_task(self._feed_watchdog())
        for number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(number, _cancel_once, serving)
        loop.add_signal_handler(signal.SIGHUP, self._reload)
        await asyncio.wait([leading, serving], return_when=asyncio.FIRST_COMPLETED)
        notify("STOPPING=1")
        for task in (serving, leading, watchdog):  # Requests end before the ledger under them.
            _cancel_once(task)
            await asyncio.wait([task])
            if task is serving:
                self.stop_deadline.start()
        for task in (leading, serving):
            if not task.cancelled():
                task.result()

    async def _serve(self, beside: WhileServing | None) -> None:
        await self.leadership.settled.wait()
        config, token_file = self.leadership.config, self.leadership.token_file
        certificate = Path(config.tls.cert) if config.tls else None
        url = listening.local_url(self.listener, "https" if certificate else "http")
        front = self.front
        with announce(url, token_file, certificate, demo=self.options.demo):
            async with (
                front.relay.running() if self.leadership.lease else nullcontext(),
                http.serving(front, self.listener, self.context, lambda: front.drain_seconds),
            ):
                log.info("listening", url=url, auth=self.options.auth)
                notify("READY=1")
                try:
                    if beside and token_file:
                        await beside(url, secret_in(token_file.read_bytes()))
                    else:
                        await asyncio.Future()
                finally:
                    await front.leave()

    async def _feed_watchdog(self) -> None:
        """Only while the ledger, or a standby's look at the lease, keeps coming round."""
        while period := watchdog_seconds():
            if time.monotonic() - self.leadership.last_progress < period / 2:
                notify("WATCHDOG=1")
            await asyncio.sleep(period / 4)

    def _reload(self) -> None:
        notify_reloading()
        try:
            old, new = self.leadership.config, self.options.read_config()
            if (old.listen, old.database, not old.tls) != (new.listen, new.database, not new.tls):
                raise ConfigError("listen, database and turning TLS on or off need a restart")
            if old.sources != new.sources:
                raise ConfigError("a change to [sources] needs a restart")
            own_address(new.advertise, self.listener, None)  # Refused before anything changes.
            if self.context and new.tls:
                listening.renew_certificate(self.context, new.tls)
            self.front.advertise(own_address(new.advertise, self.listener, self.context))
            self.leadership.reconfigure(new)
        except ConfigError as error:
            log.error("kept the old configuration", cause=str(error))
        else:
            log.info("reloaded the configuration")
        notify("READY=1")


def _cancel_once(task: asyncio.Task[None]) -> None:
    if not task.cancelling():
        task.cancel()
