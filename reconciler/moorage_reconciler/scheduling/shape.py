"""The shape of a guest: what it needs of a host, whichever host that is."""

import functools
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import msgspec

from moorage_common.wire.base import FieldProblem
from moorage_common.wire.builds import PORTS, RELAYED_IMAGES
from moorage_common.wire.first_boot import SEED, TPM, VLAN_AND_MTU
from moorage_common.wire.tree import hugepage_class
from moorage_common.wire.volumes import volume_ability
from moorage_reconciler.model.catalogue import Flavor, Image, Network
from moorage_reconciler.model.errors import Invalid
from moorage_reconciler.model.instance import Request, Size
from moorage_reconciler.model.names import CUSTOM_PREFIX
from moorage_reconciler.scheduling.extra_specs import (
    DEDICATED_MASK,
    ORDINARY_PAGES,
    THREAD_POLICY,
    ExtraSpecs,
    GroupSpecs,
    masked_cpus,
)
from moorage_reconciler.search.query import Condition, Query, RequestGroup
from moorage_reconciler.usage.compute import (
    CPU_CLASSES,
    DISK_GB,
    HUGEPAGES_PREFIX,
    MEMORY_MB,
    PCPU,
    VCPU,
    is_compute,
)

Amounts = dict[str, int]

_SMT = "HW_CPU_HYPERTHREADING"
_DEVICE_CLASSES = frozenset(["PGPU", "VGPU", "FPGA", "PCI_DEVICE", "SRIOV_NET_VF"])
_MOST_DEVICES = 64
_MOST_SHAPES_KEPT = 1024
_HUGEPAGE_CLASS = re.compile(f"{HUGEPAGES_PREFIX}([0-9]{{1,4}})([KMG])")


@dataclass(frozen=True)
class Shape:
    key: bytes
    """Equal for like requests, so that what is learned about one serves them all."""
    size: Size
    compute: tuple[Amounts, ...]
    """CPUs and memory: one choice for each page size that will do, the preferred one first."""
    dedicated_vcpus: tuple[int, ...]
    """The vCPUs that get the PCPUs, if the flavor says which."""
    numa_nodes: int | None
    disk_gb: int
    traits: Condition
    """Of the host's root and the providers that the guest uses, between them."""
    extras: Query
    """Devices, and all else that the candidate search has to find."""
    zone: str | None
    volume_hosts: frozenset[str] | None
    """The hosts that have all its volumes. None means any."""
    built: bool
    """Whether the host's agent has to build the guest."""
    abilities: tuple[str, ...] = ()
    """What that agent must have declared."""

    def __hash__(self) -> int:
        return hash(self.key)

    @functools.cached_property
    def extra_totals(self) -> Counter[str]:
        return self.extras.totals()

    @functools.cached_property
    def each(self) -> Counter[str]:
        """What a guest takes. Of the classes for memory, it takes only one."""
        own = {name: amount for choice in self.compute for name, amount in choice.items()}
        return Counter(own) + Counter({DISK_GB: self.disk_gb}) + self.extra_totals

    @functools.cached_property
    def always(self) -> list[str]:
        """The classes that it takes whatever the page size."""
        paged = {name for each in self.compute for name in each}
        return [k for k in self.each if k not in paged or all(k in each for each in self.compute)]

    @functools.cached_property
    def entangled(self) -> bool:
        """Whether the extras ask for more of the guest's own CPUs, memory or disk."""
        return any(self.each[name] > amount for name, amount in self.extra_totals.items())

    @functools.cached_property
    def divisible(self) -> Amounts:
        """The devices that several providers may give between them, if no one has enough."""
        own = next((group.resources for group in self.extras.groups if not group.suffix), {})
        return {name: n for name, n in own.items() if _are_devices(name, n)}

    def as_query(self) -> Query:
        """The candidates query for the guest unsplit. Zone and NUMA locality are not in it."""
        own = next((group.resources for group in self.extras.groups if not group.suffix), {})
        disk = {DISK_GB: self.disk_gb} if self.disk_gb else {}
        main = RequestGroup("", self.compute[0] | disk | own, self.traits)
        suffixed = (group for group in self.extras.groups if group.suffix)
        return Query((main, *suffixed), isolate=self.extras.isolate)


def _are_devices(name: str, amount: int) -> bool:
    """Whether it is several things, and not one quantity such as bandwidth."""
    custom = name.startswith(CUSTOM_PREFIX) and not is_compute(name)
    return (custom or name in _DEVICE_CLASSES) and 1 < amount <= _MOST_DEVICES


def invalid_flavor(problems: Sequence[FieldProblem]) -> Invalid:
    listed = "; ".join(f"{each.field}: {each.message}" for each in problems[:3])
    return Invalid(f"the flavor is not valid: {listed}", fields=problems)


