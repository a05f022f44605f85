"""Real guests on a real Glance's image and a real Cinder's volumes, between two libvirtds."""

import hashlib
import json
from xml.etree.ElementTree import fromstring

import pytest

from tests.moves.test_evacuating import AGAIN, QUICK, cut_power, evacuate, until_silent
from tests.openstack.peer.services import SHARE
from tests.support.counting import assert_no_write_is_lost, counting_image
from tests.support.images import as_qcow2, boot_image
from tests.support.moving import Pair
from tests.support.storage_cases import assert_free, where
from tests.support.waiting import until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

SOURCES = '[sources]\ncloud = "it"\nimages = "glance"\nvolumes = "cinder"\n'


class CloudPair(Pair):
    def add_images(self):
        """They are Glance's."""

    def do(self, *arguments):
        done = self.moorage("instance", *arguments, "--wait")
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def secrets(self):
        found = {}
        for host in self.hosts:
            with host.libvirtd.connect() as connection:
                found[host.name] = connection.numOfSecrets()
        return {name: count for name, count in found.items() if count}

    def xml_of(self, guest):
        import libvirt

        with self.home_of(guest).libvirtd.connect() as connection:
            return connection.lookupByUUIDString(guest).XMLDesc(libvirt.VIR_DOMAIN_XML_SECURE)

    def assert_writes_go_on(self, guest, file):
        count = self.count_of(guest, self.count_of(guest))
        with self.home_of(guest).libvirtd.connect() as connection:
            (domain := connection.lookupByUUIDString(guest)).suspend()
            assert_no_write_is_lost(file, count, "raw")
            domain.resume()

    def assert_not_on_hosts(self, secret):
        """Neither in an agent's files, nor in a domain, nor in the logs of libvirt and QEMU."""
        files = [self.server.log, *(e for h in self.hosts for e in h.libvirtd.directory.rglob("*"))]
        readable = (each for each in files if each.is_file() and each.stat().st_size < 1 << 24)
        assert [each for each in readable if secret.encode() in each.read_bytes()] == []


@pytest.fixture
def pair(request, cloud, tmp_path, monkeypatch):
    cloud.need_user("demo")
    (clouds := tmp_path / "clouds.yaml").write_text(
        json.dumps({"clouds": {"it": cloud.cloud_entry("service")}})
    )
    monkeypatch.setenv("OS_CLIENT_CONFIG_FILE", str(clouds))
    launch = f'volume_protocols = ["iSCSI"]\nshares = {{ "{SHARE}" = "{cloud.services.share}" }}'
    storage = getattr(request, "param", "nfs")
    with CloudPair(
        tmp_path, storage, reconciler=AGAIN + SOURCES, launch=launch, **QUICK
    ) as running:
        yield running


def boot_from_iscsi(cloud, pair):
    volume = cloud.add_volume("root", "iscsi", "demo", counting_image())
    pair.tenant.add("flavors", name="diskless", vcpus=1, ramMb=32)
    guest = pair.tenant.create(flavor="diskless", volumes=[volume])
    pair.tenant.wait_for(guest, "ACTIVE")
    pair.count_of(guest)
    return guest, volume


def assert_is_on(cloud, pair, volume, host):
    until(lambda: where(cloud, volume) == ("in-use", [host.name], 1), "Cinder to follow", 120)


def test_a_guest_boots_from_iscsi_and_moves_without_losing_a_write(cloud, pair):
    guest, volume = boot_from_iscsi(cloud, pair)
    source, destination = pair.home_of(guest), pair.other_than(guest)
    assert_is_on(cloud, pair, volume, source)
    password = cloud.attachments_of(volume)[0]["connection_info"]["auth_password"]

    assert "moved live" in pair.do("migrate", guest)
    assert_is_on(cloud, pair, volume, destination)
    pair.assert_writes_go_on(guest, cloud.file_of(volume))
    assert pair.secrets() == {destination.name: 1}
    pair.assert_not_on_hosts(password)
    assert password not in pair.xml_of(guest)

    pair.do("reboot", guest, "--force")  # The target now lets in only this host.
    assert "moved cold" in pair.do("migrate", guest, "--cold")
    assert_is_on(cloud, pair, volume, source)
    pair.count_of(guest)
    assert pair.tenant.drift(guest) == []

    pair.tenant.delete(guest)
    assert_free(cloud, volume)
    assert (pair.secrets(), source.leftovers()) == ({}, [])


def test_an_evacuated_guest_gets_its_volume_on_the_next_host(cloud, pair):
    guest, volume = boot_from_iscsi(cloud, pair)
    dead, heir = pair.home_of(guest), pair.other_than(guest)
    cut_power(dead)
    until_silent(pair, dead)
    done = evacuate(pair, dead, "--apply", "--fenced", "--wait")
    assert done.returncode == 0, done.stdout + done.stderr
    pair.count_of(guest)
    assert_is_on(cloud, pair, volume, heir)
    dead.start()
    until(lambda: pair.secrets() == {heir.name: 1}, "the dead host to clean up", 120)
    pair.tenant.delete(guest)
    assert_free(cloud, volume)


@pytest.mark.parametrize("pair", ["local"], indirect=True)
def test_volumes_come_and_go_on_a_guest_from_glance(cloud, pair, tmp_path):
    content = as_qcow2(boot_image("hello from Glance", shuts_down=True), tmp_path)
    image = cloud.add_image("hello", content, "demo", disk_format="qcow2")
    volumes = [cloud.add_volume("data", each, "demo") for each in ("nfs", "iscsi")]
    guest = pair.tenant.create(flavor="tiny", image=image, volumes=volumes[:1])
    pair.tenant.wait_for(guest, "ACTIVE")
    (home := pair.home_of(guest)).wait_for_console("hello from Glance")
    assert (home.images / hashlib.sha512(content).hexdigest()).read_bytes() == content

    def serials():
        return [
            each.text for each in fromstring(pair.xml_of(guest)).iterfind("devices/disk/serial")
        ]

    pair.do("attach", guest, volumes[1])
    assert (serials(), pair.secrets()) == (volumes, {home.name: 1})
    assert_is_on(cloud, pair, volumes[1], home)
    pair.assert_not_on_hosts(
        cloud.attachments_of(volumes[1])[0]["connection_info"]["auth_password"]
    )
    pair.assert_not_on_hosts(cloud.cloud_entry("service")["auth"]["password"])
    pair.do("migrate", guest, "--cold")
    assert pair.home_of(guest) is not home
    pair.home_of(guest).wait_for_console("hello from Glance")
    for each in volumes:
        assert_is_on(cloud, pair, each, pair.home_of(guest))
        pair.do("detach", guest, each)
        until(lambda id=each: not cloud.volume(id)["metadata"], "Cinder to follow", 120)
        assert_free(cloud, each)
    assert (serials(), pair.secrets()) == ([], {})

    (cloud.services.directory / "images" / image).unlink()  # Both caches have it.
    pair.tenant.wait_for(pair.tenant.create("second", flavor="tiny", image=image), "ACTIVE")


def test_an_image_that_is_not_what_glance_hashed_is_not_booted(cloud, pair):
    image = cloud.add_image("changed", b"one" * 1024, "demo")
    (cloud.services.directory / "images" / image).write_bytes(b"two" * 1024)
    view = pair.tenant.wait_for(pair.tenant.create(flavor="tiny", image=image), "ERROR")
    assert "the image does not match its checksum" in view["fault"]["message"]
    assert [each for host in pair.hosts for each in host.images.glob("*")] == []
