"""Allocation candidates for the whole fleet, taking hosts in turn."""

import sys
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import count, starmap

from msgspec import Struct

from moorage_reconciler.model.fleet import Fleet, Steps
from moorage_reconciler.search.bits import Bits, members
from moorage_reconciler.search.budget import MOST_AMOUNTS, Budget, TooMuchWork
from moorage_reconciler.search.cohorts import Cohorts
from moorage_reconciler.search.columns import Columns
from moorage_reconciler.search.drawing import draw
from moorage_reconciler.search.index import index_of
from moorage_reconciler.search.puzzle import Solution, Solutions
from moorage_reconciler.search.query import Picking, Query
from moorage_reconciler.search.requirements import Requirements
from moorage_reconciler.search.site import TreeWithLenders
from moorage_reconciler.search.solve import first_solution, solve

BATCHES_TO_DRAW_FROM = 1000
"""With so many, a random answer waits for no further round."""

_IN_TURN = Picking()


class CandidateBatch(Struct, frozen=True):
    """One candidate at each of these sites, which have one layout."""

    solution: Solution
    sites: list[TreeWithLenders]


@dataclass(slots=True)
class Answer:
    requirements: Requirements
    snapshot: Columns
    batches: list[CandidateBatch] = field(default_factory=list)
    count: int = 0


def search(
    fleet: Fleet, query: Query, budget: Budget | None = None, picking: Picking = _IN_TURN
) -> Steps[Answer]:
    """By default no host gives a second candidate until every host has given its first."""
    snapshot = yield from index_of(fleet).snapshot()
    answer, budget = Answer(Requirements(query, fleet), snapshot), budget or Budget()
    most = MOST_AMOUNTS // sum(len(each.resources) or 1 for each in answer.requirements.by_want)
    limit = min(query.limit or most + 1, picking.most or most + 1, most + 1)
    if picking.at_random:
        yield from _pick_at_random(answer, limit, budget, picking)
    else:
        yield from (_site_by_site if picking.depth_first else _take_turns)(answer, limit, budget)
    if answer.count > most:
        raise TooMuchWork(
            f"The request has more than {most:,} candidates, which is the most that "
            "one answer can hold. Ask for fewer with the limit parameter."
        )
    return answer


def _pick_at_random(answer: Answer, limit: int, budget: Budget, picking: Picking) -> Steps[None]:
    """Like hosts share a batch, so finding more than the limit costs little."""
    try:
        if picking.most and picking.depth_first:
            yield from _site_by_site(answer, picking.most, budget)
        else:
            yield from _take_turns(answer, picking.most or sys.maxsize, budget, enough=limit)
    except TooMuchWork:
        if answer.count < limit:
            raise
    found, answer.batches = answer.batches, []
    answer.count = min(answer.count, limit)
    for batch, at in (yield from draw([len(each.sites) for each in found], answer.count)):
        answer.batches.append(CandidateBatch(found[batch].solution, [found[batch].sites[at]]))
        if budget.needs_pause(1):
            yield


def _site_by_site(answer: Answer, limit: int, budget: Budget) -> Steps[None]:
    cohorts = Cohorts(answer.snapshot, answer.requirements)
    yield from cohorts.sift(budget)
    borrowed: set[tuple[str, ...]] = set()
    for first, cohort in cohorts:
        providers = first.providers(answer.snapshot.lenders)
        solutions = solve(answer.requirements, first.layout, providers, budget)
        known: list[Solution] = []
        for site in (answer.snapshot.sites[slot] for slot in members(cohort)):
            for turn in count():
                if budget.needs_pause(5):
                    yield
                if turn == len(known):
                    if (another := (yield from first_solution(solutions))) is None:
                        break
                    known.append(another)
                if first.layout.sharing.issuperset(known[turn]):
                    budget.charge(1)
                    if not _without_repeats(known[turn], [site], borrowed):
                        continue
                answer.batches.append(CandidateBatch(known[turn], [site]))
                answer.count += 1
                if answer.count == limit:
                    return


def _take_turns(
    answer: Answer, limit: int, budget: Budget, enough: int = sys.maxsize
) -> Steps[None]:
    """In each round, every cohort offers its next solution at all of its sites."""

    def start(first: TreeWithLenders, cohort: Bits) -> tuple[Solutions, list[TreeWithLenders]]:
        providers = first.providers(answer.snapshot.lenders)
        # Sites that repeat a borrowed candidate do not count, so the limit cannot cut those short.
        most = None if first.layout.sharing else limit - answer.count
        sites = answer.snapshot.sites.at(members(cohort, most))
        return solve(answer.requirements, first.layout, providers, budget), sites

    cohorts = Cohorts(answer.snapshot, answer.requirements)
    yield from cohorts.sift(budget)
    borrowed: set[tuple[str, ...]] = set()
    playing: Iterable[tuple[Solutions, list[TreeWithLenders]]] = starmap(start, cohorts)
    while playing and (answer.count < enough or len(answer.batches) < BATCHES_TO_DRAW_FROM):
        going_on = []
        for solutions, sites in playing:
            if (solution := (yield from first_solution(solutions))) is None:
                continue
            offering = sites
            if sites[0].layout.sharing.issuperset(solution):
                budget.charge(1 + len(sites) * len(solution) // 8)
                offering = _without_repeats(solution, sites, borrowed)
            if offering := offering[: limit - answer.count]:
                answer.batches.append(CandidateBatch(solution, offering))
                answer.count += len(offering)
            if answer.count == limit:
                return
            going_on.append((solutions, sites))
            if budget.needs_pause(5 + len(sites) // 8):
                yield
        playing = going_on


def _without_repeats(
    solution: Solution, sites: list[TreeWithLenders], borrowed: set[tuple[str, ...]]
) -> list[TreeWithLenders]:
    """A candidate of sharing providers alone is found at every site that borrows them."""
    fresh = []
    for site in sites:
        uuids = tuple([site.uuids[place] for place in solution])
        if uuids not in borrowed:
            borrowed.add(uuids)
            fresh.append(site)
    return fresh
