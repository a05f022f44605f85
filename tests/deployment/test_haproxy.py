"""The recipe in the manual, and a backend that was written for Placement."""

import contextlib
import signal
import threading

import httpx
import pytest

from tests.support.claims import add_provider, claim, holders
from tests.support.cluster import Cluster
from tests.support.haproxy import haproxy
from tests.support.server import Server
from tests.support.waiting import free_port, until

pytestmark = [pytest.mark.slow, pytest.mark.mariadb]


def test_connections_are_spread_over_three_and_any_of_them_takes_claims(mariadb, tmp_path):
    with Cluster(tmp_path, mariadb) as cluster:
        with cluster.client() as http:
            host, granted, roles = add_provider(http, "h1", VCPU=1000), {}, []
        for _ in range(30):
            with cluster.client() as http:
                roles.append(http.get("/servingz").text.strip())
                guest, answer = claim(http, host, VCPU=1)
                granted[guest] = {"VCPU": 1}
                assert answer.status_code == 204 and holders(http, host) == granted
        assert (roles.count("active"), roles.count("standby")) == (10, 20)


def test_a_renewed_certificate_is_taken_up_by_the_standbys(mariadb, tmp_path):
    with Cluster(tmp_path, mariadb) as cluster:
        active, standby = cluster.active(), cluster.standbys()[0]
        host = add_provider(standby.http, "h1", VCPU=1)
        cluster.issue_certificate(active)
        active.process.send_signal(signal.SIGHUP)
        until(lambda: "reloaded the configuration" in active.log.read_text(), "the reload")
        standby.kill()  # Or it would go on using the connections that it has.
        standby.start()
        cluster.all_serve()
        assert claim(standby.http, host, VCPU=1)[1].status_code == 204


def test_the_backend_that_served_placement_needs_no_change(mariadb, tmp_path):
    port, database, statuses, done = free_port(), mariadb.new_database(), [], threading.Event()

    def keep_claiming():
        while not done.wait(0.01):
            statuses.append(claim(http, host, VCPU=1)[1].status_code)

    def claims_flow():
        wanted = len(statuses) + 30
        until(lambda: len(statuses) >= wanted, "claims")

    with contextlib.ExitStack() as stack:
        servers = [stack.enter_context(Server(tmp_path / n, "--database", database)) for n in "abc"]
        until(lambda: all(each.http.get("/").is_success for each in servers), "all to serve")
        lines = ["listen placement", f"bind 127.0.0.1:{port}", "mode http", "option httpchk GET /"]
        lines += ["option redispatch"]
        lines += [f"timeout {each} 1m" for each in ("connect", "client", "server")]
        lines += [f"server s{it.port} 127.0.0.1:{it.port} check inter 2000" for it in servers]
        log = stack.enter_context(haproxy(tmp_path, "\n".join([*lines, ""]), port))
        http = httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=60)
        stack.enter_context(http).headers = servers[0].http.headers
        host = add_provider(http, "h1", VCPU=10**6)
        (claiming := threading.Thread(target=keep_claiming)).start()
        stack.callback(claiming.join)
        stack.callback(done.set)
        claims_flow()
        assert "is DOWN" not in log.read_text()
        servers[0].stop()
        claims_flow()
        done.set()
        claiming.join()
        assert set(statuses) == {204} and len(holders(http, host)) == len(statuses)
