"""The truth: hypervisors, their guests, and the links that their reports travel over."""

from dataclasses import dataclass, field

from msgspec.structs import replace

from moorage_common.wire.domain import Domain
from tests.support.agents import SimAgent, gpu, host_tree, nic

PF, GPU = "0000:41:00.0", "0000:08:00.0"
DEDICATED, CORE = (0, 1, 6, 7), (6, 7)
PAGES = "CUSTOM_HUGEPAGES_2M"
INTERVAL, LONG_INTERVAL = 60.0, 3600.0

# What the agent makes of the hardware, and of a domain, while it cannot read a source.
UNREAD_HARDWARE = {
    "cpu": {"offline": (0, 1, 2, 3)},
    "memory": {"hugepages": 0},
    "pci": {"devices": ()},
    "storage": {"disk_gb": 0},
}
MISREAD = {
    "memory": lambda d: replace(d, memory=tuple(map(_in_guessed_pages, d.memory))),
    "pci": lambda d: replace(d, pci_devices=()),
    "storage": lambda d: replace(d, disk_gb=0),
    "disks": lambda d: replace(d, disk_gb=None),
    "uncounted": lambda d: replace(d, pci_devices=(), uncounted=("a QEMU argument",)),
}


def _in_guessed_pages(memory):
    return replace(memory, page_size_kib=memory.page_size_kib and 1024**2)


class Machine:
    def __init__(self, name, rng, pool=None, interval=INTERVAL):
        self.name, self.pool = name, pool
        self.agent = SimAgent(name)
        self.defined = {}
        self.link = "up"
        self.libvirt = "up"
        """Or `down`; `empty`, having started without its definitions; or `another`."""
        self.unread = None
        self.in_flight = []
        self.drift = rng.uniform(0.6, 1.4)  # Its clock runs fast or slow.
        self.agent.interval, self.next_scan = interval, 0.0
        self.change_hardware(rng)
        self.forget()
        self.known = {}
        """As much of its domains as any reconciler has been told."""

    @property
    def is_astray(self):
        return self.libvirt in ("empty", "another")

    def forget(self):
        """Of its newest scan that the reconciler has accepted: the step, and if it was whole."""
        self.told_step, self.told_all, self.heard_at = -1, False, None
        self.told_interval, self.told_in_part = 0.0, False
        self.told = {}
        """The domains as they were at the last scan that listed them."""

    def change_hardware(self, rng):
        self.hardware = {
            "layout": rng.choice(["numa", "numa", "flat"]),
            "offline": rng.choice([(), (), (5,), (3, 4, 5)]),
            "devices": (nic(PF, vfs=rng.choice([2, 4])), gpu(GPU, node=1)),
        }
        self._trees = {}

    def tree(self, unread=None):
        if unread not in self._trees:
            usual = {"cpus": 6, "dedicated": DEDICATED, "hugepages": 2048, "pool": self.pool}
            tree = host_tree(**usual | self.hardware | UNREAD_HARDWARE.get(unread, {}))
            providers = [
                replace(each, cores=(CORE,)) if CORE[0] in each.dedicated_cpus else each
                for each in tree.providers
            ]
            self._trees[unread] = replace(tree, providers=tuple(providers))
        return self._trees[unread]

    def scan(self):
        """The report, and the domains that it was made from."""
        agent, listed = self.agent, dict(self.defined) if self.libvirt == "up" else {}
        misread = MISREAD.get(self.unread, lambda each: each)
        agent.tree = self.tree(self.unread)
        agent.domains = {uuid: misread(each) for uuid, each in listed.items()}
        agent.libvirt = {"down": None, "another": "session"}.get(self.libvirt, "system")
        gaps = {self.unread, "domains" if self.libvirt == "down" else None} - {None, "uncounted"}
        agent.incomplete = dict.fromkeys(sorted(gaps), ("it does not answer",))
        return agent.scan(), listed

    def hear(self, scan, listed):
        """The reconciler has accepted this scan."""
        report, self.told_interval = scan.report, scan.interval
        self.told_all = "domains" not in report.incomplete
        uncounted = any(each.uncounted for each in report.domains.domains)
        self.told_in_part = bool(report.incomplete) or uncounted
        if self.told_all:
            # What a domain was known to hold stays known while the source for it is unread.
            kept = self.known if self.told and report.incomplete.keys() & {"pci", "memory"} else {}
            same = {uuid: each for uuid, each in kept.items() if each == listed.get(uuid)}
            self.told, self.known = listed, {d.uuid: d for d in report.domains.domains} | same


def needs_of(domain):
    (memory,) = domain.memory
    amounts = {
        "PCPU" if domain.pinning else "VCPU": domain.vcpus,
        "MEMORY_MB": 0 if memory.page_size_kib else memory.size_mb,
        PAGES: memory.size_mb // 2 if memory.page_size_kib == 2048 else 0,
        "DISK_GB": domain.disk_gb,
        "SRIOV_NET_VF": len(set(domain.pci_devices) - {GPU}),
        "PGPU": domain.pci_devices.count(GPU),
    }
    return {name: amount for name, amount in amounts.items() if amount}


@dataclass(eq=False)
class Guest:
    domain: Domain
    home: Machine
    alive: bool = True
    """From its claim or its start, whichever is first, until it is undefined."""
    has_run_on: set = field(default_factory=set)
    changed_step: int = 0
    busy: bool = False
    """It is about to start, move or be resized."""
    vouched: bool = False
    """Its claim came through the API, and the guest has done nothing since but follow it."""
    signed_off: bool = False
    """Its claim was released through the API after it died."""
    project: str | None = None
    """Of the claims that came through the API."""

    @property
    def uuid(self):
        return self.domain.uuid

    @property
    def needs(self):
        return needs_of(self.domain)
