"""Reading an image's properties and an attachment's connection."""

from types import SimpleNamespace

import pytest

from moorage_common.wire.volumes import RemoteVolume, StorageServer
from moorage_reconciler.model.catalogue import Image
from moorage_reconciler.openstack.sources.connection_info import connector_of, remote_volume
from moorage_reconciler.openstack.sources.image_needs import Unusable, with_needs
from tests.support.ledgers import uuid_of

BARE = Image("it", "", "raw", "")
HOST = SimpleNamespace(id=uuid_of("h1"), name="h1", tree=SimpleNamespace(storage_ip="192.0.2.7"))
ISCSI = {"driver_volume_type": "iscsi", "target_iqn": "iqn.x:y", "target_lun": "0"}
RBD = {"driver_volume_type": "rbd", "name": "volumes/v", "auth_enabled": True}
RBD |= {"hosts": ["mon1", "[2001:db8::1]"], "ports": ["6789", "3300"], "auth_username": "cinder"}


@pytest.mark.parametrize(
    ("properties", "needs"),
    [
        ({"hw_firmware_type": " UEFI ", "os_secure_boot": "optional"}, {"firmware": "uefi"}),
        (
            {"os_secure_boot": "Required", "hw_tpm_version": "2.0"},
            {"firmware": "secure-boot", "tpm": True},
        ),
        (
            {"architecture": "amd64", "min_ram": "512"},
            {"traits": ("HW_ARCH_X86_64",), "min_ram_mb": 512},
        ),
        ({"Trait:custom_slow": "Forbidden"}, {"forbidden_traits": ("CUSTOM_SLOW",)}),
        ({"hw_mem_encryption": "False", "os_distro": "debian", "min_ram": None}, {}),
    ],
)
def test_properties_are_read_as_people_type_them(properties, needs):
    assert with_needs(BARE, properties) == Image("it", "", "raw", "", **needs)


@pytest.mark.parametrize(
    ("properties", "why"),
    [
        ({"hw_firmware_type": "efi"}, "takes bios or uefi"),
        ({"hw_firmware_type": "bios", "os_secure_boot": "required"}, "requires Secure Boot"),
        ({"trait:HW_CPU_X86_AVX3": "required"}, "unknown trait 'HW_CPU_X86_AVX3'"),
        ({"trait:CUSTOM_X": "yes"}, "takes required or forbidden"),
        ({"hw_architecture": "z80"}, "unknown architecture"),
        ({"hw_mem_encryption": "true"}, "encrypted memory"),
        ({"min_ram": "-1"}, "not a number"),
    ],
)
def test_a_property_that_cannot_be_obeyed_is_refused(properties, why):
    with pytest.raises(Unusable, match=why):
        with_needs(BARE, properties)


@pytest.mark.parametrize(
    ("portal", "server"),
    [
        ("192.0.2.1:3261,1", StorageServer("192.0.2.1", 3261)),
        ("san.example", StorageServer("san.example", 3260)),
        ("[2001:db8::1]:3261", StorageServer("2001:db8::1", 3261)),
        ("2001:db8::1", StorageServer("2001:db8::1", 3260)),
    ],
)
def test_a_target_is_reached_under_the_name_that_cinder_was_told(portal, server):
    connector = connector_of(HOST)
    assert remote_volume(ISCSI | {"target_portal": portal}, HOST) == RemoteVolume(
        "iscsi", "iqn.x:y/0", (server,), initiator=connector["initiator"]
    )
    assert (connector["host"], connector["ip"]) == ("h1", "192.0.2.7")


def test_a_host_is_told_which_secret_has_the_key_of_ceph_but_not_the_key():
    more = {"secret_uuid": uuid_of("key").upper(), "keyring": "the key", "access_mode": "ro"}
    more |= {"qos_specs": {"read_iops_sec": "500", "total_iops_sec_per_gb": "5"}}
    assert remote_volume(RBD | more, HOST) == RemoteVolume(
        "rbd",
        "volumes/v",
        (StorageServer("mon1", 6789), StorageServer("2001:db8::1", 3300)),
        user="cinder",
        secret=uuid_of("key"),
        read_only=True,
        limits={"read_iops_sec": 500},
    )


@pytest.mark.parametrize(
    ("info", "why"),
    [
        (RBD, "names no rbd_secret_uuid"),
        (RBD | {"encrypted": True}, "is encrypted"),
        (ISCSI, "without 'target_portal'"),
        (ISCSI | {"target_portal": "a:secret"}, "cannot be read$"),
        (
            {"driver_volume_type": "nfs", "name": "v", "export": "a:/b", "format": "secret"},
            "format`$",
        ),
    ],
)
def test_a_connection_that_cannot_be_used_is_refused_without_quoting_it(info, why):
    with pytest.raises(Unusable, match=why):
        remote_volume(info, HOST)
