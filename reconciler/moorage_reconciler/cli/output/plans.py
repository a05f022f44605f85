"""Printing a plan as a before-and-after diff."""

from collections.abc import Iterator

from moorage_common.printing import named
from moorage_common.wire.base import MAX_AMOUNT
from moorage_common.wire.plans import AmountsByProvider, InventoryView, PlanView, ProviderState
from moorage_reconciler.cli.output.text import say

_STYLES = {"+": "green", "-": "red", "~": "bold"}


def print_plan(plan: PlanView, indent: str = "") -> None:
    for line in plan_lines(plan):
        say(indent + line, _STYLES[line.lstrip()[0]])


def plan_lines(plan: PlanView) -> Iterator[str]:
    for provider in plan.providers:
        old, new = provider.before, provider.after
        name = " -> ".join(dict.fromkeys(side.name for side in (old, new) if side))
        yield f"{_sign(old, new)} provider {name}"
        yield from _difference(_provider_facts(old), _provider_facts(new))
    for consumer in plan.consumers:
        guest = named(consumer.uuid, consumer.name)
        yield f"{_sign(consumer.before, consumer.after)} consumer {guest}"
        yield from _difference(holding_lines(consumer.before), holding_lines(consumer.after))


def holding_lines(holdings: AmountsByProvider | None) -> list[str]:
    """`h1-numa0: MEMORY_MB 2048, VCPU 2`, for each provider."""
    return [
        f"{provider}: " + ", ".join(f"{name} {amount}" for name, amount in sorted(held.items()))
        for provider, held in sorted((holdings or {}).items())
    ]


def inventory_terms(inventory: InventoryView) -> list[str]:
    """The settings that differ from the defaults."""
    settings = (
        ("reserved", inventory.reserved, 0),
        ("ratio", inventory.allocation_ratio, 1),
        ("min", inventory.min_unit, 1),
        ("max", inventory.max_unit, MAX_AMOUNT),
        ("step", inventory.step_size, 1),
    )
    return [f"{word} {value:.10g}" for word, value, default in settings if value != default]


def _sign(before: object, after: object) -> str:
    return "+" if before is None else "-" if after is None else "~"


def _provider_facts(state: ProviderState | None) -> list[str]:
    if state is None:
        return []
    return [
        *([f"under {state.parent}"] if state.parent else []),
        *(
            ", ".join([f"{name} {each.total}", *inventory_terms(each)])
            for name, each in sorted(state.inventories.items())
        ),
        *(f"trait {trait}" for trait in state.traits),
        *(f"aggregate {aggregate}" for aggregate in state.aggregates),
    ]


def _difference(before: list[str], after: list[str]) -> Iterator[str]:
    yield from (f"    - {fact}" for fact in before if fact not in after)
    yield from (f"    + {fact}" for fact in after if fact not in before)
