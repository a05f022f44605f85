import shutil
from pathlib import Path

import pytest

from moorage_agent.discovery.facts import read_facts
from moorage_agent.discovery.sysfs import Sysfs
from moorage_agent.gaps import Gaps, Unreadable
from moorage_agent.snapshot import write_snapshot
from moorage_agent.virt.domain_xml import HostContext, kibibytes, parse_domain
from moorage_common.wire.domain import MemoryRange
from tests.support.captures import HOSTS, needs_captures
from tests.support.sysfs import FakeHost

UUID = "c7a5fdbd-edaf-9455-926a-d65c16db1809"
HOST = HostContext(2048, frozenset({2048}), {"eth5": "0000:41:10.6"})


def parse(body="", name="guest", memory="<memory unit='GiB'>4</memory>"):
    xml = f"<domain><name>{name}</name><uuid>{UUID.upper()}</uuid>{memory}{body}</domain>"
    return parse_domain(xml, "running", True, HOST)


@pytest.mark.parametrize(
    ("amount", "unit", "kib"),
    [("5", None, 5), ("1", "M", 1024), ("1", "MB", 977), ("1", "GiB", 2**20), ("1025", "bytes", 2)],
)
def test_units(amount, unit, kib):
    assert kibibytes(amount, unit) == kib


def test_pinning_falls_back_to_the_domains_cpuset():
    domain, _ = parse(
        """<vcpu cpuset='0-3,^1' current='2'>4</vcpu>
        <cputune><vcpupin vcpu='1' cpuset='7'/><emulatorpin cpuset='5-6'/></cputune>"""
    )
    assert (domain.uuid, domain.vcpus) == (UUID, 2)
    assert (domain.pinning, domain.emulator_cpus) == (((0, 2, 3), (7,)), (5, 6))


def test_each_guest_cell_has_its_own_pages_and_binding():
    domain, _ = parse(
        """<memoryBacking><hugepages>
          <page size='1' unit='G' nodeset='0'/><page size='4' nodeset='2'/><page size='2048'/>
        </hugepages></memoryBacking>
        <numatune><memory nodeset='0-1'/><memnode cellid='1' nodeset='1'/></numatune>
        <cpu><numa>
          <cell id='0' memory='1' unit='GiB'/><cell id='1' memory='1048576'/>
          <cell id='2' memory='1'/>
        </numa></cpu>
        <devices><memory model='dimm'>
          <target><size unit='MiB'>512</size><node>1</node></target>
        </memory></devices>"""
    )
    assert domain.memory == (
        MemoryRange(1024, 2**20, (0, 1)),
        MemoryRange(1536, 2048, (1,)),
        MemoryRange(1, None, (0, 1)),
    )


def test_interleaved_memory_is_on_each_of_its_nodes_in_whole_pages():
    interleaved = "<numatune><memory mode='interleave' nodeset='0-1,4'/></numatune>"
    pages = "<memoryBacking><hugepages><page size='1' unit='G'/></hugepages></memoryBacking>"
    for backing, sizes in ("", [1366, 1365, 1365]), (pages, [2048, 1024, 1024]):
        memory = parse(interleaved + backing)[0].memory
        assert [each.size_mb for each in memory] == sizes
        assert [each.nodes for each in memory] == [(0,), (1,), (4,)]


def test_hugepages_of_no_size_are_the_hosts_default():
    domain, _ = parse("<memoryBacking><hugepages/></memoryBacking>")
    assert domain.memory == (MemoryRange(4096, 2048),)


def test_devices_are_known_by_the_hosts_address():
    guest = "<address type='pci' bus='0x00' slot='0x03'/>"
    domain, _ = parse(
        f"""<devices>
        <hostdev type='pci'><source><address domain='0x10000' bus='129'/></source>{guest}</hostdev>
        <hostdev type='usb'><source><address bus='1' device='2'/></source></hostdev>
        <hostdev type='mdev'><source><address uuid='{UUID}'/></source>{guest}</hostdev>
        <interface type='hostdev'>
          <source><address type='pci' bus='0x41' slot='0x10' function='0x2'/></source>{guest}
        </interface>
        <interface type='direct'><source dev='eth5' mode='passthrough'/></interface>
        </devices>"""
    )
    assert domain.pci_devices == ("0000:41:10.2", "0000:41:10.6", "10000:81:00.0")
    assert domain.mdevs == (UUID,)


