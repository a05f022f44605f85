"""Consumers and what they hold."""

import re
import sys
import uuid
from collections import Counter
from collections.abc import Iterable, Mapping

from msgspec.structs import force_setattr

from moorage_reconciler.model.provider import shared
from moorage_reconciler.model.table import Index, Record, Table

INSTANCE = "INSTANCE"
MIGRATION = "MIGRATION"
"""The type of a consumer that holds a moving guest's share of its other host."""
HELD_ROOM = "HELD_ROOM"
"""The type of a consumer that holds the room that a plan has made."""
NO_TYPE = "unknown"
"""Placement's word for a consumer without a type."""
NOBODY = "00000000-0000-0000-0000-000000000000"
"""The project and user of a guest whose owner is unknown, as in Placement."""

UUID_PATTERN = "[0-9a-f]{8}-[0-9a-f]{4}-[0-9a-f]{4}-[0-9a-f]{4}-[0-9a-f]{12}"
_CANONICAL_UUID = re.compile(UUID_PATTERN)


class Allocation(Record, frozen=True, array_like=True, order=True):
    provider: str
    resource_class: str
    amount: int


Rows = tuple[Allocation, ...]


class Consumer(Record, frozen=True):
    """It exists only while it holds something."""

    uuid: str
    project: str
    user: str
    allocations: tuple[Allocation, ...]
    """One row for each provider and class, in no particular order."""
    type: str | None = None
    generation: int = 0
    changed_at: float = 0.0
    moved_at: float = 0.0
    """When it last got CPUs or memory on another host than it had them on."""

    def totals(self) -> Counter[str]:
        return totals(self.allocations)

    def by_provider(self) -> dict[str, dict[str, int]]:
        nested: dict[str, dict[str, int]] = {}
        for row in self.allocations:
            nested.setdefault(row.provider, {})[row.resource_class] = row.amount
        return nested


def canonical_uuid(text: str) -> str | None:
    """Lower case with dashes, from any spelling that OpenStack takes, or None."""
    if _CANONICAL_UUID.fullmatch(text):
        return text
    try:
        parsed = uuid.UUID(text)
    except ValueError:
        return None
    digits = text.replace("urn:", "").replace("uuid:", "").strip("{}").replace("-", "")
    return str(parsed) if parsed.hex == digits.lower() else None


def plain_uuid(typed: str) -> str:
    """As libvirt and the ledger spell it. What is no UUID is left as it is."""
    return canonical_uuid(typed) or typed


def totals(allocations: Iterable[Allocation]) -> Counter[str]:
    """The amount of each class, wherever it is held."""
    summed: Counter[str] = Counter()
    for row in allocations:
        summed[row.resource_class] += row.amount
    return summed


def rows_of(amounts: Mapping[str, Mapping[str, int]]) -> tuple[Allocation, ...]:
    """Rows from amounts by provider and class, without the zeros."""
    return tuple(
        Allocation(provider, resource_class, amount)
        for provider, held in amounts.items()
        for resource_class, amount in held.items()
        if amount
    )


REPEATED_IN_CONSUMERS = ("project", "user", "type")


def _compact(consumer: Consumer) -> Consumer:
    for name in REPEATED_IN_CONSUMERS:
        force_setattr(consumer, name, shared(getattr(consumer, name)))
    for row in consumer.allocations:
        force_setattr(row, "provider", sys.intern(row.provider))
        force_setattr(row, "resource_class", sys.intern(row.resource_class))
    return consumer


CONSUMERS = Table("consumer", Consumer, key=lambda consumer: consumer.uuid, from_store=_compact)
CONSUMERS_BY_PROVIDER = Index(CONSUMERS, lambda each: {row.provider for row in each.allocations})
CONSUMERS_BY_PROJECT = Index(CONSUMERS, lambda consumer: (consumer.project,))
