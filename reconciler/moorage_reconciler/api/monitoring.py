"""`/healthz`, `/readyz` and `/metrics`."""

import itertools
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from starlette.responses import PlainTextResponse, Response
from starlette.types import Receive, Scope, Send

from moorage_reconciler.access.auth import Authenticator
from moorage_reconciler.api.v1.server import refusal
from moorage_reconciler.ledger.ledger import Ledger
from moorage_reconciler.ledger.metrics import Metric, MetricSource, prometheus_text
from moorage_reconciler.model.errors import Forbidden, Refused

PATHS = frozenset(["/healthz", "/readyz", "/metrics"])
BOUNDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0)


@dataclass(slots=True)
class Latency:
    """How long requests take. This is on every request's path, so it only counts."""

    counts: list[int] = field(default_factory=lambda: [0] * (len(BOUNDS) + 1))
    seconds: float = 0.0

    def observe(self, seconds: float) -> None:
        self.counts[bisect_left(BOUNDS, seconds)] += 1
        self.seconds += seconds


def route_group(path: str) -> str:
    """One of a few fixed words, so that no caller can invent a label."""
    if "/allocations" in path:
        return "allocations"
    if path.startswith("/v1/"):
        if "/console" in path:  # These wait on purpose.
            return "console"
        return "sync" if path.startswith("/v1/sync") else "v1"
    return "candidates" if path.endswith("/allocation_candidates") else "placement"


class Monitoring:
    def __init__(
        self, ledger: Ledger, authenticator: Authenticator, sources: Sequence[MetricSource]
    ) -> None:
        self.latencies: dict[str, Latency] = defaultdict(Latency)
        self._ledger = ledger
        self._authenticator = authenticator
        self._sources = sources

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            response = await self._answer(scope)
        except Refused as error:
            response = refusal(error)
        await response(scope, receive, send)

    async def _answer(self, scope: Scope) -> Response:
        if scope["path"] == "/readyz":
            await self._ledger.fresh()
        if scope["path"] != "/metrics":
            return PlainTextResponse("ok\n")
        request = (scope["method"], scope["path"])
        caller = await self._authenticator.authenticate(dict(scope["headers"]), request)
        if not (caller.is_admin or "monitor" in caller.roles):
            raise Forbidden("this needs a token with the monitor or the admin policy")
        metrics = [metric for source in self._sources for metric in await source()]
        return _exposition(metrics, self.latencies)


def _exposition(metrics: Iterable[Metric], latencies: Mapping[str, Latency]) -> Response:
    from prometheus_client import ProcessCollector, core

    histogram = core.HistogramMetricFamily(
        "moorage_request_seconds", "Time to answer a request.", labels=["route"]
    )
    for route, latency in latencies.items():
        bounds = [*map(str, BOUNDS), "+Inf"]
        buckets = list(zip(bounds, itertools.accumulate(latency.counts), strict=True))
        histogram.add_metric([route], buckets, latency.seconds)
    text = prometheus_text(metrics, histogram, *ProcessCollector(registry=None).collect())
    return Response(text, media_type="text/plain; version=0.0.4")
