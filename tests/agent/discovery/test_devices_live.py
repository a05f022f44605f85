"""The parts that a capture cannot show: ethtool, device events and the disks behind a path."""

import threading
from types import SimpleNamespace

import pytest
import pyudev

from moorage_agent.discovery.net import active_features
from moorage_agent.discovery.storage import disks_behind
from moorage_agent.discovery.sysfs import Sysfs
from moorage_agent.discovery.udev import watch_devices
from moorage_agent.gaps import Unreadable
from tests.support.waiting import until


def test_the_kernel_names_the_features_of_the_loopback_interface():
    features = active_features("lo")
    assert {"loopback", "tx-scatter-gather"} <= features
    assert "rx-lro" not in features
    with pytest.raises(Unreadable, match="no-such-nic"):
        active_features("no-such-nic")


def test_lvm_on_a_partition_leads_to_its_disk(host):
    host.disk("sdb")
    host.write("sys/devices/platform/block/sdb/sdb1/partition", 1)
    host.link("sys/devices/virtual/block/dm-0/slaves/sdb1", "sys/devices/platform/block/sdb/sdb1")
    (disk,) = disks_behind(Sysfs(host.root), "sys/devices/virtual/block/dm-0")
    assert (host.root / disk).resolve().name == "sdb"


def test_hardware_events_and_overflows_count_but_guests_taps_do_not(monkeypatch):
    events = [
        SimpleNamespace(subsystem="net", device_path="/devices/virtual/net/vnet3"),
        SimpleNamespace(subsystem="pci", device_path="/devices/pci0000:40/0000:41:10.0"),
        SimpleNamespace(subsystem="input", device_path="/devices/platform/input3"),
        SimpleNamespace(subsystem="cpu", device_path="/devices/system/cpu/cpu3"),
        OSError("No buffer space available"),
    ]
    drained, changes = threading.Event(), []

    def poll():
        if not events:
            drained.set()
            threading.Event().wait()
        if isinstance(event := events.pop(0), OSError):
            raise event
        return event

    monitor = SimpleNamespace(start=lambda: None, poll=poll)
    monkeypatch.setattr(pyudev, "Context", lambda: None)
    monkeypatch.setattr(pyudev.Monitor, "from_netlink", lambda *_, **__: monitor)
    watch_devices(lambda: changes.append(1))
    until(drained.is_set)
    assert len(changes) == 3
