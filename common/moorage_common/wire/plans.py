"""A plan as users see it: what each provider and consumer was, and what it becomes."""

from moorage_common.wire.base import Wire


class InventoryView(Wire, frozen=True):
    total: int
    reserved: int
    min_unit: int
    max_unit: int
    step_size: int
    allocation_ratio: float


class ProviderState(Wire, frozen=True):
    name: str
    parent: str | None
    """By name, or by UUID if it no longer exists."""
    inventories: dict[str, InventoryView]
    traits: tuple[str, ...]
    aggregates: tuple[str, ...]


class ProviderChange(Wire, frozen=True):
    uuid: str
    before: ProviderState | None
    after: ProviderState | None


AmountsByProvider = dict[str, dict[str, int]]
"""Amounts by provider name and class."""


class ConsumerChange(Wire, frozen=True):
    uuid: str
    before: AmountsByProvider | None
    after: AmountsByProvider | None
    name: str | None = None
    """The guest's, if it is known."""


class PlanView(Wire, frozen=True):
    providers: tuple[ProviderChange, ...] = ()
    consumers: tuple[ConsumerChange, ...] = ()
