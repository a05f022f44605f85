"""Cinder's back ends, for a machine with no NFS, LVM or HBA. Runs in the peer's own virtualenv."""

import contextlib
import secrets
import subprocess
from pathlib import Path

from cinder.tests.fake_driver import FakeLoggingVolumeDriver
from cinder.volume import driver
from cinder.volume.drivers.nfs import NfsDriver

GB = 1024**3


def stats(name, protocol):
    about = {"volume_backend_name": name, "vendor_name": "tests", "driver_version": "1"}
    room = {"total_capacity_gb": 1000, "free_capacity_gb": 1000, "reserved_percentage": 0}
    return about | room | {"storage_protocol": protocol}


class Share(NfsDriver):
    """Cinder's own driver, on a directory that stands for the mounted share."""

    def do_setup(self, _context):
        self.shares = {}
        self.set_nas_security_options(False)

    def _ensure_share_mounted(self, _share):
        pass

    def _get_mount_point_for_share(self, _share):
        return self.base

    def _get_capacity_info(self, _share):
        return 1000.0 * GB, 1000.0 * GB, 0.0


class FibreChannel(FakeLoggingVolumeDriver):
    def get_volume_stats(self, refresh=False):
        return stats("fc", "FC")


class Iscsi(driver.VolumeDriver):
    """A file for each volume, which tgtd exports with CHAP to the initiators that are connected."""

    def check_for_setup_error(self):
        pass

    def get_volume_stats(self, refresh=False):
        return stats("iscsi", "iSCSI")

    def create_volume(self, volume):
        with self._file(volume).open("wb") as file:
            file.truncate(volume.size * GB)
        target, user, password = self._target(volume), volume.id[:8], secrets.token_hex(8)
        tgtadm("target", "new", *target, "--targetname", self._iqn(volume))
        tgtadm("logicalunit", "new", *target, "--lun", 1, "--backing-store", self._file(volume))
        tgtadm("account", "new", "--user", user, "--password", password)
        tgtadm("account", "bind", *target, "--user", user)
        return {"provider_auth": f"CHAP {user} {password}"}

    def delete_volume(self, volume):
        tgtadm("target", "delete", "--force", *self._target(volume))
        self._file(volume).unlink()

    def initialize_connection(self, volume, connector):
        if connector["host"] == "unzoned":
            raise LookupError("the array does not know that host")
        with contextlib.suppress(subprocess.CalledProcessError):  # It may be let in already.
            self._initiator("bind", volume, connector)
        method, user, password = volume.provider_auth.split()
        data = {"target_portal": f"127.0.0.1:{self.configuration.target_port}", "target_lun": 1}
        data |= {"target_iqn": self._iqn(volume), "volume_id": volume.id}
        data |= {"auth_method": method, "auth_username": user, "auth_password": password}
        return {"driver_volume_type": "iscsi", "data": data}

    def terminate_connection(self, volume, connector, **_):
        connectors = [each.connector or {} for each in volume.volume_attachment]
        if [each.get("initiator") for each in connectors].count(connector["initiator"]) <= 1:
            self._initiator("unbind", volume, connector)

    def ensure_export(self, *_):
        pass

    create_export = remove_export = ensure_export

    def _initiator(self, operation, volume, connector):
        name = connector["initiator"]
        tgtadm("target", operation, *self._target(volume), "--initiator-name", name)

    def _file(self, volume):
        return Path(self.configuration.volumes_dir, volume.name)

    def _iqn(self, volume):
        return f"iqn.2010-10.org.openstack:{volume.name}"

    def _target(self, volume):
        return "--tid", int(volume.id[:7], 16) + 1


def tgtadm(mode, operation, *arguments):
    command = ["tgtadm", "--lld", "iscsi", "--mode", mode, "--op", operation, *map(str, arguments)]
    subprocess.run(command, check=True)
