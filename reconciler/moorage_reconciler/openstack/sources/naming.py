"""What a typed name means in a service, where several things may have one name."""

from collections.abc import Sequence
from typing import Protocol, TypeVar

from moorage_common.typed import name_meant
from moorage_common.validation import did_you_mean
from moorage_reconciler.model.errors import Invalid


class _Named(Protocol):
    @property
    def name(self) -> str | None: ...


T = TypeVar("T", bound=_Named)


def all_named(what: str, typed: str, among: Sequence[T]) -> list[T]:
    """At least one."""
    names = {each.name for each in among if each.name}
    if (name := name_meant(typed, names)) is None:
        raise Invalid(f"there is no {what} {typed!r}{did_you_mean(typed.strip(), names)}")
    return [each for each in among if each.name == name]


def only_one(what: str, typed: str, named: Sequence[T]) -> T:
    if len(named) > 1:
        raise Invalid(f"there are {len(named)} {what}s named {typed!r}; give an ID")
    return named[0]
