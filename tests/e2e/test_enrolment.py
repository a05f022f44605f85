import json
import signal
import socket
import stat
import subprocess

import pytest

from tests.support.server import BIN, Server, run
from tests.support.sysfs import FakeHost
from tests.support.waiting import free_port, until


@pytest.fixture
def server(tmp_path):
    FakeHost(tmp_path / "host").two_nodes()
    with Server(tmp_path, auth="token") as running:
        yield running


def agent(server, name, token="", command=None):
    options = ["--state-dir", server.directory / name, "--url", server.url]
    if command is None:
        options += ["--once", "--name", name, "--root", server.directory / "host"]
    env = {"MOORAGE_TOKEN": token, "XDG_STATE_HOME": "/absent"}
    return run("moorage-agent", command or "run", *options, env=env)


def join_token(server, *options):
    return server.moorage("token", "join", *options).stdout.strip()


def test_a_host_enrols_rotates_is_revoked_and_enrols_again(server):
    assert "moorage token join" in agent(server, "h1").stderr
    token = join_token(server)
    assert agent(server, "h1", token).returncode == 0
    assert agent(server, "h2", token).returncode == 1, "it had one use"
    file = server.directory / "h1" / "credential"
    assert stat.S_IMODE(file.stat().st_mode) == 0o600

    old = file.read_text().strip()
    assert agent(server, "h1", command="rotate").returncode == 0
    assert server.http.get("/v1/whoami", headers={"X-Auth-Token": old}).status_code == 401
    file.rename(file.with_suffix(".next"))  # As if it had died before it heard the answer.
    file.write_text(old)
    assert agent(server, "h1").returncode == 0

    tokens = json.loads(server.moorage("token", "list", "--json").stdout)["tokens"]
    (credential,) = [each for each in tokens if each["policy"] == "host"]
    server.moorage("token", "revoke", credential["id"])
    assert agent(server, "h1").returncode == 1
    assert "--host h1" in agent(server, "h1", join_token(server)).stderr
    assert agent(server, "h1", join_token(server, "--host", "h1")).returncode == 0


def test_the_daemon_tells_systemd_and_keeps_its_configuration_over_a_bad_one(server, tmp_path):
    def reload(text):
        config.write_text(text)
        daemon.send_signal(signal.SIGHUP)
        heard = iter(lambda: systemd.recv(2000), b"READY=1")
        assert any(each.startswith(b"RELOADING=1") for each in list(heard))

    def providers():
        return len(server.http.get("/resource_providers").json()["resource_providers"])

    config = tmp_path / "agent.toml"
    config.write_text("")
    command = [BIN / "moorage-agent", "run", "--root", tmp_path / "host", "--config", config]
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(f"\0moorage-test-{(port := free_port())}")
        systemd.settimeout(60)
        env = server.env | {"NOTIFY_SOCKET": f"@moorage-test-{port}"}
        with subprocess.Popen([*command, "--state-dir", tmp_path / "agent"], env=env) as daemon:
            try:
                assert systemd.recv(2000) == b"READY=1"
                until(lambda: providers() == 3, "the NUMA tree")
                reload('layout = "falt"')
                assert providers() == 3
                reload('layout = "flat"')
                until(lambda: providers() == 1, "the flat tree")
            finally:
                daemon.terminate()
    assert daemon.returncode == 0
