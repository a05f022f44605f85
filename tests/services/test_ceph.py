"""A real guest on a real Ceph. Cinder is the stand-in, which answers as its RBD driver does."""

import base64
import json

import pytest

from tests.services.ceph import POOL, USER, Ceph
from tests.services.test_volumes import SOURCES, CloudPair
from tests.support.counting import assert_no_write_is_lost, counting_image
from tests.support.storage_cases import assert_free
from tests.support.storage_cloud import StorageCloud

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]


def test_a_guest_boots_from_ceph_and_moves_live_without_losing_a_write(tmp_path, monkeypatch):
    monkeypatch.setenv("OS_CLIENT_CONFIG_FILE", str(clouds := tmp_path / "clouds.yaml"))
    with Ceph(tmp_path) as ceph, StorageCloud() as cloud:
        clouds.write_text(json.dumps({"clouds": {"it": cloud.cloud_entry("service")}}))
        (image := tmp_path / "image").write_bytes(counting_image())
        ceph.rbd("import", image, "root")
        volume = cloud.add_volume("root", "rbd", "demo", content=b"")
        cloud.cinder.connection_info = {
            "driver_volume_type": "rbd",
            "name": f"{POOL}/root",
            "hosts": ["127.0.0.1"],
            "ports": [str(ceph.port)],
            "auth_enabled": True,
            "auth_username": USER,
            "secret_uuid": ceph.fsid,
        }
        with CloudPair(tmp_path, reconciler=SOURCES, launch='volume_protocols = ["rbd"]') as pair:
            for host in pair.hosts:
                with host.libvirtd.connect() as connection:
                    xml = f"<secret private='yes'><uuid>{ceph.fsid}</uuid><usage type='ceph'>"
                    secret = connection.secretDefineXML(xml + "<name>it</name></usage></secret>")
                    secret.setValue(base64.b64decode(ceph.key))
            pair.tenant.add("flavors", name="diskless", vcpus=1, ramMb=32)
            guest = pair.tenant.create(flavor="diskless", volumes=[volume])
            pair.tenant.wait_for(guest, "ACTIVE")
            pair.count_of(guest)
            assert "moved live" in pair.do("migrate", guest)
            count = pair.count_of(guest, pair.count_of(guest))
            pair.tenant.delete(guest)
            assert list(pair.secrets().values()) == [1, 1]
        assert_free(cloud, volume)
        ceph.rbd("export", "root", tmp_path / "written")
        assert_no_write_is_lost(tmp_path / "written", count, "raw")
