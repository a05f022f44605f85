"""Holding the parts of a wanted tree only once, however many hosts have them."""

import functools
from typing import Any

from msgspec.structs import astuple, replace

from moorage_common.wire.tree import HostTree, WantedProvider
from moorage_reconciler.model.provider import shared, shared_dict


class _Items(tuple[tuple[str, Any], ...]):
    """Those of a dict, which cannot be hashed itself."""


def shared_tree(tree: HostTree) -> HostTree:
    providers = tuple(map(_shared_provider, tree.providers))
    if support := tree.migration:
        lists = ("machines", "cpu_features", "networks")
        support = replace(support, **{name: shared(getattr(support, name)) for name in lists})
    return replace(tree, providers=providers, migration=support, abilities=shared(tree.abilities))


def _shared_provider(wanted: WantedProvider) -> WantedProvider:
    """Like hosts have like NUMA nodes and devices. Those that differ still have like parts."""
    parts = (_Items(each.items()) if isinstance(each, dict) else each for each in astuple(wanted))
    return _provider_of(*parts)


@functools.lru_cache(maxsize=1 << 12)
def _provider_of(*parts: Any) -> WantedProvider:
    own: Any = (shared_dict(dict(e)) if isinstance(e, _Items) else shared(e) for e in parts)
    return WantedProvider(*own)
