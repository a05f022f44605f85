"""Which cores and devices of a host are free. They go to one guest each, so identity decides.

The reconciler offers by this rule and the agent picks by it, so the two cannot disagree.
"""

from collections.abc import Iterable, Iterator, Sequence

from moorage_common.wire.domain import Domain
from moorage_common.wire.tree import HostTree, WantedProvider

Core = tuple[int, ...]
"""The dedicated CPUs that are threads of one core."""


class Occupancy:
    """What the guests of one host hold, running or not, now or at their next boot."""

    def __init__(self) -> None:
        self.cpu_sets: set[tuple[int, ...]] = set()
        self.devices: set[str] = set()
        """PCI addresses and mdev UUIDs."""
        self.withheld: set[str] = set()
        """What the control node keeps back, beside what the tree does."""
        self._shared_functions: set[str] = set()
        self._vcpu_pins: set[tuple[int, ...]] = set()

    def add_domain(self, domain: Domain) -> None:
        self.cpu_sets.update(cpu_sets_of(domain))
        self._vcpu_pins.update(cpus for boot in boots_of(domain) for cpus in boot.pinning)
        self.devices.update(devices_of(domain))
        self._shared_functions.update(shared_functions_of(domain))

    def free_cores(self, tree: HostTree, provider: WantedProvider) -> list[Core]:
        shared = shared_cpus_of(tree.providers)
        everywhere = shared.union(*(each.dedicated_cpus for each in tree.providers))
        # A vCPU that may also run on shared CPUs is in the way too, unless its pin excludes none.
        narrowed = (cpus for cpus in self._vcpu_pins if not everywhere.issubset(cpus))
        held = held_cpus(self.cpu_sets, shared).union(*narrowed)
        return [core for core in cores_of(provider) if held.isdisjoint(core)]

    def free_functions(self, provider: WantedProvider, resource_class: str) -> list[str]:
        offered = offered_functions(provider, resource_class)
        return [address for address in offered if not self.why_taken(provider, address)]

    def why_taken(self, provider: WantedProvider, device: str) -> str | None:
        """The reason that one of a provider's functions or mdevs cannot go to a guest."""
        if device in self.devices:
            return "is held by a guest"
        if why := provider.withheld.get(device):
            return f"is withheld: {why}"
        if not self.withheld.isdisjoint((device, provider.address)):
            return "is withheld by the control node"
        if provider.address in self.devices:
            return "belongs to a card that a guest holds"
        if device in self._shared_functions:
            return "is used by a guest through the host's driver"
        for mate in provider.group_mates.get(device, ()):
            if mate in self.devices or mate in self._shared_functions:
                return f"shares its IOMMU group with {mate}, which a guest holds"
        if device == provider.address:
            for part in provider.functions:
                if part in self.devices or part in self._shared_functions:
                    return f"goes together with {part}, which a guest holds"
        return None


def is_exclusive(resource_class: str) -> bool:
    """Of the classes that a domain can use: whether no two guests can use the same unit."""
    return resource_class not in ("VCPU", "MEMORY_MB", "DISK_GB")


def names_hardware(domain: Domain) -> bool:
    """Most name no CPU and no device, and so are in nobody's way."""
    cpus = domain.pinning or domain.emulator_cpus or domain.io_cpus
    devices = domain.pci_devices or domain.mdevs or domain.shared_functions
    return bool(cpus or devices or (domain.next_boot and names_hardware(domain.next_boot)))


def boots_of(domain: Domain) -> tuple[Domain, ...]:
    return (domain, domain.next_boot) if domain.next_boot else (domain,)


def devices_of(domain: Domain) -> list[str]:
    """Its PCI addresses and mdev UUIDs, each once."""
    listed = (each for boot in boots_of(domain) for each in (*boot.pci_devices, *boot.mdevs))
    return list(dict.fromkeys(listed))


def shared_functions_of(domain: Domain) -> set[str]:
    return {address for boot in boots_of(domain) for address in boot.shared_functions}


def cpu_sets_of(domain: Domain) -> Iterator[tuple[int, ...]]:
    """Where each of its threads may run."""
    for boot in boots_of(domain):
        yield from boot.pinning
        yield from boot.io_cpus
        yield boot.emulator_cpus


def shared_cpus_of(providers: Iterable[WantedProvider]) -> frozenset[int]:
    return frozenset(cpu for each in providers for cpu in each.shared_cpus)


def held_cpus(cpu_sets: Iterable[Sequence[int]], shared: frozenset[int]) -> set[int]:
    """A thread that can run on no shared CPU holds every CPU that it can run on."""
    return {cpu for cpus in cpu_sets if shared.isdisjoint(cpus) for cpu in cpus}


def offered_functions(provider: WantedProvider, resource_class: str) -> list[str]:
    """Those that a guest can be given: the card, or else its VFs."""
    offers = dict.fromkeys(offer_by_function(provider).values())
    return [address for address in offers if provider.functions[address] == resource_class]


def offer_by_function(provider: WantedProvider) -> dict[str, str]:
    """The function on offer that each listed one takes: its card, or the first of its group."""
    if provider.address in provider.functions:
        return dict.fromkeys(provider.functions, provider.address)
    offers: dict[str, str] = {}
    for address in provider.functions:
        earlier = (offers[mate] for mate in provider.group_mates.get(address, ()) if mate in offers)
        offers[address] = next(earlier, address)
    return offers


def cores_of(provider: WantedProvider) -> list[Core]:
    with_siblings = {cpu for core in provider.cores for cpu in core}
    alone = ((cpu,) for cpu in provider.dedicated_cpus if cpu not in with_siblings)
    return sorted([*provider.cores, *alone])


def pick_cores(free: Sequence[Core], vcpus: int) -> list[Core] | None:
    """Whole cores with a thread for each vCPU, and few to spare. None if there are too few."""
    taken: list[Core] = []
    passed: list[Core] = []
    for core in sorted(free, key=len, reverse=True):
        if len(core) <= vcpus:
            taken.append(core)
            vcpus -= len(core)
        else:
            passed.append(core)
    if vcpus:
        if not passed:
            return None
        last = min(passed, key=len)
        spare = len(last) - vcpus
        while taken and len(taken[-1]) <= spare:
            spare -= len(taken.pop())
        taken.append(last)
    return taken


def core_widths(provider: WantedProvider) -> frozenset[int]:
    """How many threads its cores have, where that is more than one."""
    return frozenset(len(core) for core in provider.cores if len(core) > 1)


def threads_taken(vcpus: int, widths: frozenset[int]) -> int:
    """The most threads that `pick_cores` can take for these vCPUs."""
    widest = max(widths, default=1)
    return -(-vcpus // widest) * widest if len(widths) < 2 else vcpus + widest - 1
