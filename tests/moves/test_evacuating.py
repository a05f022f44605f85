"""`moorage hosts evacuate` with the real reconciler, agents, libvirtds and the counting guest."""

import json
import os
import shutil
import signal

import pytest

from tests.support.builders import domains
from tests.support.counting import assert_no_write_is_lost, printed
from tests.support.guides import Guide, terminal
from tests.support.moving import Pair
from tests.support.waiting import until

pytestmark = pytest.mark.slow

QUICK = {"config": 'interval = "1s"'}
AGAIN = '[launch]\nagent_wait = "5s"\nshutdown_timeout = "1s"\n[evacuation]\nlock_wait = "2s"\n'


def evacuate(pair, host, *options):
    return pair.server.moorage("hosts", "evacuate", host.name, *options)


def until_silent(pair, host):
    path = f"/v1/hosts/{host.name}/evacuation"
    until(lambda: pair.server.http.get(path).json()["silent"], "it to count as silent", 120)


def cut_power(host):
    """Its agent and its guests. Its libvirtd stands for that of the host when it is back."""
    host.kill()
    with host.libvirtd.connect() as connection:
        for each in connection.listAllDomains():
            if each.isActive():
                each.suspend()  # As a guest flushes what it means to keep.
                os.kill(qemu_of(host, each.name()), signal.SIGKILL)
    until(lambda: set(domains(host.libvirtd).values()) == {"off"}, "its guests to die")


def qemu_of(host, name):
    (file,) = (host.libvirtd.directory / "run/libvirt/qemu/run").glob(f"{name}.pid")
    return int(file.read_text())


def assert_cannot_start(host, guest):
    import libvirt

    with (
        host.libvirtd.connect() as connection,
        pytest.raises(libvirt.libvirtError, match="o such"),
    ):
        connection.lookupByUUIDString(guest).create()


def test_fence_dummy_proves_it_off_and_no_write_is_lost(tmp_path):
    (power := tmp_path / "power").write_text("on")
    fence = f'agent = "fence_dummy"\noptions = {{ status_file = "{power}" }}\n'
    config = AGAIN + "".join(f"[evacuation.fence.hv{n}]\n{fence}" for n in (1, 2))
    with Pair(tmp_path, "nfs", reconciler=config, **QUICK) as pair:
        guest = pair.launch()
        dead, heir, old = pair.home_of(guest), pair.other_than(guest), pair.directory_of(guest)
        refused = evacuate(pair, dead, "--apply", "--fenced")
        assert refused.returncode == 1 and "still reports" in refused.stderr
        pair.count_of(guest, 300)
        cut_power(dead)
        last = printed(old / "console.log")[-1]
        until_silent(pair, dead)
        preview = evacuate(pair, dead)
        assert "restartable" in preview.stdout and "fence_dummy powers" in preview.stdout
        assert power.read_text() == "on"
        inode = (old / "disk.qcow2").stat().st_ino

        done = evacuate(pair, dead, "--apply", "--wait", "--json")
        assert done.returncode == 0, done.stderr
        assert [(e["fate"], e["to"]) for e in json.loads(done.stdout)["guests"]] == [
            ("moved", heir.name)
        ]
        assert (power.read_text(), domains(heir.libvirtd)) == ("off", {guest: "running"})
        disk = pair.directory_of(guest) / "disk.qcow2"
        # It counts from 1 again, so it has yet to reach what it last wrote before it died.
        assert disk.stat().st_ino == inode
        assert_no_write_is_lost(disk, last - 1)
        assert_cannot_start(dead, guest)

        dead.start()
        until(lambda: not old.exists(), "the old host to clean up", 120)
        pair.assert_settled(guest, heir)
        pair.count_of(guest, pair.count_of(guest))
        assert disk.stat().st_ino == inode and pair.tenant.drift(guest) == []
        history = pair.server.moorage("history").stdout
        assert all(each in history for each in ("found it off", "was evacuated", "is void"))
        moved = pair.moorage("instance", "migrate", guest, "--wait")
        assert moved.returncode == 0, moved.stderr
        pair.assert_settled(guest, dead)


