"""Holding what agents report only once, however many hosts and guests repeat it."""

import functools
from typing import Any

from msgspec.structs import astuple, force_setattr, replace

from moorage_common.wire.domain import DomainList
from moorage_common.wire.tree import HostTree, WantedProvider
from moorage_reconciler.model.consumer import CONSUMERS
from moorage_reconciler.model.fleet import FleetView
from moorage_reconciler.model.instance import INSTANCES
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


def share_domains(listed: DomainList, fleet: FleetView) -> None:
    """In place. Each value is replaced by an equal one."""
    for domain in listed.domains:
        if claim := fleet.get(CONSUMERS, domain.uuid):
            force_setattr(domain, "uuid", claim.uuid)
        if (instance := fleet.get(INSTANCES, domain.uuid)) and instance.name == domain.name:
            force_setattr(domain, "name", instance.name)
        force_setattr(domain, "memory", shared(domain.memory))
        if domain.pinning or domain.project or domain.user:
            for name in ("pinning", "emulator_cpus", "project", "user"):
                force_setattr(domain, name, shared(getattr(domain, name)))
