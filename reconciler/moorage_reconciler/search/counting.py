"""Proofs by counting that the wants left cannot all be met, however they are tried."""

from collections.abc import Callable, Mapping, Sequence

from moorage_reconciler.search.budget import Budget
from moorage_reconciler.search.puzzle import Puzzle

Options = Mapping[int, Sequence[int]]
"""Places by want."""


def is_hopeless(puzzle: Puzzle, wants: Sequence[int], budget: Budget) -> bool:
    demand = puzzle.demand
    budget.charge(sum(map(puzzle.effort, wants)))
    options = {want: puzzle.open_to(want) for want in wants}
    if not all(options.values()):
        return True
    isolated = {want: options[want] for want in wants if demand.isolated[want]}
    if not _can_seat(isolated, lambda _: 1, budget):
        return True
    asked: dict[str, dict[int, int]] = {}
    for want in wants:
        for name, amount in demand.rivalries[want]:
            asked.setdefault(name, {})[want] = amount
    return any(
        _lacks_room(puzzle.rooms[name], amounts, options, budget) for name, amounts in asked.items()
    )


def _lacks_room(
    rooms: Sequence[int], amounts: Mapping[int, int], options: Options, budget: Budget
) -> bool:
    """For any amount, a provider serves only so many of the wants that ask for that or more."""
    for least in set(amounts.values()):
        big = {want: options[want] for want, amount in amounts.items() if amount >= least}
        seats = {place: rooms[place] // least for places in big.values() for place in places}
        if sum(amounts[want] for want in big) > sum(rooms[place] for place in seats):
            return True
        if not _can_seat(big, seats.__getitem__, budget):
            return True
    return False


def _can_seat(options: Options, seats: Callable[[int], int], budget: Budget) -> bool:
    """Bipartite matching, by augmenting paths, where a place has several seats."""
    seated: dict[int, list[int]] = {}

    def seat(want: int, tried: set[int]) -> bool:
        budget.charge(2 + len(options[want]) // 4)
        for place in options[want]:
            if len(seated.setdefault(place, [])) < seats(place):
                seated[place].append(want)
                return True
        untried = [place for place in options[want] if place not in tried]
        tried.update(untried)
        for place in untried:
            for n, other in enumerate(seated[place]):
                if seat(other, tried):
                    seated[place][n] = want
                    return True
        return False

    return all(seat(want, set()) for want in options)
