"""Counting guests that each take from several of a host's nodes or devices.

There the order of the scheduler's choices changes the count. Where no bound settles it, those
choices are played through on plain numbers. Seeded tests hold them to the scheduler's own.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import combinations, islice

from moorage_reconciler.model.host import Host
from moorage_reconciler.model.provider import Provider
from moorage_reconciler.planning.demand import Amounts
from moorage_reconciler.planning.fit_compute import is_device
from moorage_reconciler.planning.weighers import ACCELERATORS

_MOST_NODE_SETS = 64


def at_least(slots: Iterable[int], width: int) -> int:
    """Guests that take `width` different providers each, in the worst order.

    It ends with room left on fewer than `width`, and at worst those are the roomiest.
    """
    ordered = sorted(slots, reverse=True)
    return max(-(-sum(ordered[width - 1 :]) // width), sum(ordered[width - 1 : width]))


def at_most(slots: Iterable[int], width: int) -> int:
    """The same in the best order, which always takes the roomiest."""
    ordered = sorted(slots, reverse=True)
    return min(sum(ordered[skipped:]) // (width - skipped) for skipped in range(width))


@dataclass(slots=True)
class _Node:
    level: int
    """What is free of its scarcest class. A guest's share of any class is one `unit`."""
    ceiling: int
    """The level above which max_unit hides the room."""
    beside_gpu: bool
    near: int
    """The devices beside it, as bits."""


class Turns:
    """One host, on which each guest takes `share` of `count` nodes, and `width` devices."""

    def __init__(
        self,
        host: Host,
        providers: Sequence[Provider],
        roomy: Sequence[Provider],
        share: Amounts,
        devices: dict[str, int],
    ) -> None:
        """`roomy` are the nodes that hold a share, and `devices` the slots by provider."""
        self.device_slots = list(devices.values())
        self._unit = unit = math.lcm(*share.values())
        wanted = {host.providers[each.key]: each for each in host.tree.providers}
        near: dict[int | None, int] = {}
        for position, uuid in enumerate(devices):
            device = wanted.get(uuid)
            node = device.numa_node if device and is_device(device) else None
            near[node] = near.get(node, 0) | 1 << position
        beside_gpu = {e.parent for e in providers if not ACCELERATORS.isdisjoint(e.inventories)}
        scales = [(name, unit // amount) for name, amount in share.items()]
        by_uuid = {each.uuid: each for each in roomy}
        self._nodes = [
            _Node(
                min([node_provider.free(name) * scale for name, scale in scales]),
                min([node_provider.inventories[name].max_unit * scale for name, scale in scales]),
                uuid in beside_gpu,
                -1 if each.numa_node is None else near.get(each.numa_node, 0) | near.get(None, 0),
            )
            for uuid, each in wanted.items()
            if (node_provider := by_uuid.get(uuid))
        ]

    def play(self, count: int, width: int, most: int) -> int:
        """How many the scheduler places unsplit. `device_slots` is what they leave."""
        nodes, unit, slots = self._nodes, self._unit, self.device_slots
        stocked = (1 << len(slots)) - 1
        for placed in range(most):
            if len(nodes) < count or stocked.bit_count() < width:
                return placed
            ranked = sorted(nodes, key=_rank)
            chosen, near = _with_devices(ranked, count, stocked, width)
            for node in chosen:
                node.level -= unit
                if node.level < unit:
                    nodes = [each for each in nodes if each is not node]
            for _ in range(width):
                first = near & -near
                near ^= first
                position = first.bit_length() - 1
                slots[position] -= 1
                if not slots[position]:
                    stocked ^= first
        return most

    def takes_the_roomiest(self) -> bool:
        """Whether the scheduler's order is the best one, for a guest without devices."""
        nodes = self._nodes
        return all(
            each.level <= each.ceiling and each.beside_gpu == nodes[0].beside_gpu for each in nodes
        )


def _rank(node: _Node) -> tuple[bool, int]:
    return node.beside_gpu, -(node.level if node.level < node.ceiling else node.ceiling)


def _with_devices(
    ranked: list[_Node], count: int, stocked: int, width: int
) -> tuple[Sequence[_Node], int]:
    """The first nodes with enough devices beside them, or else the first nodes and any devices."""
    for chosen in islice(combinations(ranked, count), _MOST_NODE_SETS):
        near = 0
        for node in chosen:
            near |= node.near
        if (near := near & stocked).bit_count() >= width:
            return chosen, near
    return ranked[:count], stocked
