"""Which records on a server have changed since an image was made of them.

The image's token is a place in the log of commits, and it is read on from there as a standby would.
"""

import re
from collections.abc import Collection, Iterator, Mapping

from moorage_reconciler.store.base import Position, SharedStore, StoredState

CHARACTERS_FOR_A_CHANGE = 300
"""In the log, roughly."""

_TOKEN = re.compile(r"([0-9]{1,18})-([0-9]{1,19})")


def token_of(position: Position) -> str:
    return f"{position.offset}-{position.writer}"


def count_between(store: SharedStore, token: str, end: Position) -> int | None:
    """About how many changes. None unless the log goes on from that token."""
    start = _position_of(token)
    if start is None or start.offset > end.offset or store.commits_after(start) is None:
        return None
    return (end.offset - start.offset) // CHARACTERS_FOR_A_CHANGE


def _position_of(token: str) -> Position | None:
    found = _TOKEN.fullmatch(token)
    return Position(int(found[1]), int(found[2])) if found else None


class LoggedRecords:
    def __init__(self, store: SharedStore, state: StoredState) -> None:
        self._store, self._state = store, state

    def count_since(self, token: str) -> int | None:
        return count_between(self._store, token, self._state.position)

    def keys_since(self, token: str) -> dict[str, set[str]] | None:
        """By kind. It may name some that changed only after the state."""
        keys: dict[str, set[str]] = {}
        position = _position_of(token)
        while position and (commits := self._store.commits_after(position)):
            for kind, key in commits.records:
                keys.setdefault(kind, set()).add(key)
            if commits.end.offset >= self._state.position.offset:
                return keys
            position = None if commits.is_all else commits.end
        return None

    def bodies(self, kind: str, keys: Collection[str]) -> Iterator[str]:
        return self._state.bodies(kind, keys)

    def totals(self) -> Mapping[str, int]:
        """Nothing logs what a person does in SQL."""
        return self._state.totals()
