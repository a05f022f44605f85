"""Text for people and programs: what `--json` prints, and lists that are cut short."""

import json
import re
from collections.abc import Sequence

import msgspec

_BEYOND_ASCII = re.compile(r"[^\x00-\x7e]+")


def json_text(result: object) -> str:
    """All ASCII, so that no locale loses a character and no terminal obeys one."""
    text = msgspec.json.format(msgspec.json.encode(result), indent=2).decode()
    return _BEYOND_ASCII.sub(lambda run: json.dumps(run[0])[1:-1], text)


def printable(text: str) -> str:
    return text if text.isprintable() else "".join(_escaped(character) for character in text)


def _escaped(character: str) -> str:
    return character if character.isprintable() else ascii(character)[1:-1]


def named(uuid: str, name: str | None) -> str:
    """A guest, as `UUID (web)` if its name is known."""
    return f"{uuid} ({name})" if name else uuid


def abridged(names: Sequence[str], most: int, separator: str = ", ") -> str:
    """Such as `a, b and 7 more`."""
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return separator.join(names[:most]) + more
