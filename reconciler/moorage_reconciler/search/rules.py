"""Whether one provider can meet one requirement."""

from moorage_reconciler.model.provider import Provider
from moorage_reconciler.search.query import Condition
from moorage_reconciler.search.requirements import Requirement


def room(provider: Provider, resource_class: str) -> int:
    """The most that one new consumer may take."""
    inventory = provider.inventories.get(resource_class)
    if inventory is None:
        return 0
    free = inventory.capacity - provider.in_use(resource_class)
    return max(0, min(free, inventory.max_unit))


def has_room(provider: Provider, resource_class: str, amount: int) -> bool:
    inventory = provider.inventories.get(resource_class)
    if inventory is None or not inventory.allows(amount):
        return False
    return amount <= inventory.capacity - provider.in_use(resource_class)


def has_traits(provider: Provider, traits: Condition) -> bool:
    has = provider.traits
    return not traits.first_missing(has) and traits.forbidden.isdisjoint(has)


def meets(provider: Provider, requirement: Requirement, host: Provider) -> bool:
    """`host` is the root of the candidate's tree. The provider is in it, or lends to it."""
    for resource_class, amount in requirement.resources:
        if not has_room(provider, resource_class, amount):
            return False
    return (
        (not requirement.traits or has_traits(provider, requirement.traits))
        and (not requirement.aggregates or _in_aggregates(provider, requirement, host))
        and (requirement.tree is None or _in_tree(provider, requirement, host))
    )


def _in_aggregates(provider: Provider, requirement: Requirement, host: Provider) -> bool:
    """Without a suffix, the host's root can admit its own tree, and can bar its lenders too."""
    missing = requirement.aggregates.first_missing(provider.aggregates)
    inherits = not requirement.suffixed and provider.root == host.uuid
    if missing and not (inherits and requirement.aggregates.first_missing(host.aggregates) is None):
        return False
    joined = provider.aggregates if requirement.suffixed else provider.aggregates + host.aggregates
    return requirement.aggregates.forbidden.isdisjoint(joined)


def _in_tree(provider: Provider, requirement: Requirement, host: Provider) -> bool:
    """Without a suffix, the tree must be the host's own: nothing is borrowed."""
    tree = requirement.tree
    return provider.root == tree and (requirement.suffixed or host.uuid == tree)
