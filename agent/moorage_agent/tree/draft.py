"""A provider while it is being put together."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from moorage_common.wire.tree import ProviderKind, Source


class Amount(NamedTuple):
    source: Source
    total: int | None
    """None if there is some, or may be, but it could not be counted."""
    withheld: int = 0
    """The part that exists but cannot be handed out."""


@dataclass
class Draft:
    key: str
    kind: ProviderKind
    source: Source
    parent: str | None = None
    amounts: dict[str, Amount] = field(default_factory=dict)
    traits: dict[str, Source] = field(default_factory=dict)
    numa_node: int | None = None
    shared_cpus: tuple[int, ...] = ()
    dedicated_cpus: tuple[int, ...] = ()
    hardware: str | None = None
    address: str | None = None
    functions: dict[str, str] = field(default_factory=dict)
    mdevs: dict[str, str] = field(default_factory=dict)

    def add_traits(self, source: Source, traits: Iterable[str]) -> None:
        self.traits.update(dict.fromkeys(traits, source))


def node_key(node: int) -> str:
    return f"numa{node}"
