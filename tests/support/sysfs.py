"""Small made-up machines. The demo's builder makes them."""

from moorage_agent.demo.sysfs import CPUS, NODES, PCI, FakeHost

__all__ = ["CPUS", "NODES", "PCI", "FakeHost"]
