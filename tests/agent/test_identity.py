from pathlib import Path

import pytest

from moorage_agent.discovery.sysfs import Sysfs
from moorage_agent.identity import machine_mark

FIRMWARE_FILE = "sys/class/dmi/id/product_uuid"
FIRMWARE_UUID = "4c4c4544-0042-3510-8052-b4c04f385931"


def test_systemd_can_pass_the_firmware_uuid_that_only_root_reads(host, monkeypatch, tmp_path):
    sysfs = Sysfs(Path(host))
    host.write(FIRMWARE_FILE, FIRMWARE_UUID.upper())
    as_root = machine_mark(sysfs)
    host.remove(FIRMWARE_FILE)
    monkeypatch.setenv("CREDENTIALS_DIRECTORY", str(tmp_path))
    (tmp_path / "moorage.machine").write_text("\n")
    assert machine_mark(sysfs) is None
    (tmp_path / "moorage.machine").write_text(f"{FIRMWARE_UUID}\n")
    assert machine_mark(sysfs) == as_root is not None


@pytest.mark.parametrize(
    "placeholder", ["03000200-0400-0500-0006-000700080009", "FFFFFFFF-FFFF-FFFF-FFFF-FFFFFFFFFFFF"]
)
def test_a_uuid_that_many_boards_share_does_not_vouch_for_a_clone(host, placeholder):
    host.write(FIRMWARE_FILE, placeholder)
    assert machine_mark(Sysfs(Path(host))) is None
