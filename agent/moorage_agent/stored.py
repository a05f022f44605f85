"""The files in the agent's state directory. Each says which format it has."""

from pathlib import Path
from typing import TypeVar

import msgspec

from moorage_common.errors import MoorageError
from moorage_common.wire.base import Wire


class Versioned(Wire, frozen=True):
    format: int


T = TypeVar("T", bound=Versioned)


def read_stored(path: Path, kind: type[T], newest_format: int) -> T:
    """The format is read first, so that a newer agent's file is never taken for a corrupt one."""
    content = path.read_bytes()
    if (found := msgspec.json.decode(content, type=Versioned).format) > newest_format:
        raise MoorageError(f"{path} has format {found}, from a newer agent; upgrade this one")
    return msgspec.json.decode(content, type=kind)
