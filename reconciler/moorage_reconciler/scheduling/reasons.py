"""Why a host cannot take a request, in an operator's words and in a tenant's.

This is only the wording. It has already been decided that the host fails.
"""

from collections.abc import Mapping, Sequence
from enum import IntEnum
from typing import get_args

from msgspec import Struct
from msgspec.structs import replace

from moorage_common.wire.explain import Reason
from moorage_reconciler.model.provider import Provider
from moorage_reconciler.scheduling.shape import is_device_class
from moorage_reconciler.scheduling.words import amounts_in_words, either, listed, some_of
from moorage_reconciler.search.query import RequestGroup
from moorage_reconciler.search.rules import room
from moorage_reconciler.usage.compute import is_compute

HOPELESS = 10.0
_PROVIDERS_LISTED = 4
_TIE = 1e-6
RANK = {reason: rank for rank, reason in enumerate(get_args(Reason))}
"""A host that is ruled out for a later reason came nearer."""


class Stage(IntEnum):
    """The order of the filters. A tenant is told what stopped the hosts that got furthest."""

    ENABLED = 1
    LAUNCHES = 2
    ZONE = 3
    VOLUMES = 4
    TRAITS = 5
    ROOM = 6
    LOCALITY = 7
    UNTRIED = 8
    FRESH = 9
    GROUP = 10


class Refusal(Struct, frozen=True):
    reason: Reason
    summary: str
    """For an operator. It is true of every host that is refused for this."""
    gap: float = 1.0
    """How far the host is from meeting it. Having none of an amount is 1."""
    detail: str | None = None
    """The summary with this host's own figures, if it has any."""
    stage: Stage = Stage.ROOM
    for_tenant: str = "no suitable host has room for it"
    """It speaks of the request, and names no host, zone or number of them."""


COMPETING = Refusal("groups_compete", "each group fits, but they need the same room", 0.5)
NOT_ISOLATED = Refusal(
    "isolation",
    "too few providers with room to give each group its own (group_policy=isolate)",
    0.5,
)


def no_room(name: str, amount: int, providers: Sequence[Provider]) -> Refusal:
    """No provider gives this amount."""
    holders = [each for each in providers if name in each.inventories]
    frees = [max(0, each.free(name)) for each in holders]
    most, free = max(frees, default=0), sum(frees)
    if most >= amount:
        return _wrong_unit(name, amount, holders[frees.index(most)])
    gap = 1 - most / amount
    if free >= amount:
        return _scattered({name: amount}, holders, gap)
    found = too_little(name, amount, free, most, holders)
    if found.reason == "too_little_free" and most < free:
        piece = f", and at most {most} on one {_kind_of(holders, name)[1]}"
        found = replace(found, detail=f"{found.detail}{piece}")
    # A host's total breaks ties, since that is the figure that the words lead with.
    return replace(found, gap=gap + _TIE * found.gap) if holders else found


def no_room_for_all(name: str, amounts: Sequence[int], providers: Sequence[Provider]) -> Refusal:
    """Each of these amounts fits, but not all of them at once."""
    holders = [each for each in providers if name in each.inventories]
    whole, free = sum(amounts), sum(max(0, each.free(name)) for each in holders)
    if (allowed := sum(room(each, name) for each in holders)) < whole:
        return too_little(name, whole, free, allowed, holders)
    reason, kind = _kind_of(holders, name)
    pieces = " + ".join(map(str, amounts))
    summary = f"{whole} {name} fits the host, but its {kind}s cannot take it as {pieces}"
    return Refusal(reason, summary, 0.5, f"{summary}: {_frees(holders, [name])}")


def no_room_together(resources: Mapping[str, int], providers: Sequence[Provider]) -> Refusal:
    """Each class of a group fits, but on different providers."""
    holders = [each for each in providers if resources.keys() <= each.inventories.keys()]
    if not holders:
        text = f"no one provider has {listed(resources)}, as a group with a suffix needs"
        return Refusal("no_single_provider", text)
    gap = min(
        sum(max(0.0, 1 - room(each, name) / amount) for name, amount in resources.items())
        for each in holders
    )
    return _scattered(resources, holders, gap)


