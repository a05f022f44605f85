"""Another service's volumes on a real libvirtd. tests/services boots guests from real ones."""

from uuid import uuid4
from xml.etree.ElementTree import fromstring

import pytest
from msgspec.structs import replace

from moorage_agent.launch.attachments import find_volumes
from moorage_agent.launch.failures import NotAnywhere, NotHere
from moorage_agent.virt.control import Control
from moorage_common.wire.builds import AttachTask, DetachTask, VolumeSpec
from moorage_common.wire.volumes import RemoteVolume, StorageServer
from tests.agent.launch.orders import guest, new_order
from tests.support.builders import remove_domains
from tests.support.images import qemu_img

PASSWORD = "a-chap-password"
SERVERS = (StorageServer("127.0.0.1", 1),)
ISCSI = RemoteVolume(
    "iscsi", "iqn.x:y/1", SERVERS, user="me", password=PASSWORD, initiator="iqn.x:host"
)
RBD = RemoteVolume("rbd", "volumes/v", SERVERS, user="cinder", secret=str(uuid4()))
FILE = RemoteVolume("share", "volume", share="NAS:/volumes/")


def spec(remote, **changes):
    return VolumeSpec(remote.protocol, str(uuid4()), replace(remote, **changes))


@pytest.fixture
def find(libvirtd, tmp_path):
    control = Control(libvirtd.uri, 60)
    yield lambda it: find_volumes(control, [it], str(uuid4()), {"nas:/volumes": str(tmp_path)})[0]
    control.close()
    remove_domains(libvirtd)


def test_a_file_has_the_format_that_its_service_says(find, tmp_path):
    backing = ["-u", "-b", tmp_path / "another", "-F", "raw"]
    qemu_img("create", "-f", "qcow2", *backing, tmp_path / "volume", "1M")
    assert find(spec(FILE)).format == "raw"
    with pytest.raises(NotAnywhere, match="has a backing file"):
        find(spec(FILE, format="qcow2"))


@pytest.mark.parametrize(
    ("changes", "why"),
    [
        ({"share": "nas:/other"}, "launch.shares does not say"),
        ({"name": "absent"}, "mounted there"),
        ({"name": "link"}, "there is no file"),
        ({"name": "../volume"}, "not the name of a file"),
    ],
)
def test_only_a_plain_file_on_a_share_of_the_hosts_will_do(find, tmp_path, changes, why):
    (tmp_path / "volume").touch()
    (tmp_path / "link").symlink_to("volume")
    with pytest.raises(NotHere, match=why):
        find(spec(FILE, **changes))


def test_one_that_another_domain_has_is_refused(find, libvirtd):
    source = "<source protocol='rbd' name='volumes/v'/><target dev='vda'/>"
    libvirtd.define_domain("theirs", devices=f"<disk type='network'>{source}</disk>")
    with pytest.raises(NotAnywhere, match="domain theirs"):
        find(spec(RBD))


def test_a_password_is_only_in_a_private_secret_which_goes_with_its_volume(builder, orders):
    def secrets():
        with builder.libvirtd.connect() as connection:
            return [
                fromstring(each.XMLDesc()).get("private") for each in connection.listAllSecrets()
            ]

    orders.grants = False  # Nothing listens there, so the guest is only defined.
    limited = spec(RBD, limits={"read_iops_sec": 500}, read_only=True, logical_block_size=4096)
    volumes = spec(ISCSI), limited
    order = orders.give(new_order(guest(volumes=volumes)))
    builder.start()
    orders.wait_for(order, "ready")
    with builder.libvirtd.connect() as connection:
        xml = connection.lookupByUUIDString(order.instance).XMLDesc()
    iscsi, rbd = fromstring(xml).iterfind("devices/disk[@type='network']")
    assert [each.findtext("serial") for each in (iscsi, rbd)] == [e.volume for e in volumes]
    assert iscsi.find("source/initiator/iqn").get("name") == "iqn.x:host"
    assert rbd.find("source/auth/secret").get("uuid") == RBD.secret
    assert rbd.findtext("iotune/read_iops_sec") == "500" and rbd.find("readonly") is not None
    assert secrets() == ["yes"]

    later = spec(ISCSI, name="iqn.x:y/2")
    assert orders.outcome(orders.give_task(order, AttachTask, later)).state == "done"
    assert secrets() == ["yes"] * 2
    assert orders.outcome(orders.give_task(order, DetachTask, later, 1)).state == "done"
    assert secrets() == ["yes"]
    files = (each for each in builder.directory.rglob("*") if each.is_file())
    assert PASSWORD not in xml + "".join(each.read_text(errors="replace") for each in files)

    orders.give(order, want="delete", task=None)
    orders.wait_for(order, "cleaned")
    assert (secrets(), builder.leftovers()) == ([], [])
