"""Which listed devices no guest can be given, and why. Other guests are not an obstacle here."""

from collections.abc import Iterable
from dataclasses import dataclass

from moorage_agent.config import AgentConfig
from moorage_agent.discovery.facts import Facts
from moorage_agent.discovery.pci import Function
from moorage_agent.tree.draft import ProviderDraft
from moorage_agent.tree.iommu import IommuGroups, is_idle


@dataclass(frozen=True)
class GuestDevices:
    """The PCI functions and mdevs that guests hold: in use, but not by the host."""

    devices: frozenset[str] = frozenset()
    complete: bool = False
    """Otherwise nothing can be told to be idle."""


NO_IOMMU = (
    "it is in no IOMMU group; turn on VT-d, AMD-Vi or the SMMU in the firmware, "
    "and on Intel boot with intel_iommu=on"
)


def mark_obstacles(
    drafts: Iterable[ProviderDraft],
    facts: Facts,
    config: AgentConfig,
    held: GuestDevices,
    notes: list[str],
) -> None:
    obstacles = _Obstacles(facts, config, held)
    for draft in drafts:
        obstacles.mark(draft)
        notes += _reserved_notes(draft)
        if draft.cannot_build:
            notes.append(f"no guest can be built on {draft.key}: {draft.cannot_build}")


def _reserved_notes(draft: ProviderDraft) -> list[str]:
    """A card may have hundreds of VFs, so those with one reason share a note."""
    names: dict[str, list[str]] = {}
    for name, reason in draft.withheld.items():
        names.setdefault(reason, []).append(name)
    return [
        f"{each[0]}{f' (and {len(each) - 1} more)' if each[1:] else ''} is reserved: {reason}"
        for reason, each in names.items()
    ]


def _other_uses(facts: Facts, config: AgentConfig, held: GuestDevices) -> dict[str, str]:
    """Those that follow only with the configuration or the guests at hand."""
    uses = {
        address: f"{node} is guest storage, by storage.volumes"
        for node, addresses in facts.host_uses.disks.items()
        if node.startswith(config.storage.volumes)
        for address in addresses
    }
    for address, function in facts.functions.items():
        if function.is_open and held.complete:
            uses[address] = "a program that is no guest, such as DPDK or SPDK, has it open"
        if instances := function.mediation.mig_instances:
            uses[address] = f"the host has cut it into {instances} MIG instances"
    return uses


class _Obstacles:
    def __init__(self, facts: Facts, config: AgentConfig, held: GuestDevices) -> None:
        self._functions = facts.functions
        self._uses = _other_uses(facts, config, held) | facts.host_uses.by_address
        self._groups = IommuGroups(facts.functions)
        self._held = held

    def mark(self, draft: ProviderDraft) -> None:
        draft.group_mates = {
            address: mates for address in draft.functions if (mates := self._mates(address))
        }
        if draft.units:
            self._mark_functions(draft)
        elif "VGPU" in draft.amounts:
            self._mark_slices(draft)

    def _mark_slices(self, draft: ProviderDraft) -> None:
        vfs = [self._functions[each] for each in draft.functions]
        if vfs and all(vf.iommu_group is None for vf in vfs):
            draft.cannot_build = NO_IOMMU
        for name, kind in draft.other_slices.items():
            if name not in self._held.devices and (self._held.complete or not draft.offers_a_type):
                why = f"it is an idle vGPU of type {kind}, which is not the one on offer"
                draft.withhold(name, "VGPU", why)

    def _mark_functions(self, draft: ProviderDraft) -> None:
        unbuildable = {each: why for each in draft.units if (why := self._in_the_way(each))}
        if unbuildable and len(unbuildable) == len(draft.units):
            address, why = next(iter(unbuildable.items()))
            draft.cannot_build = why if address == draft.address else f"for {address}, {why}"
            unbuildable = {}
        for address, resource_class in draft.units.items():
            parts = self._parts(address)
            # What a guest holds is charged to it, so reserving it would count it twice.
            if self._held.devices.isdisjoint(parts) and (
                why := self._host_use(address, parts) or unbuildable.get(address)
            ):
                draft.withhold(address, resource_class, why)
                # Another VF of its group could be picked in its place.
                twins = (each for each in self._mates(address) if each in draft.functions)
                if address != draft.address:
                    draft.withheld |= dict.fromkeys(twins, f"it shares a group with {address}")

    def _mates(self, address: str) -> tuple[str, ...]:
        function = self._functions.get(address)
        return tuple(each.address for each in self._groups.mates(function)) if function else ()

    def _parts(self, address: str) -> tuple[str, ...]:
        """All that the host loses when a guest takes this function."""
        function = self._functions.get(address)
        return (address, *(function.vfs if function else ()), *self._mates(address))

    def _host_use(self, address: str, parts: Iterable[str]) -> str | None:
        used = next((each for each in parts if each in self._uses), None)
        if used is None or used == address:
            return self._uses.get(address)
        part = "VF" if used in self._functions[address].vfs else "IOMMU group mate"
        return f"it goes with its {part} {used}, and {self._uses[used]}"

    def _in_the_way(self, address: str) -> str | None:
        """What would make the build fail."""
        function = self._functions.get(address)
        if function is None:
            return "it cannot be read"
        if function.iommu_group is None:
            return NO_IOMMU
        if function.vfs:
            return (
                "vfio-pci refuses a card whose VFs are enabled; write 0 to its sriov_numvfs "
                "(NVIDIA: sriov-manage -d), or offer its VFs or vGPUs instead"
            )
        if function.mediation.mdevs:
            return "it carries mediated devices; remove them"
        return self._driven_mate(function)

    def _driven_mate(self, function: Function) -> str | None:
        companions = self._groups.companions(function)
        for mate in self._groups.mates(function):
            if not is_idle(mate) and mate not in companions:
                return (
                    f"it shares its IOMMU group with {mate.address}, which {mate.driver} drives; "
                    "bind that to vfio-pci, or move the card to another slot"
                )
        return None
