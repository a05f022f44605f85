"""The best few of any number of matches."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, get_args

from moorage_common.wire.find import MatchField, MatchKind

_KIND_ORDER = {kind: place for place, kind in enumerate(get_args(MatchKind))}
_BY_CHANCE = frozenset(["uuid", "mac", "mdev"])
"""A few hex digits turn up in many of these, so such a match is worth less than any other."""


What = tuple[MatchKind, str, str]
"""A kind, an ID and a name."""


class Hit(NamedTuple):
    """Hits sort best first."""

    partial: bool
    by_chance: bool
    position: int
    """0 at the start of the value, 1 at the start of a word in it, and otherwise 2."""
    kind_order: int
    length: int
    value: str
    name: str
    id: str
    kind: MatchKind
    by: MatchField
    host: str | None


class Best:
    def __init__(self, count: int, may_see: Callable[[Hit], bool]) -> None:
        self._count, self._may_see = count, may_see
        self._kept: dict[tuple[MatchKind, str], Hit] = {}
        self._worst: tuple[object, ...] | None = None

    def offer(
        self,
        what: What,
        by: MatchField,
        value: str,
        words: Sequence[str],
        host: str | None = None,
    ) -> None:
        """Of a thing's several matches, the best one counts."""
        kind, id, name = what
        text = value.casefold()
        if by == "uuid" and "-" not in words[0]:
            text = text.replace("-", "")
        if (at := text.find(words[0])) < 0 or (words[1:] and not all(w in text for w in words)):
            return
        partial = text.split() != list(words) if " " in text else (text,) != words
        position = 0 if at == 0 else 2 if text[at - 1].isalnum() else 1
        by_chance = partial and by in _BY_CHANCE
        rank = partial, by_chance, position, _KIND_ORDER[kind], len(value), value, name, id
        if self._worst is not None and rank > self._worst:
            return
        hit = Hit(*rank, kind, by, host)
        if ((kept := self._kept.get((kind, id))) is None or hit[:8] < kept[:8]) and self._may_see(
            hit
        ):
            self._kept[kind, id] = hit
            if len(self._kept) >= 2 * self._count:
                self._kept = {(each.kind, each.id): each for each in self.in_order()}
                self._worst = next(reversed(self._kept.values()))[:8]

    def in_order(self) -> list[Hit]:
        return sorted(self._kept.values())[: self._count]
