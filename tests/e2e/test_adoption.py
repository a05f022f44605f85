"""Domains that others wrote, through libvirt, the agent and the reconciler, onto a machine."""

import json
import os
import pty
import subprocess
from xml.etree import ElementTree

import pytest

from tests.support.captures import HOSTS, needs_captures, unpack
from tests.support.server import BIN, Server, run
from tests.support.sysfs import NODES, FakeHost

pytest.importorskip("libvirt", reason="needs moorage[libvirt]")

GPU, AUDIO = "0000:08:00.0", "0000:08:00.1"


@pytest.fixture
def server(tmp_path):
    with Server(tmp_path) as running:
        yield running


def report(server, root, *domains, must_apply=True):
    """The test driver takes any domain whose type is `test`."""
    node = ElementTree.Element("node")
    for number, xml in enumerate(domains):
        domain = ElementTree.fromstring(xml)
        domain.set("type", "test")
        domain.find("name").text = f"guest{number}"
        for identity in (domain.find("uuid"), *domain.iterfind("sysinfo/*/entry[@name='uuid']")):
            identity.text = guest(number)
        node.append(domain)
    file = server.directory / "node.xml"
    ElementTree.ElementTree(node).write(file)
    options = ["--root", root, "--name", "h", "--libvirt-uri", f"test://{file}"]
    options += ["--state-dir", server.directory / "agent"]
    done = run("moorage-agent", "run", "--once", *options, env=server.env)
    assert done.returncode == 0 or not must_apply, done.stderr


def guest(number):
    return f"00000000-0000-4000-8000-{number:012}"


def adopt(server, count):
    """What each guest holds after a heal, by provider name, and what the heal left as drift."""
    server.moorage("heal", "--apply")
    providers = server.http.get("/resource_providers").json()["resource_providers"]
    names = {each["uuid"]: each["name"] for each in providers}
    answers = (server.http.get(f"/allocations/{guest(n)}").json() for n in range(count))
    held = [{names[p]: row["resources"] for p, row in a["allocations"].items()} for a in answers]
    left = json.loads(server.moorage("heal", "--json").stdout)["findings"]
    return held, [each["reason"] for each in left if each["consumer"]]


def summed(held):
    names = {name for row in held.values() for name in row}
    return {name: sum(row.get(name, 0) for row in held.values()) for name in names}


def holding(*addresses):
    hostdevs = "".join(
        f"""<hostdev mode='subsystem' type='pci'><source>
        <address bus='0x{each[5:7]}' slot='0x{each[8:10]}' function='{each[-1]}'/>
        </source></hostdev>"""
        for each in addresses
    )
    return f"""<domain><name/><uuid/><memory>65536</memory><os><type>hvm</type></os>
        <devices>{hostdevs}</devices></domain>"""


@pytest.mark.parametrize("functions", [[AUDIO], [GPU, AUDIO]])
def test_any_part_of_an_iommu_group_takes_its_gpu_once(server, tmp_path, functions):
    host = FakeHost(tmp_path / "host").two_nodes()
    host.gpu(GPU, node=1, group=3)
    host.device(AUDIO, "10de:1aef", "0403", node=1, group=3)
    report(server, host, holding(*functions))
    held = {f"h-gpu-{GPU}": {"PGPU": 1}, "h-numa1": {"VCPU": 1, "MEMORY_MB": 64}}
    assert adopt(server, 1) == ([held], [])


@needs_captures
def test_the_guest_of_a_captured_machine(server, tmp_path):
    xml = (HOSTS / "libvirt/qemu-domain-live.xml").read_text()
    report(server, unpack("qemu-sriov-after", tmp_path / "host"), xml)
    (held,), left = adopt(server, 1)
    assert held == {
        "h-numa1": {"VCPU": 1, "CUSTOM_HUGEPAGES_2M": 32},
        "h-pf-0000:81:00.0": {"SRIOV_NET_VF": 2},
    }
    (reason,) = left
    assert "11111111-1111-4111-8111-111111111111" in reason, "its mdev is on no GPU"


@needs_captures
def test_the_domains_of_libvirt_and_nova(server, tmp_path):
    host = FakeHost(tmp_path / "host")
    for node in range(8):
        host.node(node, range(8 * node, 8 * node + 8), 16384, {2048: 512, 1048576: 2})
    host.gpu(GPU)
    host.mdev_type(GPU, "nvidia-1", 3)
    host.mdev(GPU, "nvidia-1", "53764d0e-85a0-42b4-af5c-2046b460b1dc")
    host.nic("0000:06:00.1", vfs=12)
    host.gpu("0021:de:1f.1", node=7)
    expected = {
        "cputune-numatune": {"VCPU": 2, "MEMORY_MB": 128},
        "hostdev-mdev-precreated": {"VCPU": 1, "MEMORY_MB": 214, "VGPU": 1},
        "hostdev-vfio-multidomain": {"VCPU": 1, "MEMORY_MB": 214, "PGPU": 1},
        "hugepages-numa-nodeset": {"VCPU": 4, "CUSTOM_HUGEPAGES_2M": 512, "CUSTOM_HUGEPAGES_1G": 3},
        "net-hostdev-vfio": {"VCPU": 1, "MEMORY_MB": 214, "SRIOV_NET_VF": 1},
        "nova": {"VCPU": 1, "MEMORY_MB": 2048},
        "numatune-memnode": {"VCPU": 32, "MEMORY_MB": 20 + 645 + 23440},
    }
    report(server, host, *((HOSTS / f"libvirt/domain-{n}.xml").read_text() for n in expected))
    held, left = adopt(server, len(expected))
    assert dict(zip(expected, map(summed, held), strict=True)) == expected
    assert left == []


def test_a_failed_read_does_not_reshape_a_host_that_fell_back_to_flat(server, tmp_path):
    host = FakeHost(tmp_path / "host").node(0, cpus=range(4), memory_mb=0).node(1)
    report(server, host)
    before = server.http.get("/resource_providers").json()
    host.make_unreadable(f"{NODES}/node0/meminfo")
    report(server, host, must_apply=False)
    assert "memory incomplete" in server.moorage("tree").stdout
    assert server.http.get("/resource_providers").json() == before


def test_a_terminal_groups_cpu_flags_and_a_pipe_spells_them_out(server, tmp_path):
    report(server, FakeHost(tmp_path / "host").two_nodes())
    assert "HW_CPU_X86_AVX2 HW_CPU_X86_INTEL_VMX" in server.moorage("tree").stdout
    screen, terminal = pty.openpty()
    env = os.environ | server.env | {"PYTHONIOENCODING": "utf-8", "COLUMNS": "80"}
    subprocess.run([BIN / "moorage", "tree"], stdout=terminal, env=env, check=True)
    os.close(terminal)
    shown = os.read(screen, 65536).decode()
    os.close(screen)
    assert "HW_CPU_X86_*: AVX2 INTEL_VMX" in shown and "└─" in shown
