import signal
import socket

import pytest

from tests.support.claims import add_provider, claim, holders
from tests.support.server import Server, run
from tests.support.waiting import until


def ready(server):
    return server.http.get("/readyz").status_code == 200


def probed(server):
    """The statuses that load balancers' usual checks get."""
    paths = ("/", "/placement", "/placement/", "/readyz")
    methods = ("GET", "HEAD", "OPTIONS")
    return {server.http.request(method, path).status_code for path in paths for method in methods}


def test_a_frozen_reconciler_is_replaced_and_wakes_as_a_standby(tmp_path, database_server):
    database = ("--database", database_server.new_database())
    with Server(tmp_path / "a", *database) as first, Server(tmp_path / "b", *database) as second:
        host = add_provider(first.http, "h1", PGPU=1)
        assert (probed(first), probed(second)) == ({200, 405}, {200, 405, 503})
        assert second.http.get("/healthz").status_code == 200
        both = {"MOORAGE_URL": f"{second.url},{first.url}", "MOORAGE_TOKEN": "admin"}
        assert run("moorage", "token", "create", "ci", "--project", "web", env=both).returncode == 0

        first.process.send_signal(signal.SIGSTOP)
        try:
            until(lambda: ready(second), "the standby to take over")
            winner, granted = claim(second.http, host, PGPU=1)
            assert granted.status_code == 204
        finally:
            first.process.send_signal(signal.SIGCONT)
        usage = first.http.get(f"/resource_providers/{host}/usages")
        assert usage.status_code == 503 or usage.json()["usages"] == {"PGPU": 1}
        assert claim(first.http, host, PGPU=1)[1].status_code in (409, 503)
        assert not ready(first)
        until(lambda: first.http.get("/servingz").text == "standby\n", "the first to stand by")
        assert claim(first.http, host, PGPU=1)[1].status_code == 409

        second.kill()
        until(lambda: ready(first), "the first to take over again")
        assert holders(first.http, host) == {winner: {"PGPU": 1}}


@pytest.fixture
def await_status(monkeypatch):
    """Waits until systemd would be given such a status."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind("")
        systemd.settimeout(60)
        monkeypatch.setenv("NOTIFY_SOCKET", "@" + systemd.getsockname()[1:].decode())

        def wait(status):
            while not systemd.recv(500).decode().startswith(f"STATUS={status}"):
                pass

        yield wait


def test_service_resumes_by_itself_after_the_database_was_down(
    tmp_path, await_status, own_database_server
):
    cluster = own_database_server
    with Server(tmp_path, "--database", cluster.new_database()) as server:
        host = add_provider(server.http, "h1", VCPU=8)
        before, _ = claim(server.http, host, VCPU=1)
        cluster.stop()
        _, refused = claim(server.http, host, VCPU=2)
        assert refused.status_code == 503 and refused.headers["Retry-After"]
        assert probed(server) == {503}
        await_status("unavailable: ")
        cluster.start()
        await_status("active")
        until(lambda: ready(server), "the reconciler to recover")
        after, _ = claim(server.http, host, VCPU=3)
        assert holders(server.http, host) == {before: {"VCPU": 1}, after: {"VCPU": 3}}
    assert "Traceback" not in server.log.read_text()
