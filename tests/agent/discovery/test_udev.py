"""Events from the real kernel, which relays what root sends within a private network namespace."""

import subprocess
import sys

import pytest

IN_PRIVATE = ["unshare", "--user", "--map-root-user", "--net"]

LISTENER = r"""
import queue, socket, struct
from moorage_agent.discovery import udev

events = queue.Queue()
udev.watch_devices(lambda: events.put("changed"))
kernel = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, 15)  # NETLINK_KOBJECT_UEVENT

def announce(action, path, subsystem):
    text = f"{action}@{path}\0ACTION={action}\0DEVPATH={path}\0SUBSYSTEM={subsystem}\0".encode()
    kernel.sendto(struct.pack("IHHII", 16 + len(text), 16, 1, 0, 0) + text, (0, 0))

announce("add", "/devices/virtual/net/vnet7", "net")
announce("change", "/devices/virtual/block/loop3", "block")
announce("remove", "/devices/pci0000:40/0000:41:10.0", "pci")
announce("offline", "/devices/system/cpu/cpu3", "cpu")
print(events.get(timeout=60), events.get(timeout=60))
try:
    print(events.get(timeout=0.5))
except queue.Empty:
    print("quiet")
"""


def test_hardware_wakes_the_agent_and_a_guests_own_devices_do_not():
    if subprocess.run([*IN_PRIVATE, "true"], capture_output=True).returncode:
        pytest.skip("needs user namespaces")
    output = subprocess.check_output([*IN_PRIVATE, sys.executable, "-c", LISTENER], text=True)
    assert output.split() == ["changed", "changed", "quiet"]
