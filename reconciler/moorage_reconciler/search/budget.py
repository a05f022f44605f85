"""The bounds on one search. Passing one is an error, never a short answer."""

from moorage_reconciler.model.errors import Invalid

MOST_STEPS = 2_000_000
"""A step is about a microsecond of trying providers for groups."""
MOST_AMOUNTS = 500_000
"""In one answer: its candidates, times the classes that the groups ask for."""

_STEPS_BETWEEN_PAUSES = 500


class TooMuchWork(Invalid):
    code = "SEARCH_TOO_LARGE"


class Budget:
    def __init__(self, steps: int = MOST_STEPS) -> None:
        self._steps = steps
        self._spent = 0
        self._since_pause = 0

    def charge(self, steps: int) -> None:
        self._spent += steps
        self._since_pause += steps
        if self._spent > self._steps:
            raise TooMuchWork(
                f"The search was stopped after {self._steps:,} steps. "
                "Ask for fewer groups, narrow the request or lower its limit."
            )

    def needs_pause(self, free_steps: int = 0) -> bool:
        """Steps that grow only as the fleet does are free, but they tire the search too."""
        self._since_pause += free_steps
        if self._since_pause < _STEPS_BETWEEN_PAUSES:
            return False
        self._since_pause = 0
        return True
