"""Choosing VFs, whole cards and vGPUs on the providers that were allocated. No I/O."""

import uuid
from collections.abc import Iterator, Sequence

from msgspec import structs

from moorage_agent.discovery.pci import Function
from moorage_agent.launch.failures import NotHere
from moorage_agent.launch.holdings import Holdings
from moorage_agent.launch.records import Device, Slice
from moorage_agent.names import custom
from moorage_agent.tree.gpu_models import is_display
from moorage_common.wire.builds import NetworkSpec
from moorage_common.wire.tree import WantedProvider

_BRIDGES = ("0600", "0604")
_IDLE_DRIVERS = (None, "vfio-pci", "pci-stub")


def mdev_uuid(attempt: str, position: int) -> str:
    """Derived, so that an attempt's mdevs can be found even without its record."""
    return str(uuid.uuid5(uuid.UUID(attempt), f"mdev {position}"))


class DevicePicker:
    """Adds what it picks to `holdings`, so that nothing is picked twice."""

    def __init__(self, attempt: str, functions: dict[str, Function], holdings: Holdings) -> None:
        self._attempt = attempt
        self._functions = functions
        self._holdings = holdings
        self._devices: list[tuple[str, Device]] = []
        self._slices: list[Slice] = []

    def pick(self, provider: WantedProvider, amounts: dict[str, int]) -> None:
        """A class with no hardware behind it, such as bandwidth, is only counted."""
        for name, amount in sorted(amounts.items()):
            if name == "VGPU" or name in provider.functions.values():
                self._holdings.require_complete()
                for _ in range(amount):
                    if name == "VGPU":
                        self._pick_slice(provider)
                    else:
                        self._pick_function(provider, name)

    def slices(self) -> tuple[Slice, ...]:
        return tuple(self._slices)

    def devices(self, networks: Sequence[NetworkSpec]) -> tuple[Device, ...]:
        """Each SR-IOV network takes one of its PF's VFs. The rest are passed through plainly."""
        spare, serving = list(self._devices), []
        for position, network in enumerate(networks):
            if network.kind == "sriov":
                found = next((each for each in spare if each[0] == network.provider), None)
                if found is None:
                    detail = f"no VF of {network.provider} was allocated for {network.name}"
                    raise NotHere(f"the host has no VF for network {network.name}", detail)
                spare.remove(found)
                serving.append(structs.replace(found[1], network=position))
        return (*serving, *(device for _, device in spare))

    def _pick_function(self, provider: WantedProvider, name: str) -> None:
        obstacles = []
        for address in self._offered(provider, name):
            function = self._functions.get(address)
            if function and not (obstacle := self._obstacle(function)):
                companions = tuple(each.address for each in self._companions(function))
                self._devices.append((provider.key, Device(address, companions)))
                self._holdings.addresses.add(address)
                return
            obstacles.append(f"{address} {obstacle if function else 'cannot be read'}")
        detail = f"no {name} is free on {provider.key}: {'; '.join(obstacles)}"
        raise NotHere(f"the host has no free {name}", detail)

    def _offered(self, provider: WantedProvider, name: str) -> list[str]:
        """The card, or else its own VFs. A provider also lists whatever would block those."""
        listed = [address for address, each in provider.functions.items() if each == name]
        card = self._functions.get(provider.address or "")
        if card is None:
            return []
        return [card.address] if card.address in listed else [a for a in listed if a in card.vfs]

    def _obstacle(self, function: Function) -> str | None:
        """The reason that a function cannot be given to a guest, or None if it can."""
        held = self._holdings.addresses
        if function.address in held:
            return "is held by a guest"
        if function.physical_function in held:
            return "belongs to a card that a guest holds"
        if held.intersection(function.vfs):
            return "has a VF that a guest holds"
        if function.mediation.mdevs:
            return "carries mediated devices"
        companions = self._companions(function)
        for mate in self._group_mates(function):
            if mate.address in held:
                return f"shares its IOMMU group with {mate.address}, which a guest holds"
            if mate.driver not in _IDLE_DRIVERS and mate not in companions:
                return f"shares its IOMMU group with {mate.address}, which {mate.driver} drives"
        return None

    def _group_mates(self, function: Function) -> list[Function]:
        return [
            each
            for each in self._functions.values()
            if function.iommu_group is not None
            and each.iommu_group == function.iommu_group
            and each.address != function.address
            and each.pci_class not in _BRIDGES
        ]

    def _companions(self, function: Function) -> list[Function]:
        """A GPU's audio is taken from the host. A NIC's other port may be its uplink, so is not."""
        if function.physical_function:
            return []
        return [
            mate
            for mate in self._group_mates(function)
            if mate.address[:-1] == function.address[:-1]
            and not mate.physical_function
            and (is_display(function) or mate.driver in _IDLE_DRIVERS)
        ]

    def _pick_slice(self, provider: WantedProvider) -> None:
        addresses = (provider.address, *provider.functions)
        parents = [self._functions[each] for each in addresses if each in self._functions]
        parents = [each for each in parents if each.address not in self._holdings.addresses]
        piece = next(self._idle_slices(provider, parents), None)
        piece = piece or next(self._new_slices(provider, parents), None)
        if piece is None:
            detail = f"{provider.key} has no idle vGPU and no room for another"
            raise NotHere("the host has no free VGPU", detail)
        self._slices.append(piece)
        self._holdings.add_slice(piece)

    def _idle_slices(self, provider: WantedProvider, parents: list[Function]) -> Iterator[Slice]:
        """Those that an operator made in advance are part of the inventory."""
        for parent in parents:
            for name, kind in parent.mediation.mdevs.items():
                if _is_offered(kind, provider) and name not in self._holdings.mdevs:
                    yield Slice(parent.address, kind, name, ours=False)
            if (own := parent.mediation.current_type) and _is_offered(own, provider):
                yield Slice(parent.address, own, None, ours=False)

    def _new_slices(self, provider: WantedProvider, parents: list[Function]) -> Iterator[Slice]:
        for parent in parents:
            unmade = sum(
                each.parent == parent.address and each.uuid not in parent.mediation.mdevs
                for each in self._holdings.promised
            )
            for kind in parent.mediation.types:
                if _is_offered(kind.id, provider) and kind.available > unmade:
                    name = mdev_uuid(self._attempt, len(self._slices)) if kind.is_mdev else None
                    yield Slice(parent.address, kind.id, name, ours=True)


def _is_offered(kind: str, provider: WantedProvider) -> bool:
    return custom("VGPU", kind) in provider.traits