def is_device_class(name: str) -> bool:
    return not is_compute(name) and name != DISK_GB


def network_suffix(position: int) -> str:
    """No flavor can spell this suffix."""
    return f".net{position}"


def need_suffixes(position: int, network: Network) -> list[str]:
    """Of the groups that its needs have to themselves. A VF's are met by the VF's own NIC."""
    apart = () if network.kind == "sriov" else network.needs
    return [f"{network_suffix(position)}.{each}" for each in range(len(apart))]


def size_of(totals: Mapping[str, int]) -> Size:
    """The guest that these amounts make."""
    ram_kib = totals.get(MEMORY_MB, 0) * 1024
    for name, pages in totals.items():
        if name.startswith(HUGEPAGES_PREFIX) and (page := _HUGEPAGE_CLASS.fullmatch(name)):
            ram_kib += pages * int(page[1]) << 10 * "KMG".index(page[2])
    cpus = totals.get(VCPU, 0) + totals.get(PCPU, 0)
    return Size(cpus, ram_kib // 1024, totals.get(DISK_GB, 0))


class KnownShapes:
    """Requests repeat, so a service that reads many keeps the shapes of those that came last."""

    def __init__(self) -> None:
        self._by_key: dict[bytes, Shape] = {}

    def of(self, request: Request, *, built: bool) -> Shape:
        if len(self._by_key) >= _MOST_SHAPES_KEPT:
            self._by_key.clear()
        if (key := _key_of(request, built)) not in self._by_key:
            self._by_key[key] = shape_of(request, built=built)
        return self._by_key[key]


def _key_of(request: Request, built: bool) -> bytes:
    return msgspec.json.encode((request, built))


def shape_of(request: Request, *, built: bool) -> Shape:
    """Raises Invalid, with every bad extra spec, if the flavor makes no sense."""
    flavor, specs = request.flavor, ExtraSpecs(request.flavor)
    main = specs.groups.pop("", GroupSpecs())
    if image := boot_image(request):
        main.required.update(image.traits)
        main.forbidden.update(image.forbidden_traits)
    named = {name for group in (main, *specs.groups.values()) for name in group.resources}
    own = {name: n for name, n in main.resources.items() if n and is_compute(name)}
    dedicated = _dedicated_vcpus(flavor, specs, named)
    own |= _cpus(flavor, specs, named, len(dedicated))
    compute = tuple(own | memory for memory in _memory(flavor, specs, named))
    compute = _evenly_divisible(compute, specs)
    groups = _extra_groups(main, specs, request)
    disk_gb = main.resources.get(DISK_GB, 0 if DISK_GB in named else flavor.disk_gb)
    extras = Query(groups, isolate=specs.isolate)
    totals = extras.totals()
    totals.update(next(iter(compute), {}))
    totals[DISK_GB] += disk_gb
    _add_thread_policy(main, specs, pinned=totals[PCPU] > 0)
    if not totals.total() and not specs.problems:
        specs.refuse("resources", "the flavor asks for nothing")
    if specs.problems:
        raise invalid_flavor(specs.problems)
    bound = [frozenset(each.hosts) for each in request.volumes if each.hosts]
    return Shape(
        key=_key_of(request, built),
        size=size_of(totals),
        compute=compute,
        dedicated_vcpus=dedicated,
        numa_nodes=specs.numa_nodes,
        disk_gb=disk_gb,
        traits=_condition(main),
        extras=extras,
        zone=request.zone,
        volume_hosts=frozenset.intersection(*bound) if bound else None,
        built=built,
        abilities=_abilities(request) if built else (),
    )


def boot_image(request: Request) -> Image | None:
    """Without an image the first volume boots, and asks what its own image did."""
    return request.image or next((each.image for each in request.volumes), None)


def _abilities(request: Request) -> tuple[str, ...]:
    image = boot_image(request)
    needs = (
        image and image.id and RELAYED_IMAGES,
        *sorted({volume_ability(each.pool) for each in request.volumes if each.id}),
        image and image.firmware,
        image and image.tpm and TPM,
        request.has_seed and SEED,
        any(e.vlan or e.mtu for e in request.networks if not e.id) and VLAN_AND_MTU,
        any(each.id for each in request.networks) and PORTS,
    )
    return tuple(each for each in needs if each and isinstance(each, str))


def _dedicated_vcpus(flavor: Flavor, specs: ExtraSpecs, named: set[str]) -> tuple[int, ...]:
    mixed = specs.cpu_policy == "mixed"
    if specs.dedicated_mask is None:
        if mixed and not (named.issuperset(CPU_CLASSES) or DEDICATED_MASK in flavor.extra_specs):
            specs.refuse("hw:cpu_policy", f"mixed needs {DEDICATED_MASK}")
        return ()
    chosen = masked_cpus(specs.dedicated_mask, flavor.vcpus)
    if not mixed:
        specs.refuse(DEDICATED_MASK, "it needs hw:cpu_policy=mixed")
    elif not named.isdisjoint(CPU_CLASSES):
        specs.refuse(DEDICATED_MASK, "it cannot be combined with resources for CPUs")
    elif not (0 < len(chosen) < flavor.vcpus and max(chosen) < flavor.vcpus):
        specs.refuse(DEDICATED_MASK, f"expected some, but not all, of 0-{flavor.vcpus - 1}")
    return tuple(sorted(chosen))


def _cpus(flavor: Flavor, specs: ExtraSpecs, named: set[str], masked: int) -> Amounts:
    """A class that an extra spec names replaces the flavor's own figure."""
    if masked:
        return {VCPU: flavor.vcpus - masked, PCPU: masked}
    policy_class = PCPU if specs.cpu_policy == "dedicated" else VCPU
    if named.isdisjoint(CPU_CLASSES):
        return {policy_class: flavor.vcpus}
    if specs.cpu_policy and policy_class not in named:
        specs.refuse("hw:cpu_policy", f"it means {policy_class}, but resources name other CPUs")
    return {}


def _add_thread_policy(main: GroupSpecs, specs: ExtraSpecs, pinned: bool) -> None:
    """As in Nova, it chooses between hosts that have SMT and those that do not."""
    if specs.thread_policy == "prefer":
        return
    (main.required if specs.thread_policy == "require" else main.forbidden).add(_SMT)
    if not pinned:
        specs.refuse(THREAD_POLICY, "it needs hw:cpu_policy=dedicated or mixed")
    elif _SMT in main.required & main.forbidden:
        specs.refuse(THREAD_POLICY, f"it contradicts trait:{_SMT}")


def _memory(flavor: Flavor, specs: ExtraSpecs, named: set[str]) -> list[Amounts]:
    if any(is_compute(name) and name not in CPU_CLASSES for name in named):
        if specs.page_sizes_kib != (ORDINARY_PAGES,):
            specs.refuse("hw:mem_page_size", "it cannot be combined with resources for memory")
        return [{}]
    kib = flavor.ram_mb * 1024
    choices = [
        {MEMORY_MB: flavor.ram_mb}
        if page == ORDINARY_PAGES
        else {hugepage_class(page): kib // page}
        for page in specs.page_sizes_kib
        if page == ORDINARY_PAGES or kib % page == 0
    ]
    if not choices:
        specs.refuse("hw:mem_page_size", f"{flavor.ram_mb} MB is not a whole number of pages")
    return choices


def _evenly_divisible(compute: tuple[Amounts, ...], specs: ExtraSpecs) -> tuple[Amounts, ...]:
    if not (nodes := specs.numa_nodes):
        return compute
    even = tuple(each for each in compute if all(n % nodes == 0 for n in each.values()))
    if compute and not even:
        specs.refuse("hw:numa_nodes", f"the CPUs and the memory must divide evenly by {nodes}")
    return even


def _extra_groups(
    main: GroupSpecs, specs: ExtraSpecs, request: Request
) -> tuple[RequestGroup, ...]:
    groups = []
    rest = {k: n for k, n in main.resources.items() if n and not (is_compute(k) or k == DISK_GB)}
    if rest:
        groups.append(RequestGroup("", rest, Condition(forbidden=frozenset(main.forbidden))))
    for suffix, group in specs.groups.items():
        if resources := {name: n for name, n in group.resources.items() if n}:
            groups.append(RequestGroup(suffix, resources, _condition(group)))
        elif group.required or group.forbidden:
            specs.refuse(f"trait{suffix}", f"its group needs a resources{suffix}:CLASS too")
    for position, network in enumerate(request.networks):
        if network.kind == "sriov":
            physnet = re.sub(r"[^0-9A-Za-z]+", "_", f"CUSTOM_PHYSNET_{network.source}").upper()
            traits = Condition((frozenset([physnet]),))
            amounts = sum((Counter(e.resources) for e in network.needs), Counter(SRIOV_NET_VF=1))
            groups.append(RequestGroup(network_suffix(position), dict(amounts), traits))
        for suffix, need in zip(need_suffixes(position, network), network.needs, strict=False):
            traits = Condition(tuple(frozenset([each]) for each in need.traits))
            groups.append(RequestGroup(suffix, need.resources, traits))
    return tuple(groups)


def _condition(group: GroupSpecs) -> Condition:
    required = tuple(frozenset([name]) for name in sorted(group.required))
    return Condition(required, frozenset(group.forbidden))
