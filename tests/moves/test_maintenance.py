"""The guide to maintenance as it is printed, and a saved plan, with two real libvirtds."""

import json
import re

import pytest

from tests.support.guides import Guide, terminal
from tests.support.moving import Pair
from tests.support.waiting import until

pytestmark = pytest.mark.slow


def moorage(pair, *arguments):
    done = pair.server.moorage(*arguments)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def launch_on_hv1(pair, *names):
    moorage(pair, "hosts", "disable", "hv2")
    guests = [pair.launch(name) for name in names]
    moorage(pair, "hosts", "enable", "hv2")
    for guest in guests:
        path = f"/v1/projects/demo/compute/instances/{guest}/migrate"
        until(lambda p=path: pair.server.http.get(p).json()["way"] == "live", "its report", 60)
    return guests


def test_a_nights_maintenance_runs_as_printed(tmp_path):
    with (
        Pair(tmp_path, config="[inventory.VCPU]\nallocation_ratio = 4.0") as pair,
        Guide("maintenance").at(terminal(pair.server.env, tmp_path)) as guide,
    ):
        web, old = launch_on_hv1(pair, "web", "old")
        assert pair.moorage("instance", "stop", old, "--force", "--wait").returncode == 0

        def assert_on(name):
            assert (pair.states(web), pair.states(old)) == ({name: "running"}, {name: "off"})
            pair.assert_no_write_is_lost(web)

        assert "2 moves would empty hv1" in guide.follow(1)[0]
        (preview,) = guide.follow(2)
        assert re.search(r"^web +live +hv2", preview, re.M), preview
        assert re.search(r"^old +cold +hv2 +it is shut off", preview, re.M), preview
        assert_on("hv1")
        first, second = guide.follow(3)
        assert "is done: 2 moves made" in first and "It has no guests" in second
        assert_on("hv2")
        assert not pair.hosts[0].leftovers()
        assert "new firmware" in guide.follow(4)[0]
        (back,) = guide.follow(5)
        assert "is done: 2 moves made" in back
        assert re.findall(r"(move-back|drain) +done", back) == ["move-back", "drain", "drain"]
        assert back.count(" migrate ") == 4
        assert_on("hv1")
        assert not pair.hosts[1].leftovers()


def test_a_saved_plan_is_applied_once(tmp_path):
    with Pair(tmp_path) as pair:
        (web,) = launch_on_hv1(pair, "web")
        saved = tmp_path / "plan.json"
        saved.write_text(moorage(pair, "plan", "drain", "hv1", "--json"), "utf-8-sig")
        view = json.loads(moorage(pair, "plan", "apply", str(saved), "--wait", "--json"))
        assert (view["state"], view["moves"][0]["guest"]) == ("done", web)
        pair.assert_settled(web, pair.hosts[1])
        assert re.search(r"web +hv1 +hv2 +live +moved", moorage(pair, "plan", "show", view["id"]))
        again = pair.server.moorage("plan", "apply", str(saved))
        assert again.returncode == 1 and "the fleet has changed" in again.stderr
        moorage(pair, "hosts", "enable", "hv1")
        assert "is done: 1 move made" in moorage(pair, "plan", "drain", "hv2", "--apply", "--wait")
        pair.assert_no_write_is_lost(web)