def test_the_guide_to_a_dead_host_runs_as_printed(tmp_path):
    with (
        Pair(tmp_path, "nfs", reconciler=AGAIN, **QUICK) as pair,
        Guide("dead-host").at(terminal(pair.server.env, tmp_path)) as guide,
    ):
        dead, heir = pair.hosts
        pair.server.moorage("hosts", "disable", heir.name)
        guest = pair.launch()
        pair.server.moorage("hosts", "enable", heir.name)
        old = pair.directory_of(guest)
        cut_power(dead)
        until_silent(pair, dead)
        for step in (1, 2, 3, 4):
            guide.follow(step)
        assert domains(heir.libvirtd) == {guest: "running"}

        dead.start()
        until(lambda: not old.exists(), "the old host to clean up", 120)
        until(lambda: pair.server.moorage("heal").returncode == 0, "both hosts' reports", 120)
        guide.follow(5)
        dead.kill()
        guide.follow(6)
        assert [e["name"] for e in pair.server.http.get("/v1/hosts").json()["hosts"]] == ["hv2"]
        pair.assert_settled(guest, heir)


def test_a_guest_that_still_runs_is_not_started_twice(tmp_path):
    with Pair(tmp_path, "nfs", reconciler=AGAIN, **QUICK) as pair:
        guest = pair.launch()
        home = pair.home_of(guest)
        home.kill()
        until_silent(pair, home)
        done = evacuate(pair, home, "--apply", "--fenced", "--wait")
        assert done.returncode == 1 and "may not be off" in " ".join(done.stdout.split())
        until(lambda: len(home.leftovers()) == 1, "the other host to clean up", 120)
        home.start()
        until(lambda: pair.tenant.show(guest)["powerState"] == "running", "it to be heard", 120)
        pair.assert_settled(guest, home)
        pair.assert_no_write_is_lost(guest)


def test_a_stopped_uefi_guest_outlasts_a_restart_and_a_restore(tmp_path):
    with Pair(tmp_path, "folder", reconciler=AGAIN, **QUICK) as pair:
        pair.tenant.add("flavors", name="small", vcpus=1, ramMb=128, diskGb=1)
        image = pair.images.add(bytes(1024**2))
        pair.tenant.add("images", name="uefi", firmware="uefi", **image)
        guest = pair.tenant.create("web", flavor="small", image="uefi")
        pair.tenant.wait_for(guest, "ACTIVE")
        assert pair.moorage("instance", "stop", guest, "--force", "--wait").returncode == 0
        dead, heir, old = pair.home_of(guest), pair.other_than(guest), pair.directory_of(guest)
        with (old / "nvram.fd").open("r+b") as file:
            file.seek(-8, os.SEEK_END)
            file.write(b"its own!")
        kept = {name: (old / name).read_bytes() for name in ("nvram.fd", "disk.qcow2")}
        dead.kill()
        pair.server.kill()
        backup = shutil.copytree(tmp_path / "reconciler", tmp_path / "backup")
        pair.server.start()
        until_silent(pair, dead)
        done = evacuate(pair, dead, "--apply", "--fenced", "--wait")
        assert done.returncode == 0 and "it stays off" in done.stdout, done.stderr
        new = pair.directory_of(guest)
        assert {name: (new / name).read_bytes() for name in kept} == kept
        assert guest.encode() in (new / "seed.iso").read_bytes()
        assert_cannot_start(dead, guest)

        pair.server.kill()
        for each in (tmp_path / "reconciler").rglob("moorage.db*"):
            each.unlink()
        shutil.copytree(backup, tmp_path / "reconciler", dirs_exist_ok=True)
        pair.server.start()
        dead.start()
        until(lambda: not old.exists(), "the old host to clean up unasked", 120)
        assert pair.states(guest) == {heir.name: "off"}
        assert {name: (new / name).read_bytes() for name in kept} == kept

        def is_followed():
            pair.server.moorage("heal", "--grace", "0s", "--apply")
            return pair.home_of(guest) is heir

        until(is_followed, "heal to find it", 120)
        started = pair.moorage("instance", "start", guest, "--wait")
        assert started.returncode == 0, started.stderr
        assert pair.states(guest) == {heir.name: "running"}
