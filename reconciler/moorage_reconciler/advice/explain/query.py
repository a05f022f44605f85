"""Why a candidates query fits nowhere. The verdict is that of the search itself."""

import heapq
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from functools import partial

from msgspec.structs import replace

from moorage_common.wire.explain import Explanation, Suggestion
from moorage_reconciler.advice.explain.checks import Checks, FailedCheck, unlike
from moorage_reconciler.advice.explain.funnel import Funnel, distance
from moorage_reconciler.advice.explain.probe import EVERYWHERE, Probe
from moorage_reconciler.advice.explain.query_edits import (
    Spread,
    knobs_of,
    rewordings,
    spreads,
    turned,
)
from moorage_reconciler.advice.explain.repair import Repair, Turns, one_turn, several_turns
from moorage_reconciler.advice.explain.spelling import Typo, corrected, typos_in
from moorage_reconciler.advice.explain.words import passed_over, query_string
from moorage_reconciler.model.fleet import Steps
from moorage_reconciler.scheduling.filters import DISABLED, enabled
from moorage_reconciler.scheduling.reasons import HOPELESS, RANK, Refusal
from moorage_reconciler.scheduling.words import listed
from moorage_reconciler.search.bits import Bits, ascending, members, union
from moorage_reconciler.search.budget import TooMuchWork
from moorage_reconciler.search.query import Query, RequestGroup
from moorage_reconciler.search.requirements import Requirements
from moorage_reconciler.search.rules import has_traits
from moorage_reconciler.search.solve import first_solution, solve

_HOSTS_BETWEEN_PAUSES = 32
_SHORTLIST = 100
_HOSTS_REPAIRED = 3
_DISABLED_HOSTS_TRIED = 50


def explain_query(probe: Probe, query: Query) -> Steps[Explanation]:
    funnel = Funnel(query_string(query))
    if typos := (yield from typos_in(probe.fleet, query)):
        return (yield from _misspelt(probe, query, typos, funnel))
    fitting = yield from probe.fitting(query)
    roots = [probe.root(slot) for slot in members(fitting & probe.host_slots or fitting)]
    funnel.fitting += [root.name for root in roots]
    unfit = probe.host_slots & ~fitting
    off = (probe.columns.slots.get(host.root) for host in probe.hosts.values() if host.disabled)
    disabled = unfit & union(1 << slot for slot in off if slot is not None)
    failures = [FailedCheck(disabled, replace(DISABLED, gap=HOPELESS / 2))]
    failures += yield from Checks(probe, query, unfit & ~disabled).failures()
    gaps = yield from _pour(probe, failures, funnel)
    if fitting:
        idle = yield from probe.out_of_service(roots)
        funnel.notes += [f"It fits on {passed_over(*each)}" for each in idle.items()]
        return funnel.explanation()
    misses = yield from _shortlist(probe, failures, gaps)
    try:
        if (slot := (yield from _first_to_fit_if_enabled(probe, query, disabled))) is not None:
            name = probe.hosts[probe.root(slot).uuid].name
            misses[slot] = [replace(DISABLED, gap=0.0)]
            funnel.suggestions.append((0.2, Suggestion(f"enable host {name}", name)))
        nearest = sorted(misses, key=lambda slot: distance(misses[slot]))
        yield from _suggest_edits(probe, query, nearest, funnel)
    except TooMuchWork:
        funnel.notes.append("The request is too large to try every change to it.")
    funnel.misses += [(probe.root(slot).name, lacks) for slot, lacks in misses.items()]
    return funnel.explanation()


def _misspelt(probe: Probe, query: Query, typos: list[Typo], funnel: Funnel) -> Steps[Explanation]:
    """Placement refuses such a query, so it fits nowhere whatever the hosts have."""
    lack = Refusal("unknown_name", str(typos[0]))
    for slot in members(probe.host_slots):
        funnel.remove(probe.root(slot).name, lack)
    respelt = corrected(query, typos)
    if not (yield from typos_in(probe.fleet, respelt)):
        then = yield from explain_query(probe, respelt)
        words = listed(f"write {each.meant} for {each.name}" for each in typos)
        suggestions = [Suggestion(words, host, then.request) for host in then.examples[:1]] or [
            replace(each, text=f"{words}, and {each.text}", query=each.query or then.request)
            for each in then.suggestions
        ]
        funnel.suggestions += enumerate(suggestions)
    funnel.notes += [f"Also, {each}" for each in typos[1:]]
    return replace(funnel.explanation(), verdict=f"The request cannot be met: {typos[0]}")


