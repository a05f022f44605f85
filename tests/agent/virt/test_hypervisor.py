"""Against libvirt's own test driver, which needs no daemon."""

import subprocess
import sys
from uuid import UUID

import pytest

from tests.agent.harness import scan

pytest.importorskip("libvirt", reason="needs moorage[libvirt]")


def uuid(number):
    return str(UUID(int=number))


def driver(tmp_path, *bodies):
    domains = "".join(
        f"""<domain type='test'><name>guest{n}</name><uuid>{uuid(n)}</uuid>
        <os><type>hvm</type></os>{body}</domain>"""
        for n, body in enumerate(bodies, start=1)
    )
    (tmp_path / "node.xml").write_text(f"<node>{domains}</node>")
    return f"test://{tmp_path}/node.xml"


def test_one_malformed_domain_leaves_the_rest(host, tmp_path):
    uri = driver(tmp_path, "<memory unit='PiB'>4</memory>", "<memory>1024</memory>")
    found = scan(host, libvirt_uri=uri)
    assert [domain.name for domain in found.domains.domains] == ["guest2"]
    assert found.domains.unreadable == (uuid(1),)
    assert uuid(1) in found.incomplete["domains"][0]


def test_only_disks_in_the_guest_storage_count(host, tmp_path):
    with (tmp_path / "a.raw").open("wb") as image:
        image.truncate(2 * 1024**3 + 1)
    disks = f"""<memory>1024</memory><devices>
        <disk type='file'><source file='{tmp_path}/a.raw'/><target dev='vda'/></disk>
        <disk type='block'><source dev='/dev/san/lun'/><target dev='vdb'/></disk>
        <disk type='file'><source file='/proc/elsewhere'/><target dev='vdc'/></disk></devices>"""
    uri = driver(tmp_path, disks)
    found = scan(host, f'storage.path = "{tmp_path}"', libvirt_uri=uri)
    assert (found.domains.domains[0].disk_gb, found.incomplete) == (3, {})

    found = scan(host, f'storage.path = "{tmp_path}/unmounted"', libvirt_uri=uri)
    assert (found.domains.domains[0].disk_gb, set(found.incomplete)) == (None, {"disks", "storage"})


def test_sysfs_wins_over_capabilities_with_a_warning(host):
    found = scan(host, libvirt_uri="test:///default")
    assert any("CPUs of node 0: libvirt says 0-7, sysfs 0-3" in each for each in found.warnings)
    assert found.tree == scan(host).tree


def test_no_libvirt_means_unknown_guests_not_none(host, tmp_path):
    absent = f"qemu+unix:///session?socket={tmp_path}/absent"
    for options, reason in (
        ({"no_libvirt": True}, "--no-libvirt"),
        ({}, "a capture has no libvirt"),
        ({"libvirt_uri": absent}, "cannot be reached"),
    ):
        assert reason in scan(host, **options).incomplete["domains"][0]


def test_without_the_binding_the_hardware_is_still_discovered(host):
    program = "import sys; sys.modules['libvirt'] = None; import moorage_agent.__main__"
    arguments = ["discover", "--root", host, "--libvirt-uri", "test:///default"]
    output = subprocess.check_output([sys.executable, "-c", program, *arguments], text=True)
    assert "VCPU 4" in output
    assert "guests are unknown on this host: the libvirt binding cannot be loaded" in output
