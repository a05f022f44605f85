"""Sending each request to the API that it is for."""

import time

from starlette.types import ASGIApp, Receive, Scope, Send

from moorage_reconciler.api import monitoring, nova_events
from moorage_reconciler.api.placement.server import send_refusal
from moorage_reconciler.api.v1.routing import PREFIX
from moorage_reconciler.api.v1.server import V1Api, refusal
from moorage_reconciler.api.web.files import page_files
from moorage_reconciler.model.errors import Refused

_UNDER_PREFIX = f"{PREFIX}/"


class Dispatcher:
    def __init__(
        self,
        placement: ASGIApp,
        v1: V1Api,
        monitor: monitoring.Monitoring,
        nova: ASGIApp | None = None,
    ) -> None:
        self._nova = nova
        self._v1 = v1
        self._placement = placement
        self._monitor = monitor
        self._untimed = page_files() | dict.fromkeys(monitoring.PATHS, monitor)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path: str = scope["path"]
        if path in self._untimed:
            await self._untimed[path](scope, receive, send)
            return
        if self._nova and path.startswith(nova_events.PREFIX):
            await self._nova(scope, receive, send)
            return
        started = time.perf_counter()
        await (self._v1 if _is_v1(path) else self._placement)(scope, receive, send)
        self._monitor.latencies[monitoring.route_group(path)].observe(time.perf_counter() - started)

    def has_read(self, scope: Scope) -> bool:
        """Whether this is a GET for Placement, or for one of the `/v1` routes that it was given."""
        path: str = scope["path"]
        if path.startswith(nova_events.PREFIX):
            return False
        return scope["method"] == "GET" and (not _is_v1(path) or self._v1.was_given("GET", path))


async def refuse(error: Refused, scope: Scope, receive: Receive, send: Send) -> None:
    """In the format of the API that the request is for."""
    if _is_v1(scope["path"]) or scope["path"] in monitoring.PATHS:
        await refusal(error)(scope, receive, send)
    else:
        await send_refusal(error, scope, send)


def _is_v1(path: str) -> bool:
    return path.startswith(_UNDER_PREFIX) or path == PREFIX
