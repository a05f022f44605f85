"""How much a host is wanted.

A score depends on the host alone and on no request, so one ranking serves every request and only
the hosts that change are weighed again.
"""

from typing import Annotated, NamedTuple

from msgspec import Meta, Struct

from moorage_common.config import Section
from moorage_reconciler.model.provider import Provider, Tree
from moorage_reconciler.usage.compute import CPU_CLASSES, DISK_GB, MEMORY_MB

ACCELERATORS = frozenset(["PGPU", "VGPU", "FPGA"])

_POOL_LEVELS = 20
COLUMNS = {MEMORY_MB: 0, **dict.fromkeys(CPU_CLASSES, 1), DISK_GB: 2}
"""Which of the `Figures` a class counts for."""


Weight = Annotated[float, Meta(ge=0, le=1e6)]


class Weights(Section, frozen=True):
    """The first three are made negative to pack."""

    ram: Weight = 1.0
    cpu: Weight = 1.0
    disk: Weight = 1.0
    builds: Weight = 0.01
    failures: Weight = 10.0
    gpus: Weight = 5.0


class Figures(NamedTuple):
    ram: int
    cpu: int
    disk: int


class Load(Struct, frozen=True, gc=False):
    free: Figures
    pool_free: float | None
    """The free part of its shared pool, if its disks are in one."""
    builds: int
    failures: int
    has_gpus: bool


def score(load: Load, largest: Figures, weights: Weights) -> float:
    """Free amounts count as parts of the fleet's largest host.

    Work that needs a GPU can only go to hosts that have one, so that penalty is the same for all.
    """
    disk = load.free.disk / largest.disk if load.pool_free is None else load.pool_free
    return (
        weights.ram * load.free.ram / largest.ram
        + weights.cpu * load.free.cpu / largest.cpu
        + weights.disk * disk
        - weights.builds * load.builds
        - weights.failures * load.failures
        - weights.gpus * load.has_gpus
    )


def figures_of(tree: Tree) -> tuple[Figures, Figures, bool]:
    """What is free, the capacity, and whether it has accelerators."""
    free, capacity, has_gpus = [0, 0, 0], [0, 0, 0], False
    for provider in tree.providers.values():
        used, unbooked = provider.used, provider.unbooked
        for name, inventory in provider.inventories.items():
            if (column := COLUMNS.get(name)) is not None:
                most = inventory.capacity
                capacity[column] += most
                if (left := most - used.get(name, 0) - unbooked.get(name, 0)) > 0:
                    free[column] += left
            elif name in ACCELERATORS:
                has_gpus = True
    return Figures(*free), Figures(*capacity), has_gpus


def pool_free(pool: Provider) -> float:
    """In coarse steps, since all the pool's hosts are weighed again when it changes."""
    inventory = pool.inventories.get(DISK_GB)
    if inventory is None or inventory.capacity <= 0:
        return 0.0
    return max(0, pool.free(DISK_GB)) * _POOL_LEVELS // inventory.capacity / _POOL_LEVELS
