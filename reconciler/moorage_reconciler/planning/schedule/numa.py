"""Laying a guest's CPUs and memory over the NUMA nodes of one host.

A node is a provider that has them, so a flat host is one node.
"""

from collections.abc import Iterator, Sequence
from itertools import combinations, islice

from moorage_reconciler.model.provider import Provider
from moorage_reconciler.planning.schedule.demand import Amounts
from moorage_reconciler.search.rules import room, why_no_room

Cells = dict[str, Amounts]
"""Amounts by provider."""

_MOST_NODE_SETS = 64


def holds(node: Provider, amounts: Amounts) -> bool:
    return not any(why_no_room(node, name, amount) for name, amount in amounts.items())


def even_layouts(nodes: Sequence[Provider], amounts: Amounts, count: int) -> Iterator[Cells]:
    """Equal shares on exactly that many nodes, the earlier nodes first."""
    share = {name: amount // count for name, amount in amounts.items()}
    roomy = [node for node in nodes if holds(node, share)]
    for chosen in islice(combinations(roomy, count), _MOST_NODE_SETS):
        yield {node.uuid: share for node in chosen}


def split_layouts(nodes: Sequence[Provider], amounts: Amounts) -> Iterator[Cells]:
    """Shares as equal as the room allows, on as few nodes as can hold them."""
    roomiest = sorted(nodes, key=lambda node: -sum(room(node, k) / n for k, n in amounts.items()))
    for count in range(2, len(nodes) + 1):
        for chosen in islice(combinations(roomiest, count), _MOST_NODE_SETS):
            if cells := _split(chosen, amounts):
                yield cells


def _split(nodes: Sequence[Provider], amounts: Amounts) -> Cells | None:
    cells: Cells = {}
    for name, left in amounts.items():
        # The tightest node goes first, so that the others take up what it cannot.
        tightest = sorted((n for n in nodes if room(n, name)), key=lambda n: room(n, name))
        for position, node in enumerate(tightest):
            part = min(room(node, name), left // (len(tightest) - position))
            part -= part % node.inventories[name].step_size
            if part and node.inventories[name].allows(part):
                cells.setdefault(node.uuid, {})[name] = part
                left -= part
        if left:
            return None
    return cells
