"""Resource providers, their inventories and the trees they form."""

import functools
import sys
from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeVar, cast

from msgspec.structs import force_setattr, replace

from moorage_common.wire.base import MAX_AMOUNT
from moorage_reconciler.model.table import Index, Record, Table

F = TypeVar("F", bound=Callable[..., Any])
H = TypeVar("H", bound=Hashable)

SHARES_VIA_AGGREGATE = "MISC_SHARES_VIA_AGGREGATE"
NOTHING: dict[str, Any] = {}
"""Stands for every empty dict in a record."""


def _remembering(function: F) -> F:
    """`lru_cache`, but the function stays generic."""
    return cast(F, functools.lru_cache(maxsize=1 << 14, typed=True)(function))


@_remembering
def shared(value: H) -> H:
    """An equal value that other records hold too. Fleets repeat themselves, so this saves much."""
    return value


def shared_dict(items: dict[str, H]) -> dict[str, H]:
    """Like `shared`, for a dict that nobody changes."""
    return _dict_of(tuple(items.items()))


@_remembering
def _dict_of(items: tuple[tuple[str, H], ...]) -> dict[str, H]:
    return {sys.intern(key): shared(value) for key, value in items}


class Inventory(Record, frozen=True, gc=True, dict=True):
    total: int
    reserved: int = 0
    min_unit: int = 1
    max_unit: int = MAX_AMOUNT
    step_size: int = 1
    allocation_ratio: float = 1.0

    @functools.cached_property
    def capacity(self) -> int:
        return int((self.total - self.reserved) * self.allocation_ratio)

    def allows(self, amount: int) -> bool:
        """Whether one consumer may hold this amount, room aside."""
        return self.min_unit <= amount <= self.max_unit and amount % self.step_size == 0


class Provider(Record, frozen=True):
    uuid: str
    name: str
    root: str
    parent: str | None = None
    generation: int = 0
    inventories: dict[str, Inventory] = {}
    traits: frozenset[str] = frozenset()
    aggregates: tuple[str, ...] = ()
    created_at: float = 0.0
    updated_at: float = 0.0
    used: dict[str, int] = {}
    """The sum of allocations for each class that has any. The ledger keeps it; it is not stored."""
    unbooked: dict[str, int] = {}
    """What reported domains use or block beyond their claims. The ledger keeps it, like `used`."""

    def free(self, resource_class: str) -> int:
        """What a new guest can have. Below zero when more is in use than there is."""
        free = self.unclaimed(resource_class)
        return free - self.unbooked.get(resource_class, 0) if self.unbooked else free

    def unclaimed(self, resource_class: str) -> int:
        """By the books alone. Below zero when the provider is over capacity."""
        inventory = self.inventories.get(resource_class)
        return (inventory.capacity if inventory else 0) - self.used.get(resource_class, 0)

    def in_use(self, resource_class: str) -> int:
        return self.used.get(resource_class, 0) + self.unbooked.get(resource_class, 0)


def differ_in_usage_alone(old: Provider | None, new: Provider | None) -> bool:
    """As after a claim. False may also mean that it cannot tell at a glance."""
    return (
        old is not None
        and new is not None
        and old.inventories is new.inventories
        and old.traits is new.traits
        and old.aggregates is new.aggregates
        and old.name == new.name
        and old.parent == new.parent
        and old.root == new.root
    )


class Tree:
    """A root and everything under it. Any change to one of them makes a new tree."""

    __slots__ = ("providers", "reading", "root")

    def __init__(self, root: Provider, providers: dict[str, Provider]) -> None:
        self.root = root
        self.providers = providers
        self.reading: object = None
        """Where the scheduler keeps the tree as plain numbers."""

    def subtree(self, uuid: str) -> Iterator[Provider]:
        """The provider and its descendants, depth first."""
        children: dict[str | None, list[Provider]] = {}
        for each in self.providers.values():
            children.setdefault(each.parent, []).append(each)
        pending = [self.providers[uuid]]
        while pending:
            provider = pending.pop()
            yield provider
            pending += reversed(children.get(provider.uuid, ()))


def _compact(provider: Provider) -> Provider:
    force_setattr(provider, "uuid", sys.intern(provider.uuid))
    force_setattr(provider, "root", sys.intern(provider.root))
    force_setattr(provider, "parent", provider.parent and sys.intern(provider.parent))
    force_setattr(provider, "inventories", shared_dict(provider.inventories))
    force_setattr(provider, "traits", shared(provider.traits))
    force_setattr(provider, "aggregates", shared(provider.aggregates))
    force_setattr(provider, "unbooked", provider.unbooked or NOTHING)
    return provider


PROVIDERS = Table(
    "provider",
    Provider,
    key=lambda provider: provider.uuid,
    to_store=lambda provider: replace(provider, used={}, unbooked={}),
    from_store=_compact,
)
# No index of providers may read their usage, generation or times.
PROVIDERS_BY_NAME = Index(PROVIDERS, lambda provider: (provider.name,))
PROVIDERS_BY_PARENT = Index(PROVIDERS, lambda each: (each.parent,) if each.parent else ())
PROVIDERS_BY_AGGREGATE = Index(PROVIDERS, lambda provider: provider.aggregates)
