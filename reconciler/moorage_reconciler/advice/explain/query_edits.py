"""The changes that can be made to a candidates query."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from moorage_reconciler.advice.explain.probe import Probe
from moorage_reconciler.advice.explain.repair import Knob, Knobs, Turns, units_of
from moorage_reconciler.scheduling.shape import is_device_class
from moorage_reconciler.scheduling.words import amounts_in_words, either, listed
from moorage_reconciler.search.query import Condition, Query, RequestGroup
from moorage_reconciler.usage.compute import is_compute

_SPLITS = (2, 3, 4, 8)
_MOST_DEVICES = 16


def knobs_of(probe: Probe, query: Query, groups: Sequence[RequestGroup]) -> Knobs:
    """Amounts come first, since a condition on a group means nothing without them."""
    amounts: Knobs = {}
    switches: Knobs = {}

    def add(owner: Hashable, condition: Condition, called: Callable[[str], str], at: str) -> None:
        for any_of in condition.required:
            switches[owner, any_of] = Knob(f"do not require {either(map(called, any_of))}{at}", 0.6)
        for name in sorted(condition.forbidden):
            switches[owner, name] = Knob(f"do not forbid {called(name)}{at}", 0.6)

    for group in groups:
        suffix = group.suffix
        at = f" in group {suffix}" if suffix else ""
        for name, asked in group.resources.items():
            amounts["resources", suffix, name] = Knob(
                f"do without the {asked} {name}{at}",
                asked=asked,
                units=units_of(probe.columns, name),
                changed=f"ask for {{}} {name} instead of {asked}{at}".format,
            )
        add(("required", suffix), group.traits, "trait {}".format, at)
        add(("member_of", suffix), group.aggregates, probe.aggregate_name, at)
        if group.in_tree:
            switches["in_tree", suffix] = Knob(f"drop in_tree{suffix}", 1.0)
    add("root_required", query.root_traits, "trait {}".format, "")
    if query.isolate:
        switches["isolate"] = Knob("let groups share a provider (group_policy=none)", 0.3)
    for suffixes in query.same_subtree:
        switches[suffixes] = Knob(f"drop same_subtree={','.join(sorted(suffixes))}", 0.4)
    return amounts | switches


def turned(query: Query, turns: Turns) -> Query | None:
    """None if nothing is left to ask for."""

    def left_of(owner: Hashable, condition: Condition) -> Condition:
        required = (each for each in condition.required if turns.get((owner, each), 1))
        forbidden = (each for each in condition.forbidden if turns.get((owner, each), 1))
        return Condition(tuple(required), frozenset(forbidden))

    subtrees = [each for each in query.same_subtree if turns.get(each, 1)]
    tied, groups = frozenset().union(*subtrees), []
    for asked in query.groups:
        suffix = asked.suffix
        amounts = {k: turns.get(("resources", suffix, k), n) for k, n in asked.resources.items()}
        group = RequestGroup(
            suffix,
            {name: amount for name, amount in amounts.items() if amount},
            left_of(("required", suffix), asked.traits),
            left_of(("member_of", suffix), asked.aggregates),
            asked.in_tree if turns.get(("in_tree", suffix), 1) else None,
        )
        # A query string cannot name a group that says nothing.
        if group.resources or (suffix in tied and group != RequestGroup(suffix)):
            groups.append(group)
    if not any(group.resources for group in groups):
        return None
    kept = {group.suffix for group in groups}
    return replace(
        query,
        groups=tuple(groups),
        isolate=bool(turns.get("isolate", query.isolate)),
        same_subtree=tuple(each & kept for each in subtrees if each & kept),
        root_traits=left_of("root_required", query.root_traits),
    )


def rewordings(query: Query) -> Iterator[tuple[str, Query]]:
    """Queries that ask for just as much, in another way."""
    for group in query.groups:
        yield from _traits_on_root(query, group)
        if all(group.suffix not in tied for tied in query.same_subtree):
            for ways in _SPLITS:
                yield from _split(query, group, ways)
            yield from _device_by_device(query, group)


class Spread(NamedTuple):
    """Less of one class, in equal parts from several providers."""

    name: str
    asked: int
    parts: int
    most_each: int
    query: Callable[[int], Query | None]
    """Given the amount of a part."""


def spreads(query: Query, group: RequestGroup) -> Iterator[Spread]:
    """For each class, with the fewest parts first."""

    def less(name: str, parts: int, each: int) -> Query | None:
        smaller = replace(group, resources=group.resources | {name: parts * each})
        less = replace(query, groups=tuple(smaller if e is group else e for e in query.groups))
        ways = (
            _split(less, smaller, parts) if is_compute(name) else _device_by_device(less, smaller)
        )
        return next((changed for _, changed in ways), None)

    if any(group.suffix in tied for tied in query.same_subtree):
        return
    for name, asked in group.resources.items():
        if is_compute(name):
            ways = [(parts, (asked - 1) // parts) for parts in _SPLITS]
        else:
            counts = range(2, min(asked, _MOST_DEVICES + 1)) if is_device_class(name) else ()
            ways = [(parts, 1) for parts in counts]
        for parts, most in ways:
            yield Spread(name, asked, parts, most, partial(less, name, parts))


def _traits_on_root(query: Query, group: RequestGroup) -> Iterator[tuple[str, Query]]:
    """Each by itself, and then all."""
    plain = tuple(each for each in group.traits.required if len(each) == 1)
    if not (plain and group.resources):
        return
    for moved in dict.fromkeys([*((each,) for each in plain), plain]):
        rest = tuple(each for each in group.traits.required if each not in moved)
        changed = replace(group, traits=replace(group.traits, required=rest))
        root = replace(query.root_traits, required=(*query.root_traits.required, *moved))
        groups = tuple(changed if each is group else each for each in query.groups)
        words = f"ask for {listed(map(min, moved))} with root_required, not required{group.suffix}"
        yield words, replace(query, groups=groups, root_traits=root)


def _split(query: Query, group: RequestGroup, ways: int) -> Iterator[tuple[str, Query]]:
    whole = {name: n for name, n in group.resources.items() if is_compute(name)}
    rest = {name: n for name, n in group.resources.items() if name not in whole}
    suffixes = [f"{group.suffix[:56]}_NODE{n}" for n in range(ways)]
    others = [each for each in query.groups if each is not group]
    if not whole or any(n % ways for n in whole.values()):
        return
    if any(each.suffix in suffixes for each in others):
        return
    part = {name: n // ways for name, n in whole.items()}
    traits = Condition(forbidden=group.traits.forbidden) if rest else group.traits
    parts = [replace(group, suffix=each, resources=part, traits=traits) for each in suffixes]
    groups = (*others, *parts, *([replace(group, resources=rest)] if rest else []))
    words = f"split it into {ways} groups of {amounts_in_words(part)}, for separate NUMA nodes"
    yield words, replace(query, groups=groups)


def _device_by_device(query: Query, group: RequestGroup) -> Iterator[tuple[str, Query]]:
    """A group takes a class from one provider, and a GPU is a provider of one."""
    others = [each for each in query.groups if each is not group]
    for name, count in group.resources.items():
        if not (is_device_class(name) and 1 < count <= _MOST_DEVICES):
            continue
        suffixes = [f"{group.suffix[:20]}_{name[-40:]}{n}" for n in range(count)]
        if any(each.suffix in suffixes for each in others):
            continue
        rest = {k: n for k, n in group.resources.items() if k != name}
        bare = Condition(forbidden=group.traits.forbidden)
        words = f"ask for {name}:1 in each of {count} groups, as one provider has to meet a group"
        # The required traits may be those of the devices, or those of the rest.
        sides = [(group.traits, bare), (bare, group.traits)]
        for own, theirs in sides[: 2 if rest and group.traits.required else 1]:
            parts = [replace(group, suffix=e, resources={name: 1}, traits=own) for e in suffixes]
            kept = [replace(group, resources=rest, traits=theirs)] if rest else []
            yield words, replace(query, groups=(*others, *kept, *parts))
