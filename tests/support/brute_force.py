"""Allocation candidates by trying every combination. It shares no logic with the real search."""

import itertools
from collections import Counter


def as_key(allocations, mappings):
    """A candidate in a form that can be compared and counted."""
    amounts = [(uuid, *each) for uuid, held in allocations.items() for each in held.items()]
    mapped = [(suffix, uuid) for suffix, uuids in mappings.items() for uuid in uuids]
    return tuple(sorted(amounts)), tuple(sorted(mapped))


def candidates_by_root(providers, query):
    by_uuid = {each.uuid: each for each in providers}
    roots = [each for each in providers if each.parent is None]
    return {root.uuid: set(_candidates(by_uuid, root, query)) for root in roots}


def all_candidates(providers, query):
    return set().union(*candidates_by_root(providers, query).values())


def _candidates(by_uuid, root, query):
    if not _holds(query.root_traits, root.traits):
        return
    tree = [each for each in by_uuid.values() if each.root == root.uuid]
    joined = {aggregate for each in tree for aggregate in each.aggregates}
    reachable = [
        each
        for each in by_uuid.values()
        if each in tree
        or ("MISC_SHARES_VIA_AGGREGATE" in each.traits and joined & set(each.aggregates))
    ]
    ways = [list(_ways(by_uuid, root, reachable, group)) for group in query.groups]
    for combination in itertools.product(*ways):
        mappings = {
            group.suffix: {provider.uuid for provider, _ in way}
            for group, way in zip(query.groups, combination, strict=True)
        }
        allocations = {}
        for provider, amounts in itertools.chain(*combination):
            if amounts:
                allocations.setdefault(provider.uuid, Counter()).update(amounts)
        if _agree(by_uuid, query, allocations, mappings):
            yield as_key(allocations, mappings)


def _ways(by_uuid, root, reachable, group):
    """Each way to meet one group, as pairs of a provider and its amounts."""
    tree = group.in_tree and by_uuid[group.in_tree].root
    reachable = [each for each in reachable if tree in (None, each.root)]
    if group.suffix:
        for each in reachable:
            filters = _holds(group.traits, each.traits), _holds(group.aggregates, each.aggregates)
            if all(filters) and _fits(each, group.resources):
                yield [(each, group.resources)]
        return
    if tree not in (None, root.uuid) or group.aggregates.forbidden & set(root.aggregates):
        return
    members = [
        each
        for each in reachable
        if not group.aggregates.forbidden & set(each.aggregates)
        if _holds(group.aggregates, each.aggregates)
        or (each.root == root.uuid and _holds(group.aggregates, root.aggregates))
    ]
    choices = [
        [(each, {name: amount}) for each in members if _fits(each, {name: amount})]
        for name, amount in group.resources.items()
    ]
    for way in itertools.product(*choices):
        if _holds(group.traits, set().union(*(each.traits for each, _ in way))):
            yield way


def _agree(by_uuid, query, allocations, mappings):
    alone = [uuid for suffix, uuids in mappings.items() if suffix for uuid in uuids]
    if query.isolate and len(set(alone)) < len(alone):
        return False
    if not query.nested and len({by_uuid[uuid].root for uuid in allocations}) < len(allocations):
        return False
    for suffixes in query.same_subtree:
        tied = set().union(*(mappings[suffix] for suffix in suffixes))
        if not any(all(_is_under(by_uuid, each, top) for each in tied) for top in tied):
            return False
    return all(_fits(by_uuid[uuid], amounts) for uuid, amounts in allocations.items())


def _is_under(by_uuid, uuid, top):
    return uuid is not None and (uuid == top or _is_under(by_uuid, by_uuid[uuid].parent, top))


def _holds(condition, names):
    names = set(names)
    return all(each & names for each in condition.required) and not condition.forbidden & names


def _fits(provider, amounts):
    return all(
        (each := provider.inventories.get(name))
        and each.min_unit <= amount <= each.max_unit
        and amount % each.step_size == 0
        and provider.used.get(name, 0) + amount
        <= (each.total - each.reserved) * each.allocation_ratio
        for name, amount in amounts.items()
    )
