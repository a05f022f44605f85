"""Turning a plan into its wire form, with providers and guests by name."""

from collections.abc import Callable

from msgspec.structs import asdict

from moorage_common.wire.plans import (
    AmountsByProvider,
    ConsumerChange,
    InventoryView,
    PlanView,
    ProviderChange,
    ProviderState,
)
from moorage_reconciler.model.consumer import Consumer
from moorage_reconciler.model.fleet import FleetView
from moorage_reconciler.model.plan import Plan
from moorage_reconciler.model.provider import PROVIDERS, Provider


def view_plan(plan: Plan, fleet: FleetView, name_of: Callable[[str], str | None]) -> PlanView:
    """`fleet` names the providers that the plan only refers to."""
    before = _Side({each.uuid: each.before.name for each in plan.providers if each.before}, fleet)
    after = _Side({each.uuid: each.after.name for each in plan.providers if each.after}, fleet)
    return PlanView(
        tuple(
            ProviderChange(each.uuid, before.state(each.before), after.state(each.after))
            for each in plan.providers
        ),
        tuple(
            ConsumerChange(
                e.uuid, before.holdings(e.before), after.holdings(e.after), name_of(e.uuid)
            )
            for e in plan.consumers
        ),
    )


def holdings_of(consumer: Consumer, fleet: FleetView) -> AmountsByProvider:
    return _Side({}, fleet).holdings(consumer) or {}


class _Side:
    def __init__(self, names: dict[str, str], fleet: FleetView) -> None:
        self._names = names
        self._fleet = fleet

    def state(self, provider: Provider | None) -> ProviderState | None:
        if provider is None:
            return None
        return ProviderState(
            provider.name,
            provider.parent and self._name(provider.parent),
            {name: InventoryView(**asdict(each)) for name, each in provider.inventories.items()},
            tuple(sorted(provider.traits)),
            provider.aggregates,
        )

    def holdings(self, consumer: Consumer | None) -> AmountsByProvider | None:
        if consumer is None:
            return None
        return {self._name(uuid): held for uuid, held in consumer.by_provider().items()}

    def _name(self, uuid: str) -> str:
        if uuid in self._names:
            return self._names[uuid]
        provider = self._fleet.get(PROVIDERS, uuid)
        return provider.name if provider else uuid
