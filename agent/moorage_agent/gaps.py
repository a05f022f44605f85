"""What a scan could not read, kept as data beside what it could."""

import contextlib
from collections.abc import Iterable, Iterator

from moorage_common.wire.base import LONGEST_SENTENCE
from moorage_common.wire.tree import Source

_MOST_SENTENCES = 20


class Unreadable(Exception):
    """Something exists, or should, but its value is unknown. The text says what and why."""


class Gaps:
    def __init__(self) -> None:
        self._reasons: dict[Source, list[str]] = {}

    def add(self, source: Source, reason: str) -> None:
        self._reasons.setdefault(source, []).append(reason)

    @contextlib.contextmanager
    def noting(self, *sources: Source) -> Iterator[None]:
        """Leave the block at the first unreadable thing, and mark these sources incomplete."""
        try:
            yield
        except Unreadable as error:
            for source in sources:
                self.add(source, str(error))

    def by_source(self) -> dict[Source, tuple[str, ...]]:
        return {source: sentences(each) for source, each in sorted(self._reasons.items())}


def sentences(texts: Iterable[str]) -> tuple[str, ...]:
    """Messages made fit to send: printable, not repeated, and bounded in length and number."""
    kept = list(dict.fromkeys(printable(text, LONGEST_SENTENCE) for text in texts))
    if len(kept) > _MOST_SENTENCES:
        kept[_MOST_SENTENCES:] = [f"and {len(kept) - _MOST_SENTENCES} more"]
    return tuple(kept)


def printable(text: str, longest: int = 255) -> str:
    return "".join(each if each.isprintable() else "?" for each in text[:longest])