def too_little(
    name: str, amount: int, free: int, allowed: int, holders: Sequence[Provider]
) -> Refusal:
    """Between them the holders have `free`, of which one guest is `allowed` less than it needs."""
    told, gap = not_free(name, amount), 1 - free / amount
    if not holders:
        return Refusal("no_inventory", f"no {name} at all", 2.0, for_tenant=told)
    if free >= amount:
        summary = f"max_unit allows one guest less than {amount} {name}"
        detail = f"max_unit allows one guest {allowed} {name}, not {amount}"
        return Refusal("max_unit", summary, 1 - allowed / amount, detail, for_tenant=told)
    closed = [each for each in holders if (held := each.inventories[name]).reserved >= held.total]
    if closed and free + sum(e.inventories[name].total + e.free(name) for e in closed) >= amount:
        when = "hardware has vanished or is withheld"
        summary = f"the {name} that it needs is fully reserved, as when {when}"
        detail = f"{summary}: {some_of([each.name for each in closed])}"
        return Refusal("fully_reserved", summary, gap, detail, for_tenant=told)
    summary = f"too little free {name} (needs {amount})"
    detail = f"needs {amount} {name} and has {free} free: {amount - free} short"
    if taken := sum(each.unbooked.get(name, 0) for each in holders):
        detail += f"; guests may be using {taken} that no claim counts (see `moorage tree`)"
    return Refusal("too_little_free", summary, gap, detail, for_tenant=told)


def not_free(name: str, amount: int) -> str:
    return f"no suitable host has {amount} {name} free"


def trait_elsewhere(
    any_of: frozenset[str], group: RequestGroup, providers: Sequence[Provider]
) -> Refusal:
    """The host has the trait, but the providers that could serve the group do not."""
    having = next((each for each in providers if not any_of.isdisjoint(each.traits)), None)
    if having is None or not group.resources:
        return missing_trait(any_of)
    where = f"a provider with room for {amounts_in_words(group.resources)}"
    summary = f"trait {either(any_of)} is not on {where}"
    detail = f"trait {either(any_of)} is on {having.name}, which is not {where}"
    return Refusal("missing_trait", summary, 0.5, detail)


def missing_trait(any_of: frozenset[str]) -> Refusal:
    text, told = (
        f"missing trait {either(any_of)}",
        f"no available host offers the trait {min(any_of)}",
    )
    return Refusal("missing_trait", text, stage=Stage.TRAITS, for_tenant=told)


def forbidden_trait(name: str) -> Refusal:
    text, told = f"has forbidden trait {name}", f"no available host is without the trait {name}"
    return Refusal("forbidden_trait", text, stage=Stage.TRAITS, for_tenant=told)


def apart(groups: Sequence[RequestGroup], providers: Sequence[Provider]) -> Refusal:
    """Each of these groups fits, but not under one provider."""
    names = list(dict.fromkeys(name for group in groups for name in group.resources))
    suffixes = ",".join(group.suffix for group in groups)
    holders = [each for each in providers if any(room(each, name) for name in names)]
    devices = [name for name in names if is_device_class(name)]
    reason: Reason = "same_subtree"
    summary = f"the groups fit, but not in one subtree (same_subtree={suffixes})"
    if devices and any(map(is_compute, names)):
        reason, summary = "no_device_beside_cpus", f"no free {either(devices)} beside the free CPUs"
    return Refusal(reason, summary, 0.5, f"{summary}: {_frees(holders, names)}")


def _wrong_unit(name: str, amount: int, provider: Provider) -> Refusal:
    units = provider.inventories[name]
    reason: Reason
    if amount < units.min_unit:
        reason, relation, bound = "min_unit", "below", units.min_unit
    elif amount > units.max_unit:
        reason, relation, bound = "max_unit", "above", units.max_unit
    else:
        reason, relation, bound = "step_size", "not a multiple of", units.step_size
    summary = f"{amount} {name} is {relation} {reason}"
    off = amount % bound if reason == "step_size" else abs(amount - bound)
    return Refusal(reason, summary, off / amount, f"{summary} {bound} on {provider.name}")


def _scattered(resources: Mapping[str, int], holders: Sequence[Provider], gap: float) -> Refusal:
    reason, kind = _kind_of(holders, next(iter(resources)))
    summary = f"{amounts_in_words(resources)} fits the host but no single {kind}"
    return Refusal(reason, summary, gap, f"{summary}: {_frees(holders, list(resources))}")


def _kind_of(holders: Sequence[Provider], name: str) -> tuple[Reason, str]:
    nested = any(each.parent for each in holders)
    if nested and is_compute(name):
        return "no_single_numa_node", "NUMA node"
    return "no_single_provider", "device" if nested and is_device_class(name) else "provider"


def _frees(holders: Sequence[Provider], names: Sequence[str]) -> str:
    shown = [
        f"{each.name} has {amounts_in_words(free)} free"
        for each in holders[:_PROVIDERS_LISTED]
        if (free := {name: max(0, each.free(name)) for name in names if name in each.inventories})
    ]
    more = len(holders) - _PROVIDERS_LISTED
    return "; ".join([*shown, f"and {more} more"] if more > 0 else shown)
