"""The seeded fleet, which is also the benchmark's own copy of the truth."""

from __future__ import annotations

import hashlib
import math
import random
import uuid
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import msgspec

Amounts = dict[str, int]
Allocation = dict[str, Amounts]  # provider UUID -> resource class -> amount
HOSTS_PER_RACK = 20
AVX2 = "HW_CPU_X86_AVX2"
VF = "SRIOV_NET_VF"


def new_uuid(rng: random.Random) -> str:
    return str(uuid.UUID(int=rng.getrandbits(128), version=4))


@dataclass
class Provider:
    uuid: str
    name: str
    root: str
    parent: str | None
    capacity: Amounts
    traits: list[str] = field(default_factory=list)
    aggregates: list[str] = field(default_factory=list)
    used: Counter[str] = field(default_factory=Counter)

    def free(self, resource: str) -> int:
        return self.capacity.get(resource, 0) - self.used[resource]

    def fits(self, amounts: Amounts) -> bool:
        return all(self.free(resource) >= amount for resource, amount in amounts.items())


@dataclass
class Host:
    root: Provider
    numas: list[Provider]
    pfs: list[Provider]
    gpus: list[Provider]
    pool: Provider | None
    consumers: dict[str, Allocation] = field(default_factory=dict)

    @property
    def tree(self) -> list[Provider]:
        """The host's providers, parents first."""
        return [self.root, *self.numas, *self.pfs, *self.gpus]

    @property
    def reachable(self) -> list[Provider]:
        return self.tree + ([self.pool] if self.pool else [])


class Fleet:
    """Hosts in racks of 20, 40% used on average; every 4th rack shares a disk pool."""

    def __init__(self, size: int, seed: int, guest_vcpus: Sequence[int] = (16, 32, 64)) -> None:
        self._guest_vcpus = guest_vcpus
        rng = random.Random(f"racks/{seed}")
        pool_id = new_uuid(rng)
        self.pool = Provider(
            pool_id, "disk-pool", pool_id, None, {"DISK_GB": 10**7}, ["MISC_SHARES_VIA_AGGREGATE"]
        )
        racks = [new_uuid(rng) for _ in range(math.ceil(size / HOSTS_PER_RACK))]
        self.pool.aggregates = racks[::4]
        self.providers = {pool_id: self.pool}
        self.hosts = [self._host(i, seed, racks[i // HOSTS_PER_RACK]) for i in range(size)]
        self.by_root = {host.root.uuid: host for host in self.hosts}

    def _host(self, index: int, seed: int, rack: str) -> Host:
        rng = random.Random(f"host/{seed}/{index}")

        def add(name: str, parent: Provider | None, capacity: Amounts) -> Provider:
            key = new_uuid(rng)
            if parent is None:
                made = Provider(key, name, key, None, capacity)
            else:
                made = Provider(key, f"{parent.name}-{name}", parent.root, parent.uuid, capacity)
            self.providers[key] = made
            return made

        root = add(f"host{index:05d}", None, {"DISK_GB": 2048})
        root.aggregates = [rack]
        root.traits = ["HW_CPU_X86_SSE42", "HW_CPU_X86_AESNI", "HW_CPU_X86_AVX"]
        root.traits += [
            t for t, p in ((AVX2, 0.8), ("HW_CPU_X86_AVX512F", 0.3)) if rng.random() < p
        ]
        numas = [add(f"numa{n}", root, {"VCPU": 128, "MEMORY_MB": 262_144}) for n in range(2)]
        pfs = [add("pf", numa, {VF: 32}) for numa in numas]
        gpus = [add(f"gpu{n}", root, {"PGPU": 1}) for n in range(8 if index % 5 == 0 else 0)]
        host = Host(root, numas, pfs, gpus, self.pool if rack in self.pool.aggregates else None)

        def consume(allocation: Allocation) -> None:
            host.consumers[new_uuid(rng)] = allocation
            for key, amounts in allocation.items():
                self.providers[key].used.update(amounts)

        for numa, pf in zip(numas, pfs, strict=True):
            remaining = rng.choice((0, 16, 16, 32, 32, 48, 64, 80, 96, 128))
            while remaining:
                vcpus = min(remaining, rng.choice(self._guest_vcpus))
                remaining -= vcpus
                consume(
                    {
                        numa.uuid: {"VCPU": vcpus, "MEMORY_MB": vcpus * 2048},
                        pf.uuid: {VF: vcpus // 4},
                        root.uuid: {"DISK_GB": vcpus * 8},
                    }
                )
        if busy := gpus[: rng.choice((0, 0, 0, 1, 2, 3, 4, 6, 8, 8))]:
            consume({gpu.uuid: {"PGPU": 1} for gpu in busy})
        return host

    def digest(self) -> str:
        """Changes whenever the generated fleet does, so a stale cache is never used."""
        content = msgspec.json.encode([repr(self.pool), *map(repr, self.hosts)])
        return hashlib.sha256(content).hexdigest()[:10]
