"""One look at the host: its hardware as a tree, its guests, and what could not be read."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Self

from msgspec import structs

from moorage_agent.deadline import OneAtATime
from moorage_agent.discovery.facts import Facts, read_facts
from moorage_agent.discovery.storage import Filesystem, measure, storage_path
from moorage_agent.gaps import Gaps, Unreadable, sentences
from moorage_agent.known_drives import KnownDrives
from moorage_agent.settings import Settings
from moorage_agent.tree.build import build_tree
from moorage_agent.virt.addresses import AddressWatch
from moorage_agent.virt.disks import GuestStorage
from moorage_agent.virt.hypervisor import Hypervisor
from moorage_common.durations import parse_duration
from moorage_common.local import default_state_dir
from moorage_common.wire.addresses import AddressBook
from moorage_common.wire.domain import DomainList
from moorage_common.wire.tree import HostTree, Source

if TYPE_CHECKING:
    from moorage_agent.launch.readiness import Readiness
    from moorage_agent.moves.survey import MoveSurvey
    from moorage_agent.virt.guest_agent import GuestAgents

_STORAGE_SECONDS = 10.0


@dataclass(frozen=True)
class HostScan:
    facts: Facts
    tree: HostTree
    domains: DomainList
    incomplete: dict[Source, tuple[str, ...]]
    warnings: tuple[str, ...]
    addresses: AddressBook | None = None


class Scanner:
    def __init__(
        self,
        settings: Settings,
        state_dir: Path,
        changed: Callable[[], None] | None = None,
        *,
        remembers: bool = True,
    ) -> None:
        """With `changed`, libvirt's events call it from another thread."""
        self._settings = settings
        self._held: set[str] = set()
        self._drives = KnownDrives(state_dir) if remembers and settings.config.passthrough else None
        self._filesystem: OneAtATime[Filesystem | None] = OneAtATime("the guest storage")
        uri, timeout = settings.libvirt_uri, parse_duration(settings.config.libvirt.timeout)
        self._hypervisor = Hypervisor(uri, timeout, changed) if uri else None
        self._why_no_libvirt = settings.why_no_libvirt
        self.takes_orders = settings.takes_orders and self._has_binding()
        self._addresses: AddressWatch | None = None
        if self._hypervisor and remembers and not settings.config.witness:
            writes = changed and self.takes_orders
            self._addresses = AddressWatch(
                self._hypervisor.leases,
                settings.sysfs,
                parse_duration(settings.config.interval),
                changed,
                (lambda: _guest_agents(uri or "", timeout)) if writes else None,
            )
        self._readiness: Readiness | None = None
        self._survey: MoveSurvey | None = None
        if settings.launches and self.takes_orders:
            self._readiness = _readiness(settings, state_dir, changed)
        if self.takes_orders and settings.config.migration:
            from moorage_agent.moves import survey

            may_write = settings.launches and changed is not None
            self._survey = survey.MoveSurvey(settings, state_dir, may_write=may_write)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._addresses:
            self._addresses.stop()
        if self._hypervisor:
            self._hypervisor.close()
        if self._readiness:
            self._readiness.close()
        if self._survey:
            self._survey.close()

    @property
    def waiting_for_libvirt(self) -> bool:
        return self._hypervisor is not None and not self._hypervisor.answered

    def scan(self) -> HostScan:
        gaps = Gaps()
        storage = self._guest_storage(gaps)
        facts = read_facts(self._settings.sysfs, storage.filesystem, gaps)
        facts = self._drives.complete(facts) if self._drives else facts
        if self._hypervisor:
            domains = self._hypervisor.domains(facts, storage, gaps)
            warnings = self._hypervisor.check_capabilities(facts, gaps)
        else:
            domains, warnings = DomainList(), []
            gaps.add("domains", f"guests are unknown on this host: {self._settings.why_no_libvirt}")
        held, partial = _held_devices(domains), "domains" in gaps.by_source()
        # A guest or VF that cannot be seen just now has not gone back to the host.
        self._held = held | self._held if partial or "pci" in gaps.by_source() else held
        tree = build_tree(facts, self._settings.config, gaps, self._held, partial=partial)
        tree = structs.replace(
            tree,
            launches=self._settings.launches,
            abilities=self._settings.abilities if self.takes_orders else (),
            shut_off_disks_only=self._settings.config.count_shut_off == "disks",
            storage_ip=self._settings.config.launch.storage_ip,
        )
        if self._readiness:
            tree, more = self._readiness.review(tree, facts, listed=not self.waiting_for_libvirt)
            warnings += more
        elif self._settings.config.launch.enabled:
            tree = structs.replace(tree, cannot_build=sentences([self._why_no_libvirt])[0])
        if self._survey:
            warnings += [] if self.waiting_for_libvirt else self._survey.refresh()
            support, profiles = self._survey.known
            tree = structs.replace(tree, migration=support)
            domains = structs.replace(domains, profiles=profiles)
        addresses = None
        if self._addresses and self._hypervisor:
            addresses = self._addresses.book(self._hypervisor.nics)
        return HostScan(facts, tree, domains, gaps.by_source(), sentences(warnings), addresses)

    def _has_binding(self) -> bool:
        try:
            importlib.import_module("moorage_agent.virt.connection")
        except Unreadable as error:
            self._why_no_libvirt = str(error)
            return False
        return True

    def _guest_storage(self, gaps: Gaps) -> GuestStorage:
        config = self._settings.config.storage

        def find() -> Filesystem | None:
            path = storage_path(config, self._settings.sysfs)
            return measure(path) if path else None

        with gaps.noting("storage"):
            return GuestStorage(self._filesystem.run(find, _STORAGE_SECONDS), config.volumes)
        return GuestStorage(None, config.volumes, measured=False)


def _readiness(
    settings: Settings, state_dir: Path, changed: Callable[[], None] | None
) -> "Readiness":
    """Loaded only here: an agent that builds nothing holds no code that could write."""
    from moorage_agent.launch.readiness import Readiness

    return Readiness(settings, state_dir, changed)


def _guest_agents(uri: str, timeout: float) -> "GuestAgents":
    from moorage_agent.virt.guest_agent import GuestAgents

    return GuestAgents(uri, timeout)


def _held_devices(listing: DomainList) -> set[str]:
    definitions = (
        each for domain in listing.domains for each in (domain, domain.next_boot) if each
    )
    return {device for each in definitions for device in (*each.pci_devices, *each.mdevs)}


def scan_once(settings: Settings) -> HostScan:
    with Scanner(settings, default_state_dir() / "agent", remembers=False) as scanner:
        return scanner.scan()
