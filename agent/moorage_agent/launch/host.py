"""What the builds and tasks on one host share."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from xml.etree.ElementTree import fromstring

import structlog
from msgspec import structs

from moorage_agent.discovery.cpu import read_cpus
from moorage_agent.discovery.facts import read_facts
from moorage_agent.discovery.numa import read_nodes
from moorage_agent.gaps import Gaps
from moorage_agent.identity import boot_id
from moorage_agent.launch.claim import make_claim
from moorage_agent.launch.disk_users import DiskUsers
from moorage_agent.launch.downloads import RelayClient
from moorage_agent.launch.firmware import mmio_window
from moorage_agent.launch.in_use import read_holdings
from moorage_agent.launch.platform import Platform, choose_platform
from moorage_agent.launch.power import GuestPower
from moorage_agent.launch.records import AttemptRecord, AttemptRecords, Claim, make_directory
from moorage_agent.launch.storage import IMAGES, ImageCache, files_around, files_below
from moorage_agent.settings import Settings
from moorage_agent.tasks.records import TaskRecords
from moorage_agent.tree.build import build_tree
from moorage_agent.virt import marks
from moorage_agent.virt.control import FoundDomain, VirtError
from moorage_agent.virt.domain_xml import HostContext
from moorage_agent.virt.migration import Migrations
from moorage_common.durations import parse_duration
from moorage_common.exclusive import is_exclusive
from moorage_common.wire.builds import GuestSpec

log = structlog.get_logger()


class BuildHost:
    def __init__(
        self,
        settings: Settings,
        directory: Path,
        records: AttemptRecords,
        rescan: Callable[[], None],
        relay: RelayClient | None = None,
    ) -> None:
        config = settings.config
        self.settings = settings
        self.records = records
        self.rescan = rescan
        self.guests = directory / "guests"
        self.images = ImageCache(directory / IMAGES, config.launch, relay)
        self.shares = config.launch.shares
        timeout = parse_duration(config.libvirt.timeout)
        self.control = Migrations(settings.libvirt_uri or "", timeout)
        self.sending: dict[str, Future[int | None]] = {}
        """The calls that migrate a guest, by instance."""
        self.tasks = TaskRecords(make_directory(records.directory, "tasks"), records.changed)
        self.power = GuestPower(records, self.control, boot_id(settings.sysfs))
        self.slots = threading.Semaphore(config.launch.parallel_builds)
        self.claiming = threading.Lock()

    def platform(self) -> Platform:
        """Asked for each build, since KVM can come and go with its kernel module."""
        return choose_platform(self.control.capabilities(), self.settings.config.launch.virt_type)

    def evict_images(self) -> None:
        try:
            if cached := self.images.files():
                users = DiskUsers(self.control)
                users.add_domains(self.control.descriptions())
                # The launch directory may be shared, so other hosts' guests count too.
                for file in files_below(self.guests):
                    users.add_overlay(file, must=True)
                for file in files_around(self.guests):
                    users.add_overlay(file, must=False)
                if users.doubt:
                    raise OSError(users.doubt)
                # By name as well, since those hosts may mount it at another path.
                used = {Path(each).name for each in users.paths}
                self.images.evict(used | {each.name for each in cached if users.of(str(each))})
        except (VirtError, OSError) as error:
            log.warning("cannot tell which cached images are unused", error=str(error))

    def cpus_by_node(self) -> dict[int, frozenset[int]]:
        sysfs, gaps = self.settings.sysfs, Gaps()
        nodes = read_nodes(sysfs, read_cpus(sysfs, gaps).online, gaps)
        return {node.id: node.cpus for node in nodes or () if node.cpus}

    def may_change(self, domain: FoundDomain) -> bool:
        return self.settings.launches and marks.is_ours(fromstring(domain.xml))

    def may_power(self, domain: FoundDomain) -> bool:
        return self.settings.config.adopted.power or self.may_change(domain)

    def claim(self, record: AttemptRecord, guest: GuestSpec) -> AttemptRecord:
        """Pick the guest's hardware, afresh, and record it before another build can look."""
        with self.claiming:
            return self.records.put(structs.replace(record, claim=self._pick(record, guest)))

    def claim_next(self, record: AttemptRecord, guest: GuestSpec) -> None:
        """Likewise for a resize. What the guest has now counts as free."""
        with self.claiming:
            claim = self._pick(record, guest)
            had = {(e.parent, e.uuid): e for e in (record.claim.slices if record.claim else ())}
            slices = tuple(had.get((each.parent, each.uuid), each) for each in claim.slices)
            claim = structs.replace(claim, slices=slices)
            self.records.put(structs.replace(record, next_claim=claim))

    def _pick(self, record: AttemptRecord, guest: GuestSpec) -> Claim:
        # Records first: a build that turns active meanwhile is then among the domains.
        others = [each for each in self.records.all() if each.attempt != record.attempt]
        gaps = Gaps()
        facts = read_facts(self.settings.sysfs, None, gaps)
        definitions = self.control.definitions() if _needs_its_own(guest) else ()
        theirs = (each for each in definitions if each[0] != record.instance)
        holdings = read_holdings(theirs, others, HostContext.of(facts), self.control.network)
        tree = build_tree(facts, self.settings.config, gaps, holdings.devices)
        claim = make_claim(record.attempt, guest, tree, facts, holdings)
        return structs.replace(claim, mmio_window=mmio_window(self.settings.sysfs, claim))


def _needs_its_own(guest: GuestSpec) -> bool:
    """Otherwise no other domain can be in its way, and reading them all would slow every build."""
    return any(is_exclusive(name) for held in guest.allocations.values() for name in held)
