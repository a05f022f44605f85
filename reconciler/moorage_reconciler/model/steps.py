"""Lists as long as the fleet, made a little at a time. Their source must not change meanwhile."""

import heapq
from collections.abc import Callable, Iterable
from itertools import islice
from typing import Any, TypeVar

from moorage_reconciler.model.fleet import Steps

T = TypeVar("T")

_ITEMS_PER_STEP = 1000


def list_of(items: Iterable[T]) -> Steps[list[T]]:
    found, rest = list[T](), iter(items)
    while len(some := list(islice(rest, _ITEMS_PER_STEP))) == _ITEMS_PER_STEP:
        found += some
        yield
    found += some
    return found


def those_of(items: Iterable[T], is_wanted: Callable[[T], object]) -> Steps[list[T]]:
    found, rest = list[T](), iter(items)
    while len(some := list(islice(rest, _ITEMS_PER_STEP))) == _ITEMS_PER_STEP:
        found += filter(is_wanted, some)
        yield
    found += filter(is_wanted, some)
    return found


def in_order(items: Iterable[T], key: Callable[[T], Any]) -> Steps[list[T]]:
    """What `sorted` gives."""
    runs, rest = [], iter(items)
    while len(run := sorted(islice(rest, _ITEMS_PER_STEP), key=key)) == _ITEMS_PER_STEP:
        runs.append(run)
        yield
    return (yield from list_of(heapq.merge(*runs, run, key=key))) if runs else run
