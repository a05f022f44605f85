"""Counting guests that each take from several of a host's nodes or devices.

There the order of the scheduler's choices changes the count. Where no bound settles it, those
choices are played through on plain numbers. Seeded tests hold them to the scheduler's own.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import combinations, islice
from operator import attrgetter

from moorage_reconciler.model.host import Host
from moorage_reconciler.model.provider import Provider
from moorage_reconciler.planning.fit.compute import is_device
from moorage_reconciler.planning.schedule.demand import Amounts
from moorage_reconciler.planning.schedule.weighers import ACCELERATORS

_MOST_NODE_SETS = 64
_HUGE = 1 << 200
_RANK = attrgetter("rank")


def bounds(slots: Iterable[int], width: int) -> tuple[int, int]:
    """How many guests get `width` different providers each, in the worst order and in the best.

    It ends with room left on fewer than `width`, and at worst those are the roomiest.
    """
    ordered = sorted(slots)
    rest = best = sum(ordered)
    if len(ordered) < width:
        return 0, 0
    best //= width
    for wanted in range(width - 1, 0, -1):
        rest -= ordered.pop()
        best = min(best, rest // wanted)
    return max(-(-rest // width), ordered[-1]), best


@dataclass(slots=True, eq=False)
class Node:
    provider: Provider
    slots: int
    level: int
    """What is free of its scarcest class, where a guest's share of any class is one unit."""
    ceiling: int
    """The level above which max_unit hides the room."""
    handicap: int = 0
    rank: int = 0
    near: int = 0
    """The devices beside it, as bits."""
    served: int = 0
    """How many guests those of its devices can serve that no other node has."""


class Portion:
    """What a guest takes of each of its nodes."""

    def __init__(self, amounts: Amounts, count: int) -> None:
        share = {name: amount // count for name, amount in amounts.items()}
        self.unit = math.lcm(*share.values())
        self._scales = [(name, amount, self.unit // amount) for name, amount in share.items()]

    def roomy(self, providers: Iterable[Provider]) -> list[Node]:
        """Those that hold it."""
        return [node for each in providers if (node := self._node(each))]

    def _node(self, provider: Provider) -> Node | None:
        level = ceiling = _HUGE
        for name, amount, scale in self._scales:
            inventory = provider.inventories.get(name)
            if inventory is None or not inventory.allows(amount):
                return None
            if (free := (inventory.capacity - provider.used.get(name, 0)) * scale) < level:
                level = free
            if (most := inventory.max_unit * scale) < ceiling:
                ceiling = most
        return Node(provider, level // self.unit, level, ceiling) if level >= self.unit else None


class Turns:
    """One host, on which each guest takes a portion of `count` nodes, and `width` devices."""

    def __init__(
        self, providers: Iterable[Provider], nodes: list[Node], count: int, width: int
    ) -> None:
        self.device_slots: list[int] = []
        self._nodes, self._count, self._width = nodes, count, width
        beside_gpu = {e.parent for e in providers if not ACCELERATORS.isdisjoint(e.inventories)}
        for each in nodes:
            each.handicap = _HUGE if each.provider.uuid in beside_gpu else 0

    def locate(self, host: Host, devices: Mapping[str, int]) -> None:
        """Put the nodes in the scheduler's order, and beside their devices, given with slots."""
        self.device_slots = list(devices.values())
        bits = {uuid: 1 << position for position, uuid in enumerate(devices)}
        by_uuid = {each.provider.uuid: each for each in self._nodes}
        located = []
        served: dict[int | None, int] = {}
        near: dict[int | None, int] = {None: (1 << len(devices)) - 1}
        for wanted in host.tree.providers:
            uuid, number = host.providers[wanted.key], wanted.numa_node
            if uuid in by_uuid:
                located.append((by_uuid[uuid], number))
            elif uuid in bits and number is not None and is_device(wanted):
                near[number] = near.get(number, 0) | bits[uuid]
                near[None] ^= bits[uuid]
                served[number] = served.get(number, 0) + devices[uuid]
        for node, number in located:
            node.near = -1 if number is None else near.get(number, 0) | near[None]
            node.served = served.get(number, 0)
        self._nodes = [node for node, _ in located]

    def takes_the_roomiest(self) -> bool:
        """Whether the scheduler's order of nodes is the best one, devices aside."""
        nodes = self._nodes
        return not [e for e in nodes if e.level > e.ceiling or e.handicap != nodes[0].handicap]

    def always_finds_a_device_near(self) -> bool:
        """Whether any choice of nodes has one whose own devices outlast its room."""
        return self._width == 1 and sum([e.served < e.slots for e in self._nodes]) < self._count

    def play(self, unit: int, most: int) -> int:
        """How many the scheduler places unsplit. `device_slots` is what they leave."""
        nodes, count, width = self._nodes, self._count, self._width
        stocked, placed = (1 << len(self.device_slots)) - 1, 0
        for node in nodes:
            node.rank = node.handicap - min(node.level, node.ceiling)
        while placed < most and len(nodes) >= count and stocked.bit_count() >= width:
            ranked = sorted(nodes, key=_RANK)
            for chosen in islice(combinations(ranked, count), _MOST_NODE_SETS):
                near = 0
                for node in chosen:
                    near |= node.near
                if (near := near & stocked).bit_count() >= width:
                    break
            else:
                if count == 1:
                    room = sum(each.level // unit for each in nodes)
                    return placed + self._take_far(stocked, min(most - placed, room))
                chosen, near = tuple(ranked[:count]), stocked
            for node in chosen:
                node.level = level = node.level - unit
                node.rank = node.handicap - (level if level < node.ceiling else node.ceiling)
                if level < unit:
                    nodes.remove(node)
            stocked ^= self._take(near, 1)
            placed += 1
        return placed

    def _take(self, devices: int, guests: int) -> int:
        """Serve guests from the first of these devices. Gives those that run out."""
        slots, emptied = self.device_slots, 0
        for _ in range(self._width):
            first = devices & -devices
            devices ^= first
            slots[position := first.bit_length() - 1] -= guests
            if not slots[position]:
                emptied |= first
        return emptied

    def _take_far(self, stocked: int, most: int) -> int:
        """No node has enough devices beside it any more, so the nodes decide nothing."""
        left = most
        while left and stocked.bit_count() >= self._width:
            guests = min(left, *[n for n in self.device_slots if n][: self._width])
            stocked ^= self._take(stocked, guests)
            left -= guests
        return most - left
