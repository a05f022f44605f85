"""What a guest finds when it first boots, on a real libvirtd."""

import io
from uuid import uuid4
from xml.etree.ElementTree import fromstring, tostring

import libvirt
import pycdlib
import pytest
import yaml

from moorage_agent.discovery.sysfs import Sysfs
from moorage_agent.launch import attachments
from moorage_agent.launch.claim_xml import with_claim
from moorage_agent.launch.definition import Disks, domain_xml
from moorage_agent.launch.failures import NotHere
from moorage_agent.launch.firmware import mmio_window
from moorage_agent.launch.platform import Platform
from moorage_agent.launch.records import FORMAT, AttemptRecord, Claim, Hostdev, NumaCell
from moorage_agent.launch.seed import guest_host_name, write_seed
from moorage_common.wire.builds import NetworkSpec
from moorage_common.wire.first_boot import Seed
from tests.agent.launch.orders import guest, new_order
from tests.support.builders import domains
from tests.support.images import boot_image
from tests.support.waiting import until

GIB = 1024**3
CPUS, MEMORY = ((0,),), (NumaCell(None, 128 * 1024, None),)
ALL_DIGITS = "52:12:34:45:12:11"
"""Unquoted, YAML would read it as a number."""


def files_of(path):
    iso, found = pycdlib.PyCdlib(), {}
    iso.open(str(path))
    assert iso.pvd.volume_identifier.strip() == b"cidata"
    for name in next(iso.walk(rr_path="/"))[2]:
        iso.get_file_from_iso_fp(content := io.BytesIO(), rr_path=f"/{name}")
        found[name] = content.getvalue().decode()
    iso.close()
    return found


def xml_of(spec, claim=Claim(CPUS, MEMORY), **options):  # noqa: B008
    record = AttemptRecord(FORMAT, str(uuid4()), str(uuid4()), "/guests")
    return domain_xml(record, claim, spec, Disks(False), Platform("qemu", "x86_64"), **options)


def test_the_seed_holds_the_users_text_as_text(tmp_path):
    key = 'ssh-ed25519 AAAA a: "b" #c \U0001f511\x85'
    seed = Seed((key,), "#!/bin/sh\necho é\n")
    networks = [
        NetworkSpec(n, "bridge", "br0", ALL_DIGITS, mtu=m) for n, m in (("a", 9000), ("b", None))
    ]
    write_seed(tmp_path / "seed", "the-id", guest(name="No", seed=seed, networks=networks))
    files = files_of(tmp_path / "seed")
    meta_data = {"instance-id": "the-id", "local-hostname": "no", "public-keys": [key]}
    assert (yaml.safe_load(files["meta-data"]), files["user-data"]) == (meta_data, seed.user_data)
    interfaces = yaml.safe_load(files["network-config"])["config"]
    assert [(each["mac_address"], each.get("mtu")) for each in interfaces] == [
        (ALL_DIGITS, 9000),
        (ALL_DIGITS, None),
    ]
    assert (tmp_path / "seed").stat().st_mode & 0o077 == 0


@pytest.mark.parametrize(
    ("name", "label"),
    [("Büro DB_1", "buro-db-1"), ("数据库", "guest-12345678"), ("a" * 62 + ".b", "a" * 62)],
)
def test_any_name_gives_a_host_name(name, label):
    assert guest_host_name(name, "12345678-0000") == label


def test_secure_boot_and_a_tpm_are_offered_built_not_charged_and_removed(builder, orders, images):
    seed = Seed(user_data="password: hunter2")
    spec = guest(
        images.add(boot_image()),
        {"root": {"VCPU": 1, "MEMORY_MB": 128}},
        firmware="secure-boot",
        tpm=True,
        seed=seed,
    )
    order = orders.give(new_order(spec))
    builder.start()
    orders.wait_for(order, "active")
    directory = builder.guests / order.attempt
    with builder.libvirtd.connect() as connection:
        live = fromstring(connection.lookupByUUIDString(order.instance).XMLDesc())
    assert live.find("os/loader").get("secure") == "yes"
    assert live.findtext("os/nvram") == str(directory / "nvram.fd")
    for device in ("tpm", "video", "rng", "channel"):
        assert live.find(f"devices/{device}") is not None
    assert files_of(directory / "seed.iso")["user-data"] == seed.user_data

    (domain,) = until(lambda: orders.applied[-1].domains.domains, "the guest in a report")
    assert (domain.disk_gb, domain.uncounted, domain.other_devices) == (1, (), ())
    offered = orders.applied[-1].tree.abilities
    assert {"bios", "uefi", "secure-boot", "tpm", "seed"} <= set(offered)

    assert orders.wait_for(orders.give(order, want="delete"), "cleaned").kept == ()
    assert (domains(builder.libvirtd), builder.leftovers()) == ({}, [])
    assert not list(builder.libvirtd.directory.glob(f"**/swtpm/{order.instance}"))
    assert "hunter2" not in builder.log.read_text()


