"""Two real agents on shared storage, with the test giving the orders of an evacuation."""

import json
from uuid import uuid4

import pytest
from msgspec.structs import replace

from moorage_common.wire.builds import Order, StandByTask, TakeOverTask, VolumeSpec
from tests.agent.moves.test_moving import libvirtds, make_move  # noqa: F401
from tests.support.builders import domains
from tests.support.images import qemu_img
from tests.support.waiting import until

pytestmark = pytest.mark.slow


@pytest.fixture
def move(make_move):  # noqa: F811
    move = make_move(is_shared=True)
    move.source.agent.kill()
    with move.source.domain() as domain:
        domain.destroy()
    return move


def stand_by(move, spec=None):
    return move.target.do(StandByTask, move.source.attempt, 1, spec or move.spec)


def abandon(side):
    side.orders.forget()
    order = side.orders.give(Order(side.instance, side.attempt, "abandon"))
    assert side.orders.wait_for(order, "cleaned").kept == ()
    side.attempt = str(uuid4())
    side.directory = side.agent.guests / side.attempt


def test_standing_by_takes_nothing_and_needs_the_very_same_disks(move):
    old, disk = move.source.directory, move.source.directory / "disk.qcow2"
    qemu_img("create", "-f", "qcow2", "-F", "qcow2", "-b", disk, old / "disk.snapshot")
    assert "has a snapshot" in stand_by(move).reason
    (old / "disk.snapshot").unlink()

    libvirtd = move.target.agent.libvirtd
    (pool := libvirtd.directory / "pool").mkdir()
    (volume := pool / "data").write_bytes(bytes(1 << 20))
    libvirtd.give(pool)
    with libvirtd.connect() as connection:
        xml = f"<pool type='dir'><name>own</name><target><path>{pool}</path></target></pool>"
        connection.storagePoolCreateXML(xml)
    spec = replace(move.spec, volumes=(VolumeSpec("own", "data"),))
    (old / "volume-ids").write_text(json.dumps({str(volume): "a disk of the dead host"}))
    assert "volumes is not on storage that both hosts share" in stand_by(move, spec).reason
    (old / "volume-ids").write_bytes((move.target.directory / "volume-ids").read_bytes())
    abandon(move.target)

    assert stand_by(move, spec).state == "done" and disk.stat().st_nlink == 2
    abandon(move.target)
    assert domains(libvirtd) == {} and disk.stat().st_nlink == 1
    with move.source.domain() as domain:
        domain.create()


def test_a_guest_that_was_started_meanwhile_is_not_taken_over(move):
    assert stand_by(move).state == "done"
    with move.source.domain() as domain:
        domain.create()
    assert "disk open" in move.target.do(TakeOverTask, move.source.attempt, 1, True).reason
    abandon(move.target)
    assert (move.source.directory / "disk.qcow2").stat().st_nlink == 1


def test_an_old_host_keeps_a_disk_that_no_other_has_until_the_guest_is_deleted(move):
    source, disk = move.source, move.source.directory / "disk.qcow2"
    order = Order(source.instance, source.attempt, "abandon", left=move.target.attempt)
    source.orders.forget()
    source.orders.give(replace(order, lives_on=True))
    source.agent.start()
    until(lambda: "no other host has its disk" in source.agent.log.read_text(), "it to wait", 120)
    assert disk.exists() and domains(source.agent.libvirtd)
    source.orders.forget()
    source.orders.wait_for(source.orders.give(order), "cleaned")
    assert not disk.exists()


def test_a_copy_that_runs_on_after_a_takeover_is_powered_off(move):
    """As on storage without locks. The test does what the other host would."""
    old, kept = move.source.directory, move.target.agent.guests / "kept.qcow2"
    with move.source.domain() as domain:
        domain.create()
    (old / "evacuated").touch()
    (old / "disk.qcow2").rename(kept)
    (old / "seed.iso").unlink()
    move.source.agent.start()
    until(lambda: not old.exists(), "its agent to clean up", 120)
    assert domains(move.source.agent.libvirtd) == {}
    kept.unlink()
