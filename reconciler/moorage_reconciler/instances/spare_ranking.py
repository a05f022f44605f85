"""The ranking that a standby keeps, so that its first launch need not weigh every host."""

import contextlib
from collections.abc import Callable, Collection, Iterator

from moorage_reconciler.model.fleet import Fleet, Steps
from moorage_reconciler.model.host import HOSTS
from moorage_reconciler.model.instance import ATTEMPTS
from moorage_reconciler.model.table import Changes
from moorage_reconciler.scheduling.ranking import Ranking
from moorage_reconciler.scheduling.weighers import Weights


def mark_changes(ranking: Ranking, changes: Changes, roots: Collection[str]) -> None:
    building = [key.partition("/")[0] for key in changes.get(ATTEMPTS, ())]
    ranking.mark([*changes.get(HOSTS, ()), *building], roots)


class SpareRanking:
    def __init__(self, weights: Callable[[], Weights]) -> None:
        self._weights = weights
        self._ranking: Ranking | None = None
        self._is_watching = self._is_in_term = False

    def refresh(self, fleet: Fleet) -> Steps[None]:
        if self._is_in_term:
            return
        if not self._is_watching:
            self._is_watching = True
            fleet.watch(self._note)
        if self._ranking is None or self._ranking.weights != self._weights():
            self._ranking = Ranking(fleet, self._weights())
        yield from self._ranking.refresh(fleet)

    @contextlib.contextmanager
    def given_to_a_term(self) -> Iterator[Ranking | None]:
        """For good, since a scheduler also counts claims that may never be committed."""
        ranking, self._ranking, self._is_in_term = self._ranking, None, True
        try:
            yield ranking
        finally:
            self._is_in_term = False

    def _note(self, changes: Changes, roots: Collection[str]) -> None:
        if self._ranking:
            mark_changes(self._ranking, changes, roots)
