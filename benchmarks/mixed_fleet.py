"""A seeded fleet of many builds, tuned as an operator would, in which no two hosts are alike.

Hosts are flat or have two or four NUMA nodes. Each has two sizes of huge page and NICs on two
physnets, and a third have GPUs. CPUs are given in pairs of threads, and never more to one guest
than a node really has. Every other node has a trait. Each class is used to a random
degree, whatever is used of the others, which leaves much that only a split guest can have.
"""

from __future__ import annotations

import random

from benchmarks.placement.fleet import HOSTS_PER_RACK, VF, new_uuid
from moorage_common.wire.tree import HostTree, Topology, WantedInventory, WantedProvider
from moorage_reconciler.model.fleet import Fleet
from moorage_reconciler.model.host import HOSTS, Host
from moorage_reconciler.model.names import TRAITS, CustomName
from moorage_reconciler.model.provider import PROVIDERS, Inventory, Provider
from moorage_reconciler.model.tables import TABLES

GPU_MODELS = ("CUSTOM_GPU_NVIDIA_A100", "CUSTOM_GPU_NVIDIA_L4")
PHYSNETS = ("CUSTOM_PHYSNET_PUBLIC", "CUSTOM_PHYSNET_STORAGE")
FAST_MEMORY = "CUSTOM_FAST_MEMORY"
BANDWIDTH = "NET_BW_EGR_KILOBIT_PER_SEC"


def build(size: int, seed: int) -> Fleet:
    rng, fleet = random.Random(seed), Fleet(TABLES)
    hosts, providers = {}, {}
    for n in range(size):
        tree, name, rack = _tree(rng), f"host{n:05d}", n // HOSTS_PER_RACK
        uuids = {each.key: new_uuid(rng) for each in tree.providers}
        topology = Topology(rack=f"rack{rack:03d}", zone=f"zone{rack % 3}")
        root = uuids["root"]
        hosts[root] = HOSTS.from_store(Host(root, name, root, tree, uuids, topology=topology))
        providers |= {uuids[each.key]: _provider(rng, name, each, uuids) for each in tree.providers}
    names = {name: CustomName(name) for name in (*GPU_MODELS, *PHYSNETS, FAST_MEMORY)}
    fleet.apply({PROVIDERS: providers, HOSTS: hosts, TRAITS.custom: names})
    return fleet


def _tree(rng: random.Random) -> HostTree:
    flat, nodes = rng.random() < 0.1, rng.choice((2, 2, 4))
    threads, gigabytes = rng.choice(((48, 384), (64, 512), (96, 768), (128, 1024)))
    root = {"DISK_GB": WantedInventory("storage", rng.choice((2048, 4096)))}
    root |= _compute(rng, threads, gigabytes) if flat else {}
    wanted = [WantedProvider("root", "root", "config", inventories=root)]
    for n in () if flat else range(nodes):
        held = _compute(rng, threads // nodes, gigabytes // nodes)
        traits = dict.fromkeys([FAST_MEMORY] * (n % 2 == 0), "cpu")
        wanted.append(WantedProvider(f"numa{n}", "numa", "cpu", "root", held, traits, n))

    def add(kind, node, trait, totals):
        held = {name: WantedInventory("pci", total) for name, total in totals.items()}
        key, parent = f"{kind}-{len(wanted):02}", "root" if flat else f"numa{node}"
        wanted.append(WantedProvider(key, kind, "pci", parent, held, {trait: "pci"}, node))

    ports, vfs = rng.choice(((2, 32), (4, 16), (4, 32)))
    for n in range(ports):
        add("pf", n * nodes // ports, PHYSNETS[n % 2], {VF: vfs, BANDWIDTH: 25_000_000})
    gpus, model = rng.choice((0, 0, 0, 0, 0, 0, 2, 4, 8)), rng.choice(GPU_MODELS)
    for n in range(gpus):
        add("gpu", n * nodes // gpus, model, {"PGPU": 1})
    return HostTree("flat" if flat else "numa", tuple(wanted), launches=True)


def _compute(rng: random.Random, threads: int, gigabytes: int) -> dict[str, WantedInventory]:
    ordinary = gigabytes * 512 - rng.randrange(2048)
    return {
        "CUSTOM_HUGEPAGES_1G": WantedInventory("memory", gigabytes // 4),
        "CUSTOM_HUGEPAGES_2M": WantedInventory("memory", gigabytes * 128),
        "MEMORY_MB": WantedInventory("memory", ordinary, reserved=2048),
        "VCPU": WantedInventory("cpu", threads, 0, 2, threads, 2, allocation_ratio=4.0),
    }


def _provider(
    rng: random.Random, host: str, wanted: WantedProvider, uuids: dict[str, str]
) -> Provider:
    inventories = {
        name: Inventory(
            e.total, e.reserved, e.min_unit, e.max_unit, e.step_size, e.allocation_ratio
        )
        for name, e in wanted.inventories.items()
    }
    used = {
        name: round(rng.random() * each.capacity / each.step_size) * each.step_size
        for name, each in inventories.items()
    }
    made = Provider(
        uuids[wanted.key],
        f"{host}-{wanted.key}" if wanted.parent else host,
        uuids["root"],
        uuids.get(wanted.parent),
        inventories=inventories,
        traits=frozenset(wanted.traits),
        used={name: amount for name, amount in used.items() if amount},
    )
    return PROVIDERS.from_store(made)