def test_a_vdpa_interface_takes_its_vf_on_a_machine_and_in_its_snapshot(tmp_path):
    host = FakeHost(tmp_path / "host").two_nodes()
    vfs = host.nic("0000:41:00.0", vfs=2)
    devices = Path(host.root, "sys/bus/pci/devices")
    parents = [devices / vfs[1], devices / "0000:41:00.0/mlx5_core.sf.2"]
    for number, parent in enumerate(parents):
        place = f"{parent.resolve().relative_to(host.root)}/port{number}"
        host.write(f"{place}/vhost-vdpa-{number}/dev", f"240:{number}")
        host.link(f"sys/bus/vdpa/devices/port{number}", place)
    write_snapshot(Sysfs(Path(host.root)), tmp_path / "capture.tar.gz")
    shutil.unpack_archive(tmp_path / "capture.tar.gz", tmp_path / "capture")
    xml = f"""<domain><uuid>{UUID}</uuid><memory>1024</memory><devices>
        <interface type='vdpa'><source dev='/dev/vhost-vdpa-0'/></interface>
        <interface type='vdpa'><source dev='/dev/vhost-vdpa-1'/></interface>
        </devices></domain>"""
    for root in ("host", "capture"):
        context = HostContext.of(read_facts(Sysfs(tmp_path / root), None, Gaps()))
        assert parse_domain(xml, "running", True, context)[0].pci_devices == (vfs[1],)


def test_only_writable_disks_count():
    _, disks = parse(
        """<devices>
        <disk type='file'><source file='/a'/><target dev='vda'/></disk>
        <disk type='file' device='cdrom'><source file='/b'/><target dev='sda'/></disk>
        <disk type='file'><source file='/c'/><target dev='vdb'/><readonly/></disk>
        <disk type='network'><source protocol='rbd' name='vms/d'/><target dev='vdc'/></disk>
        </devices>"""
    )
    assert [disk.source for disk in disks] == ["/a", "rbd:vms/d"]


def test_the_owner_comes_from_any_version_of_novas_metadata():
    domain, _ = parse(
        """<metadata><n:instance xmlns:n='http://openstack.org/xmlns/libvirt/nova/1.7'><n:owner>
        <n:user uuid='N/A'>N/A</n:user><n:project uuid='p1'>demo</n:project>
        </n:owner></n:instance></metadata>"""
    )
    assert (domain.project, domain.user) == ("p1", None)


def test_an_odd_name_is_made_fit_to_send():
    assert parse(name="a\tb" + "é" * 300)[0].name == "a?b" + "é" * 252


@pytest.mark.parametrize(
    "memory",
    [
        "",
        "<memory>",
        "<memory>0</memory>",
        "<memory unit='x'>1</memory>",
        "<memory unit='E'>9</memory>",
    ],
)
def test_a_malformed_domain_is_unreadable(memory):
    with pytest.raises(Unreadable, match="malformed"):
        parse(memory=memory)


@needs_captures
def test_domains_that_libvirt_and_nova_wrote():
    found = {
        file.stem: parse_domain(file.read_text(), "running", True, HOST)[0]
        for file in (HOSTS / "libvirt").glob("*domain-*.xml")
    }
    live = found["qemu-domain-live"]
    assert (live.pinning, live.memory) == (((2,),), (MemoryRange(64, 2048, (1,)),))
    assert live.pci_devices == ("0000:81:10.0", "0000:81:10.2")
    assert found["domain-nova"].project == "939d609b76364525bc9a02d9345a85f4"
    assert found["domain-numatune-memnode"].memory[2].nodes == (1, 2, 5, 7)