def _pour(probe: Probe, failures: Sequence[FailedCheck], funnel: Funnel) -> Steps[dict[int, float]]:
    """Count each host at its first failure, and give how far off it is there."""
    gaps: dict[int, float] = {}
    removed = 0
    for failure in failures:
        lacking = []
        for slot in members(failure.sites & ~removed):
            providers = probe.providers(slot)
            lack = failure.diagnose(providers)
            lacking.append((providers[0].name, lack))
            gaps[slot] = lack.gap
            if not len(gaps) % _HOSTS_BETWEEN_PAUSES:
                yield
        for name, lack in sorted(lacking, key=lambda each: RANK[each[1].reason]):
            funnel.remove(name, lack)
        removed |= failure.sites
    return gaps


def _shortlist(
    probe: Probe, failures: Sequence[FailedCheck], gaps: Mapping[int, float]
) -> Steps[dict[int, list[Refusal]]]:
    """All that the likeliest hosts lack."""
    counts: Counter[int] = Counter()
    for failure in failures:
        counts.update(members(failure.sites))
        yield
    likeliest = heapq.nsmallest(_SHORTLIST, gaps, key=lambda slot: counts[slot] + gaps[slot])
    misses = {}
    for slot in sorted(likeliest, key=lambda slot: probe.root(slot).name):
        if gaps[slot] < HOPELESS:
            providers = probe.providers(slot)
            misses[slot] = [f.diagnose(providers) for f in failures if f.sites >> slot & 1]
            yield
    return misses


def _first_to_fit_if_enabled(probe: Probe, query: Query, disabled: Bits) -> Steps[int | None]:
    demand = Requirements(query, probe.fleet)
    for slot in members(disabled, _DISABLED_HOSTS_TRIED):
        host = probe.hosts[probe.root(slot).uuid]
        providers = [enabled(host, each) for each in probe.providers(slot)]
        if has_traits(providers[0], query.root_traits):
            solutions = solve(demand, probe.columns.sites[slot].layout, providers, probe.budget)
            if (yield from first_solution(solutions)) is not None:
                return slot
    return None


def _suggest_edits(probe: Probe, query: Query, nearest: list[int], funnel: Funnel) -> Steps[None]:
    def fits(among: Bits, turns: Turns) -> Steps[bool]:
        changed = turned(query, turns)
        return changed is None or bool((yield from probe.fitting(changed, among, one=True)))

    def suggest(words: str, changed: Query, cost: float) -> Steps[bool]:
        if found := (yield from probe.fitting(changed, one=True)):
            host = probe.root(next(ascending(found & probe.host_slots or found))).name
            funnel.suggestions.append((cost, Suggestion(words, host, query_string(changed))))
        return bool(found)

    def offer(repair: Repair | None) -> Steps[None]:
        if repair and (changed := turned(query, repair.turns)):
            yield from suggest(listed(repair.words), changed, repair.cost)

    reworded = False
    for words, changed in rewordings(query):
        if reworded := (yield from suggest(words, changed, 0.1)):
            break
    distinct = unlike(query.groups, apart=frozenset().union(*query.same_subtree))
    groups, unsplit = sorted(distinct, key=query.groups.index), dict[Hashable, int]()
    for key, knob in knobs_of(probe, query, groups).items():
        yield from offer(repair := (yield from one_turn(key, knob, partial(fits, EVERYWHERE))))
        unsplit |= repair.turns if repair else {}
    for found in () if reworded else (yield from _most_if_spread(probe, query, groups, unsplit)):
        yield from suggest(*found)
    if not any(each.query for _, each in funnel.suggestions):
        knobs = knobs_of(probe, query, query.groups)
        for slot in nearest[:_HOSTS_REPAIRED]:
            yield from offer((yield from several_turns(knobs, partial(fits, 1 << slot))))


def _most_if_spread(
    probe: Probe, query: Query, groups: Sequence[RequestGroup], unsplit: Turns
) -> Steps[list[tuple[str, Query, float]]]:
    """For each class of which less would fit, the most that does in parts, if that is more."""

    def fits(spread: Spread, each: int) -> Steps[bool]:
        changed = spread.query(each)
        return changed is not None and bool((yield from probe.fitting(changed, one=True)))

    most: dict[Hashable, int] = {}
    best: dict[Hashable, tuple[str, Query, float]] = {}
    for group, spread in ((g, each) for g in groups for each in spreads(query, g)):
        if not (whole := unsplit.get(key := ("resources", group.suffix, spread.name))):
            continue
        low, high = most.get(key, whole) // spread.parts + 1, min(spread.most_each, whole)
        if low > high or not (yield from fits(spread, low)):
            continue
        while low < high:
            middle = (low + high + 1) // 2
            low, high = (middle, high) if (yield from fits(spread, middle)) else (low, middle - 1)
        if changed := spread.query(low):
            most[key] = total = low * spread.parts
            words = f"ask for {total} {spread.name} instead of {spread.asked}"
            words += f", as {spread.parts} groups of {low}"
            best[key] = words, changed, 1 - total / spread.asked
    return list(best.values())
