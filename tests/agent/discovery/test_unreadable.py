"""Unknown is not empty, and one bad file costs only what depends on it."""

import os
import random

import pytest

from tests.agent.harness import hardware_gaps, provider, scan, totals
from tests.support.sysfs import CPUS, NODES, PCI

NODE = {"VCPU": 4, "MEMORY_MB": 8192}


def test_a_machine_without_pci_numa_or_disks_is_complete(bare):
    bare.cpus(range(2))
    bare.write("proc/meminfo", "MemTotal: 4194304 kB\nHugePages_Total: 8\nHugepagesize: 2048 kB")
    found = scan(bare)
    assert hardware_gaps(found) == set()
    assert totals(found)["numa0"] == {"VCPU": 2, "MEMORY_MB": 4080, "CUSTOM_HUGEPAGES_2M": 8}


def test_a_container_without_sys_still_counts_its_cpus_and_memory(bare):
    bare.write("proc/meminfo", "MemTotal: 1048576 kB")
    found = scan(bare)
    assert totals(found)["numa0"] == {"VCPU": 1, "MEMORY_MB": 1024}
    assert hardware_gaps(found) == {"pci"}


@pytest.mark.parametrize("spoil", ["remove", "make_unreadable"])
def test_an_unknown_node_list_offers_nothing_and_moves_nothing(host, spoil):
    host.nic("0000:41:00.0", vfs=2, node=1)
    getattr(host, spoil)(NODES)
    found = scan(host)
    assert hardware_gaps(found) == {"cpu", "memory"}
    assert found.tree.layout == "numa"
    assert totals(found) == {"root": {}, "numa1": {}, "pf-0000:41:00.0": {"SRIOV_NET_VF": 2}}
    assert provider(found, "pf-0000:41:00.0").parent == "numa1"


def test_the_cpus_of_an_unreadable_node_do_not_move_to_the_root(host):
    host.write(f"{NODES}/node0/cpulist", "0-x")
    found = scan(host)
    assert totals(found) == {"root": {}, "numa0": {}, "numa1": NODE}
    assert "node0/cpulist" in found.incomplete["cpu"][0]


def test_unreadable_memory_is_never_a_partial_sum(host):
    host.make_unreadable(f"{NODES}/node1/meminfo")
    assert totals(scan(host)) == {"root": {}, "numa0": NODE, "numa1": {"VCPU": 4}}
    flat = scan(host, 'layout = "flat"')
    assert (totals(flat), hardware_gaps(flat)) == ({"root": {"VCPU": 8}}, {"memory"})


def test_cpus_are_counted_when_no_memory_can_be_read(bare):
    bare.node(0, cpus=range(4)).node(1)
    for node in (0, 1):
        bare.remove(f"{NODES}/node{node}/meminfo")
    found = scan(bare)
    assert totals(found) == {"root": {}, "numa0": {"VCPU": 4}, "numa1": {}}
    assert (hardware_gaps(found), found.tree.notes) == ({"memory"}, ())


def test_an_old_kernel_leaves_the_online_file_of_its_boot_cpu_empty(host):
    host.remove(f"{CPUS}/online")
    host.write(f"{CPUS}/cpu0/online", "")
    host.write(f"{CPUS}/cpu1/online", 0)
    assert totals(scan(host))["numa0"]["VCPU"] == 3


def test_an_unreadable_device_leaves_the_others(host):
    host.gpu("0000:08:00.0")
    host.gpu("0000:09:00.0")
    host.write(f"{PCI}/0000:08:00.0/numa_node", "")
    found = scan(host)
    assert [key for key in totals(found) if "gpu" in key] == ["gpu-0000:09:00.0"]
    assert hardware_gaps(found) == {"pci"}


def test_an_unreadable_vf_still_counts_but_a_half_enabled_pf_waits(host):
    vfs = host.nic("0000:41:00.0", vfs=3)
    host.remove(f"{PCI}/{vfs[0]}/vendor")
    assert totals(scan(host))["pf-0000:41:00.0"] == {"SRIOV_NET_VF": 3}
    host.write(f"{PCI}/0000:41:00.0/sriov_numvfs", 8)
    assert "pf-0000:41:00.0" not in totals(scan(host))


def test_a_hidden_pci_bus_is_not_an_empty_one(host):
    host.gpu("0000:08:00.0")
    host.remove("sys/bus")
    assert hardware_gaps(scan(host)) == {"pci"}


def test_a_fifo_does_not_hang_the_scan(host):
    host.remove(f"{CPUS}/online")
    os.mkfifo(host.root / CPUS / "online")
    assert "cpu" in hardware_gaps(scan(host))


def test_whichever_file_is_spoilt_the_report_is_valid_and_nothing_vanishes_unsaid(host):
    host.node(0, cpus=range(4), hugepages={2048: 16})
    host.nic("0000:41:00.0", vfs=1, node=0)
    host.gpu("0000:08:00.0", node=1)
    host.mdev_type("0000:08:00.0", "nvidia-1", 3)
    host.mdev("0000:08:00.0", "nvidia-1", "11111111-1111-4111-8111-111111111111")
    host.disk("sda")
    files = sorted(path for path in host.root.rglob("*") if path.is_file())
    whole, chance = scan(host), random.Random(7)
    for file in files:
        content = file.read_bytes()
        file.write_bytes(chance.choice([b"\xff\xfe\0junk", b"-7x", b"9" * 5000]))
        found = scan(host)
        file.write_bytes(content)
        for key, held in totals(whole).items():
            for name, total in held.items():
                source = provider(whole, key).inventories[name].source
                now = totals(found).get(key, {}).get(name)
                assert now == total or (now is None and source in found.incomplete), file