def gpus(root, count, bar):
    addresses = [f"0000:{bus:02x}:00.0" for bus in range(count)]
    for address in addresses:
        folder = root / "sys/bus/pci/devices" / address
        folder.mkdir(parents=True)
        rows = [(1 << 31, 16 << 20, 0x40200), (1 << 44, bar, 0x14220C), (0, 1, 0)]
        lines = (f"{at:#018x} {at + size - 1:#018x} {flags:#018x}\n" for at, size, flags in rows)
        (folder / "resource").write_text("".join(lines))
    return Claim(CPUS, MEMORY, tuple(map(Hostdev, addresses)))


@pytest.mark.parametrize(("count", "bar"), [(1, 32 * GIB), (1, 128 * GIB), (8, 128 * GIB)])
def test_large_gpus_get_a_window_that_the_cpu_can_address(tmp_path, libvirtd, count, bar):
    claim = gpus(tmp_path, count, bar)
    window = mmio_window(Sysfs(tmp_path), claim)
    assert window >= 2 * count * bar
    claim = Claim(CPUS, MEMORY, claim.devices, mmio_window=window)
    with libvirtd.connect() as connection:
        xml = xml_of(guest(firmware="uefi"), claim)
        defined = connection.defineXMLFlags(xml, libvirt.VIR_DOMAIN_DEFINE_VALIDATE)
        domain = fromstring(defined.XMLDesc())
        defined.undefineFlags(libvirt.VIR_DOMAIN_UNDEFINE_KEEP_NVRAM)
    option = f"X-PciMmio64Mb,string={window // 1024**2}".encode()
    bits = int(next((each.get("bits") for each in domain.iterfind("cpu/maxphysaddr")), 40))
    assert 2**bits >= 2 * window
    with_claim(domain, claim, claim, {})
    assert tostring(domain).count(option) == 1
    with_claim(domain, claim, Claim(CPUS, MEMORY), {})
    assert b"fw_cfg" not in tostring(domain)
    assert "fw_cfg" not in xml_of(guest(), claim)


def test_a_small_gpu_needs_no_window_of_its_own(tmp_path):
    assert mmio_window(Sysfs(tmp_path), gpus(tmp_path, 2, 256 << 20)) == 0


def test_libvirt_takes_a_vlan_and_an_mtu(libvirtd):
    networks = [
        NetworkSpec(
            "ovs", "bridge", "br-int", "52:00:00:00:00:01", vlan=42, mtu=9000, open_vswitch=True
        ),
        NetworkSpec("vf", "sriov", "data", "52:00:00:00:00:02", vlan=7, mtu=9000),
    ]
    claim = Claim(CPUS, MEMORY, (Hostdev("0000:08:00.1", network=1),))
    with libvirtd.connect() as connection:
        xml = xml_of(guest(networks=networks), claim)
        defined = connection.defineXMLFlags(xml, libvirt.VIR_DOMAIN_DEFINE_VALIDATE)
        ovs, vf = fromstring(defined.XMLDesc()).iterfind("devices/interface")
        defined.undefine()
    assert [each.find("vlan/tag").get("id") for each in (ovs, vf)] == ["42", "7"]
    assert (ovs.find("mtu").get("size"), ovs.find("virtualport").get("type")) == (
        "9000",
        "openvswitch",
    )


def test_a_bridge_that_would_ignore_the_vlan_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(attachments, "_INTERFACES", tmp_path)
    (tmp_path / "br0/bridge").mkdir(parents=True)
    (tmp_path / "br0/bridge/vlan_filtering").write_text("0\n")
    network = NetworkSpec("lan", "bridge", "br0", ALL_DIGITS, vlan=42)
    with pytest.raises(NotHere, match="vlan_filtering"):
        attachments.check_networks(None, [network])
    (tmp_path / "br0/bridge/vlan_filtering").write_text("1\n")
    attachments.check_networks(None, [network])
