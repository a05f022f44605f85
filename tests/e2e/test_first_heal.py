"""The main job, with a real libvirtd, a real agent and a real reconciler."""

import json
import subprocess

import pytest

from tests.support.claims import claim, holders
from tests.support.libvirtd import Libvirtd
from tests.support.server import BIN, Server, run
from tests.support.waiting import until


@pytest.fixture
def libvirtd():
    with Libvirtd() as running:
        yield running


@pytest.fixture
def server(tmp_path, libvirtd):
    config = tmp_path / "agent.toml"
    config.write_text('interval = "500ms"\nlayout = "flat"\ninventory.VCPU.allocation_ratio = 100')
    options = ["--name", "h1", "--config", config, "--libvirt-uri", libvirtd.uri]
    with Server(tmp_path, auth="token") as server:
        # No URL and no token: the agent finds the reconciler on its machine.
        command = [BIN / "moorage-agent", "run", "--state-dir", tmp_path / "agent", *options]
        with subprocess.Popen(command) as agent:
            try:
                yield server
            finally:
                agent.terminate()


def heal(server, *options):
    done = server.moorage("heal", "--json", "--grace", "0s", *options)
    findings = json.loads(done.stdout)["findings"]
    return done.returncode, {(each["consumer"], each["action"]) for each in findings}


def test_adopt_release_hold_back_and_survive(server, libvirtd):
    first = libvirtd.start_domain("first", vcpus=2, memory_mb=48)
    second = libvirtd.start_domain("second")
    until(lambda: heal(server) == (3, {(first, "adopt"), (second, "adopt")}), "both domains")
    (host,) = [
        each["uuid"] for each in server.http.get("/resource_providers").json()["resource_providers"]
    ]
    assert holders(server.http, host) == {}
    assert heal(server, "--apply")[0] == 0
    assert holders(server.http, host)[first] == {"VCPU": 2, "MEMORY_MB": 48}

    libvirtd.destroy_domain(first)
    libvirtd.remove_domain(first)
    until(lambda: heal(server) == (3, {(first, "release")}), "the orphan")
    assert server.moorage("heal", "--apply").returncode == 3, "the default grace period holds it"
    assert heal(server, "--apply")[0] == 0
    assert holders(server.http, host).keys() == {second}

    libvirtd.stop()
    until(lambda: heal(server)[0] == 4, "the agent to miss libvirtd")
    claimed = {claim(server.http, host, VCPU=1)[0] for _ in range(4)}
    for _ in range(3):
        status, actions = heal(server, "--apply")
        assert status == 4 and "release" not in {action for _, action in actions}

    for _ in range(50):
        consumer, answer = claim(server.http, host, VCPU=1)
        assert answer.status_code == 204
        claimed.add(consumer)
    server.kill()
    assert holders(server.start().http, host).keys() == claimed | {second}


def test_up_once_shows_the_tree_with_its_guests_accounted_for(libvirtd, tmp_path):
    guest = libvirtd.start_domain("web", memory_mb=48)
    done = run("moorage", "up", "--once", "--state-dir", tmp_path, "--libvirt-uri", libvirtd.uri)
    assert done.returncode == 0, done.stderr
    assert "web" in done.stdout and "] 48/" in done.stdout
    libvirtd.remove_domain(guest)

    blind = run("moorage", "up", "--once", "--state-dir", tmp_path, "--no-libvirt")
    assert blind.returncode == 0
    assert "guests are unknown on this host" in blind.stdout and "] 48/" in blind.stdout
