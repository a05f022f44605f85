"""The truth: hypervisors, their guests, and the links that their reports travel over."""

from dataclasses import dataclass, field

from moorage_common.wire.domain import Domain
from tests.support.agents import SimAgent, host_tree, nic

PF = "0000:41:00.0"
INTERVAL = 60.0


class Machine:
    def __init__(self, name, rng):
        self.name = name
        self.agent = SimAgent(name, interval=INTERVAL)
        self.defined = {}
        self.link = "up"
        self.libvirt_up = True
        self.in_flight = []
        self.period = INTERVAL * rng.uniform(0.6, 1.4)  # Its clock runs fast or slow.
        self.next_scan = 0.0
        self.change_hardware(rng)
        self.forget()

    def forget(self):
        """Of its newest scan that the reconciler has accepted: the step, and if it was whole."""
        self.told_step, self.told_all, self.heard_at = -1, False, None

    def change_hardware(self, rng):
        self.agent.tree = host_tree(
            rng.choice(["numa", "numa", "flat"]),
            cpus=6,
            offline=rng.choice([(), (), (5,), (3, 4, 5)]),
            devices=[nic(PF, vfs=rng.choice([2, 4]))],
        )

    def scan(self):
        self.agent.domains = dict(self.defined) if self.libvirt_up else {}
        self.agent.incomplete = {} if self.libvirt_up else {"domains": ("libvirt is down",)}
        return self.agent.scan()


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

    @property
    def uuid(self):
        return self.domain.uuid

    @property
    def needs(self):
        amounts = {
            "VCPU": self.domain.vcpus,
            "MEMORY_MB": self.domain.memory[0].size_mb,
            "DISK_GB": self.domain.disk_gb,
            "SRIOV_NET_VF": len(self.domain.pci_devices),
        }
        return {name: amount for name, amount in amounts.items() if amount}
