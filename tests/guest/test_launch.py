"""A guest with a VF, dedicated CPUs and hugepages, launched inside the emulated hypervisor."""

import re
from xml.etree.ElementTree import fromstring

import pytest

from tests.guest.conftest import PATIENCE
from tests.support.guest_machine import NICS, NVME
from tests.support.tenant import INSTANCES, Tenant
from tests.support.waiting import until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]

_LIBVIRTD = """
id libvirt-qemu || echo libvirt-qemu:x:64055:64055::/:/bin/false >> /etc/passwd
getent group libvirt-qemu || echo libvirt-qemu:x:64055: >> /etc/group
mkdir -p /etc/libvirt /var/log/libvirt
mount -t tmpfs none /etc/libvirt
# libvirt starts each emulator that it finds, to ask what it can do.
rm -f /usr/bin/qemu-system-i386 /usr/bin/kvm
echo 'auth_unix_rw = "none"\nauth_unix_ro = "none"' > /etc/libvirt/libvirtd.conf
cat > /etc/libvirt/qemu.conf <<END
user = "root"
group = "root"
security_driver = "none"
remember_owner = 0
cgroup_controllers = []
namespaces = []
stdio_handler = "file"
END
libvirtd --daemon
virsh capabilities > /dev/null
"""
_QEMU = "/proc/$(cat /run/libvirt/qemu/*-*.pid)"
_THREADS = f"""
for task in {_QEMU}/task/*; do
    echo "$(cat $task/comm) $(grep Cpus_allowed_list $task/status)"
done
"""


def test_a_guest_gets_its_vf_cpus_and_pages_and_gives_them_back(hypervisor):
    machine, tenant = hypervisor.machine, Tenant(hypervisor.server, PATIENCE)
    specs = {"hw:cpu_policy": "dedicated", "hw:mem_page_size": "2MB"}
    if machine.has_igb:
        card, key, resource_class, networks = NICS[1], "pf", "SRIOV_NET_VF", ["fast"]
        tenant.add("networks", name="fast", kind="sriov", source="data")
    else:
        card, key, resource_class, networks = NVME, "pci", "CUSTOM_NVME_VF", []
        specs["resources:CUSTOM_NVME_VF"] = "1"
    tenant.add("networks", name="lan", kind="bridge", source="br0", waitForPlug=True)
    machine.run("modprobe -a bridge tun; ip link add br0 type bridge; ip link set br0 up")
    hypervisor.set_vfs(card, 2)
    hypervisor.wait_for_total(f"{key}-{card}", resource_class, 2)
    machine.run(_LIBVIRTD, seconds=PATIENCE)
    hypervisor.configure('[libvirt]\ntimeout = "10m"\n[launch]\nenabled = true')
    machine.run("kill -HUP $(cat /run/agent.pid)")
    tenant.wait_until_launching(hypervisor.log)

    tenant.add("flavors", name="pinned", vcpus=2, ramMb=64, diskGb=1, extraSpecs=specs)
    instance = tenant.create(flavor="pinned", networks=[*networks, "lan"])

    def waits_paused():
        assert tenant.show(instance)["status"] == "BUILD", tenant.events(instance)
        return "paused (user)" in machine.run(
            f"sleep 10; virsh domstate --reason {instance} || true"
        )

    until(waits_paused, "the guest to wait for its network", PATIENCE)
    tenant.post(f"{INSTANCES}/{instance}/events", event="network-vif-plugged")
    tenant.wait_for(instance, "ACTIVE")

    domain = fromstring(machine.run(f"virsh dumpxml {instance}"))
    (address,) = domain.iterfind("devices/*[@managed='yes']/source/address")
    vf = "0000:{}:{}.{}".format(*(address.get(part)[2:] for part in ("bus", "slot", "function")))
    device = f"/sys/bus/pci/devices/{vf}"
    assert machine.run(f"readlink {device}/physfn").strip().endswith(card)
    assert machine.run(f"readlink {device}/driver").strip().endswith("vfio-pci")
    assert "/dev/vfio/" in machine.run(f"ls -l {_QEMU}/fd")
    if networks:
        mac = tenant.show(instance)["macs"][0]
        assert mac in machine.run(f"ip link show $(ls /sys/bus/pci/devices/{card}/net)")
    assert machine.run("ls /sys/class/net/br0/brif").startswith("vnet")

    pinned = re.findall(r"CPU (\d)/TCG Cpus_allowed_list:\s*(\S+)", machine.run(_THREADS))
    assert sorted(pinned) == [("0", "2"), ("1", "3")]
    free = "cat /sys/devices/system/node/node?/hugepages/hugepages-2048kB/free_hugepages"
    assert machine.run(free).split() == ["32", "32"]
    assert tenant.drift(instance) == []

    tenant.delete(instance)
    assert machine.run("virsh list --all --uuid; ls /var/lib/libvirt/images/*/guests").strip() == ""
    assert "vfio-pci" not in machine.run(f"readlink {device}/driver || true")
    assert machine.run(free).split() == ["32", "64"]
