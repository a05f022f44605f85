"""One emulated hypervisor for the whole suite, with the real agent inside."""

import time

import pytest

from tests.support.guest_machine import HOST_ADDRESS, NICS, NVME, GuestMachine
from tests.support.server import BIN, Server
from tests.support.waiting import until

HOST = "emulated"
PATIENCE = 900

_DEVICES = f"""
/lib/systemd/systemd-udevd --daemon
modprobe -a igb igbvf nvme vfio-pci vfio_iommu_type1
echo 0 > /sys/bus/pci/devices/{NVME}/sriov_drivers_autoprobe
for link in /sys/bus/pci/drivers/igb/*/net/*; do
    [ ! -e "$link" ] || busybox ifconfig "$(basename "$link")" up
done
mkdir -p /var/lib/libvirt/images
mount -t tmpfs -o size=4G images /var/lib/libvirt/images
"""
# The timer is far longer than the suite, so that only events can explain a rescan.
_CONFIG = f"""
interval = "1d"
[cpu]
dedicated = "2-3"
[[nic]]
match = "{NICS[1]}"
physnet = "data"
[[passthrough]]
match = {[f"{NVME[:-1]}{n}" for n in range(1, 5)]}
resource_class = "CUSTOM_NVME_VF"
"""


class Hypervisor:
    def __init__(self, machine, server):
        self.machine = machine
        self.server = server

    def configure(self, more):
        (self.machine.directory / "agent.toml").write_text(_CONFIG + more)

    def start_agent(self):
        self.log = self.machine.start(
            "agent",
            "echo $$ > /run/agent.pid; export MOORAGE_TOKEN=admin MOORAGE_ALLOW_PLAIN_HTTP=1; "
            f"exec {BIN}/moorage-agent run --name {HOST} --state-dir /run/agent "
            f"--config {self.machine.directory}/agent.toml "
            f"--url http://{HOST_ADDRESS}:{self.server.port}",
        )

    def total(self, key, resource_class):
        """In the ledger."""
        http = self.server.http
        found = http.get("/resource_providers", params={"name": f"{HOST}-{key}"}).json()
        for provider in found["resource_providers"]:
            held = http.get(f"/resource_providers/{provider['uuid']}/inventories").json()
            return held.get("inventories", {}).get(resource_class, {}).get("total", 0)
        return 0

    def wait_for_total(self, key, resource_class, total):
        def reached():
            time.sleep(1)  # The emulator needs the processor more than we do.
            return self.total(key, resource_class) == total

        until(reached, f"{total} {resource_class} on {key}", PATIENCE)

    def set_vfs(self, address, number):
        """The kernel changes their number only by way of 0."""
        path = f"/sys/bus/pci/devices/{address}/sriov_numvfs"
        self.machine.run(f"echo 0 > {path}; echo {number} > {path}")


@pytest.fixture(scope="session")
def hypervisor(tmp_path_factory):
    directory = tmp_path_factory.mktemp("guest")
    with (
        Server(directory / "reconciler") as server,
        GuestMachine(directory / "machine", ports=[server.port]) as machine,
    ):
        machine.run(_DEVICES)
        found = Hypervisor(machine, server)
        # Without libvirt at first: its events, or waiting for it, would also cause scans.
        found.configure("[libvirt]\nenabled = false")
        found.start_agent()
        try:
            found.wait_for_total("numa1", "PCPU", 2)
            yield found
        finally:
            print(found.log.read_text())
