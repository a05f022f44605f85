"""Figures for monitoring, gathered when they are asked for."""

from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Any, Generic, Literal, NamedTuple, TypeVar

from moorage_reconciler.ledger.ledger import Ledger
from moorage_reconciler.model.consumer import CONSUMERS
from moorage_reconciler.model.fleet import Fleet, Steps
from moorage_reconciler.model.provider import PROVIDERS

T = TypeVar("T")

_PROVIDERS_FOR_A_SECOND = 10_000


class Metric(NamedTuple):
    name: str
    """Without the prefix `moorage_`, and a counter's without `_total`."""
    help: str
    value: float | Mapping[str, float] | Mapping[tuple[str, str], float]
    """One number, or one for each value of `label`. Their number must not grow with the fleet."""
    label: str | tuple[str, str] = ""
    kind: Literal["gauge", "counter"] = "gauge"


MetricSource = Callable[[], Awaitable[Iterable[Metric]]]


def prometheus_text(metrics: Iterable[Metric], *ready_made: Any) -> bytes:
    from prometheus_client import core, generate_latest

    families = list(ready_made)
    for metric in metrics:
        kind = core.CounterMetricFamily if metric.kind == "counter" else core.GaugeMetricFamily
        if isinstance(metric.value, Mapping):
            family = kind(f"moorage_{metric.name}", metric.help, labels=_listed(metric.label))
            for label, value in metric.value.items():
                family.add_metric(_listed(label), value)
        else:
            family = kind(f"moorage_{metric.name}", metric.help, metric.value)
        families.append(family)

    class Gathered:
        def collect(self) -> list[Any]:
            return families

    return generate_latest(Gathered())


def _listed(labels: str | tuple[str, str]) -> list[str]:
    return [labels] if isinstance(labels, str) else list(labels)


class FleetWide(Generic[T]):
    """Figures that take a walk over the fleet. A large fleet's serve several scrapes."""

    def __init__(self, ledger: Ledger, gather: Callable[[Fleet], Steps[T]]) -> None:
        self._ledger, self._gather = ledger, gather
        self._kept: tuple[T, float] | None = None

    async def __call__(self) -> T:
        fleet, now = self._ledger.fleet, self._ledger.clock()
        if self._kept is None or now >= self._kept[1]:
            seconds = len(fleet.all(PROVIDERS)) // _PROVIDERS_FOR_A_SECOND
            self._kept = await self._ledger.run(self._gather(fleet)), now + seconds
        return self._kept[0]


def ledger_metrics(ledger: Ledger) -> MetricSource:
    by_class = FleetWide(ledger, _by_class)

    async def gather() -> Iterable[Metric]:
        return _of_ledger(ledger, *await by_class())

    return gather


def _of_ledger(ledger: Ledger, capacity: Counter[str], used: Counter[str]) -> list[Metric]:
    fleet = ledger.fleet
    return [
        Metric("commits", "Transactions committed.", ledger.commits, kind="counter"),
        Metric("commit_failures", "Commits that failed.", ledger.failed_commits, kind="counter"),
        Metric("commit_seconds", "Time spent committing.", ledger.commit_seconds, kind="counter"),
        Metric("providers", "Resource providers.", len(fleet.all(PROVIDERS))),
        Metric("consumers", "Consumers that hold allocations.", len(fleet.all(CONSUMERS))),
        Metric("capacity", "(total - reserved) x ratio, fleet-wide.", capacity, "resource_class"),
        Metric("used", "Allocated, fleet-wide.", used, "resource_class"),
    ]


def _by_class(fleet: Fleet) -> Steps[tuple[Counter[str], Counter[str]]]:
    capacity, used = Counter[str](), Counter[str]()
    for position, provider in enumerate(list(fleet.all(PROVIDERS))):
        for name, inventory in provider.inventories.items():
            capacity[name] += inventory.capacity
            used[name] += provider.used.get(name, 0)
        if position % 500 == 0:
            yield
    return capacity, used
