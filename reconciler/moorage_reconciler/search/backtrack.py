"""Depth-first search over wants that affect each other. It prunes only once it has met trouble."""

from collections.abc import Generator, Hashable, Sequence

from moorage_reconciler.search.budget import Budget
from moorage_reconciler.search.counting import is_hopeless
from moorage_reconciler.search.puzzle import Puzzle, Solution, Solutions
from moorage_reconciler.search.symmetry import Situations


class Backtracker:
    def __init__(self, puzzle: Puzzle, wants: Sequence[int], budget: Budget) -> None:
        self._puzzle = puzzle
        self._wants = wants
        self._budget = budget
        self._situations = Situations(puzzle, wants)
        self._dead_ends: dict[int, set[Hashable]] = {}

    def solutions(self) -> Solutions:
        return self._extend(0)

    def _extend(self, depth: int) -> Generator[Solution | None, None, bool]:
        """Give every solution that the first `depth` choices lead to. Say if there was any."""
        puzzle, want = self._puzzle, self._wants[depth]
        self._budget.charge(puzzle.effort(want))
        if self._budget.needs_pause():
            yield None
        places = puzzle.open_to(want)
        if depth + 1 == len(self._wants):
            chosen = [puzzle.chosen[earlier] for earlier in self._wants[:depth]]
            for place in places:
                yield (*chosen, place)
            return bool(places)
        if depth in self._dead_ends and self._situation(depth) in self._dead_ends[depth]:
            return False
        solved = counted = False
        for place in places:
            puzzle.choose(want, place)
            solved |= yield from self._extend(depth + 1)
            puzzle.undo(want)
            if not (solved or counted):
                if (yield from is_hopeless(puzzle, self._wants[depth:], self._budget)):
                    break
                counted = True
        if places and not solved:
            self._dead_ends.setdefault(depth, set()).add(self._situation(depth))
        return solved

    def _situation(self, depth: int) -> Hashable:
        self._budget.charge(2 * len(self._puzzle.providers) + len(self._wants))
        return self._situations.at(depth)
