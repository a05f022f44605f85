import json

import pytest

from moorage_agent.discovery.sysfs import Sysfs
from moorage_agent.snapshot import write_snapshot
from moorage_common.wire.tree import hugepage_class
from tests.agent.harness import hardware_gaps, provider, scan, totals
from tests.support.captures import HOSTS, needs_captures, unpack

pytestmark = needs_captures

EXPECTED = json.loads((HOSTS / "expected.json").read_text()) if HOSTS.is_dir() else {}
GAPS = {"epyc-8-nodes": {"memory"}, "power9-gpu-memory": {"pci"}, "xeon-a2-vgpu": {"capabilities"}}
TRAITS = {
    "arm-128": {"HW_ARCH_AARCH64", "HW_CPU_AARCH64_ASIMDDP"},
    "epyc-8-nodes": {"HW_CPU_X86_AMD_SVM", "HW_CPU_X86_SHA", "CUSTOM_NUMA_TOPOLOGY_8_NODES"},
    "power9-gpu-memory": {"HW_ARCH_PPC64LE", "HW_CPU_PPC64LE_POWER9"},
    "xeon-a2-vgpu": {"HW_ARCH_X86_64", "STORAGE_DISK_SSD", "STORAGE_DISK_HDD"},
    "xeon-aspeed-disks": {"STORAGE_DISK_SSD", "STORAGE_DISK_HDD"},
}


@pytest.mark.parametrize("name", EXPECTED)
def test_a_capture_gives_the_expected_values_and_so_does_its_snapshot(name, tmp_path):
    expected, root = EXPECTED[name], unpack(name, tmp_path / "capture")
    found = scan(root)

    assert hardware_gaps(found) == GAPS.get(name, set())
    assert sum(each.get("VCPU", 0) for each in totals(found).values()) == expected["online_cpus"]
    assert found.facts.cpus.cores == expected["cores"]
    traits = set(provider(found, "root").traits)
    assert ("HW_CPU_HYPERTHREADING" in traits) == (expected["cores"] < expected["online_cpus"])
    assert traits >= TRAITS.get(name, set())
    check_nodes(found, expected["numa_nodes"])
    check_devices(found, expected)

    write_snapshot(Sysfs(root), tmp_path / "snapshot.tar.gz")
    again = scan(unpack(tmp_path / "snapshot.tar.gz", tmp_path / "again"))
    assert (again.tree, again.facts.mdevs) == (found.tree, found.facts.mdevs)


def check_nodes(found, nodes):
    if not any(node["cpus"] and node["memory_kib"] != 0 for node in nodes.values()):
        memory = sum(node["memory_kib"] // 1024 for node in nodes.values())
        assert (found.tree.layout, totals(found)["root"]["MEMORY_MB"]) == ("flat", memory)
        return
    for number, node in nodes.items():
        held = totals(found)[f"numa{number}"]
        assert held.get("VCPU", 0) == node["cpus"]
        if node["memory_kib"] is not None:
            pools = {int(size): pages for size, pages in (node["hugepages"] or {}).items()}
            ordinary = node["memory_kib"] - sum(size * pages for size, pages in pools.items())
            assert held.get("MEMORY_MB") == (ordinary // 1024 if node["cpus"] else None)
            assert {size: held.get(hugepage_class(size), 0) for size in pools} == pools


def check_devices(found, expected):
    def parent(device):
        return "root" if device["numa_node"] is None else f"numa{device['numa_node']}"

    gpus = {p.address: (p.hardware, p.parent) for p in found.tree.providers if p.kind == "gpu"}
    assert gpus == {
        gpu["address"]: (f"{gpu['vendor']}:{gpu['device']}", parent(gpu))
        for gpu in expected["gpus"] or ()
    }
    nics = {p.address: (len(p.functions), p.parent) for p in found.tree.providers if p.kind == "pf"}
    assert nics == {
        pf["address"]: (pf["num_vfs"], parent(pf))
        for pf in expected["sriov_pfs"] or ()
        if pf["class"] == "0200"
    }
    assert [vars(mdev) for mdev in found.facts.mdevs] == (expected["mdevs"] or [])


def test_the_a2_has_room_for_four_vgpus_although_it_has_sixteen_vfs(tmp_path):
    found = scan(unpack("xeon-a2-vgpu", tmp_path))
    assert totals(found)["gpu-0000:08:00.0"] == {"VGPU": 4}
    assert len(provider(found, "gpu-0000:08:00.0").mdevs) == 3
