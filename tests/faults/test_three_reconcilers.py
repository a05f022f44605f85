"""Claims and reads through HAProxy over three reconcilers, while one thing after another fails."""

import contextlib
import functools
import random
import sys

import pytest

from tests.faults.clients import Clients
from tests.faults.history import check
from tests.support.claims import holders
from tests.support.cluster import Cluster, answers
from tests.support.waiting import suspended, until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]

WITHOUT_FRESHNESS = """
from moorage_reconciler.app.front.front import Front
from moorage_reconciler.cli.main import main

async def without_asking(self):
    return True

Front._caught_up = without_asking
main()
"""


@contextlib.contextmanager
def killed(server):
    server.kill()
    yield
    server.start()


def frozen(server):
    return suspended(server.process)


def cut_from_database(how, server):
    return server.to_database.cut(how)


OF_ONE = [killed, frozen]
OF_ONE += [functools.partial(cut_from_database, how) for how in ("silent", "reset", "one-sided")]


def until_out_of_service(*servers):
    until(lambda: not any(answers(each, "/servingz") for each in servers), "it to say so")


def one_fails(fault, role, cluster, clients):
    server = cluster.active() if role == "active" else cluster.standbys()[0]
    with fault(server):
        clients.flow(1)
        until_out_of_service(server)
        clients.flow()


def parted_from_the_active_one(how, number, cluster, clients):
    active, parted = cluster.active(), cluster.standbys()[:number]
    with active.from_peers.cut(how, parted[0].process if number == 1 else None):
        until_out_of_service(*parted)
        clients.flow()


def the_active_one_is_alone(cluster, clients):
    """Only the balancer still reaches it."""
    active = cluster.active()
    with active.from_peers.cut(), active.to_database.cut():
        until_out_of_service(active)
        clients.flow()


def the_database_restarts(database, cluster, clients):
    database.stop()
    until_out_of_service(*cluster.servers)
    database.start()


def problems_of(cluster, clients):
    """What is stored is read by a reconciler that has nothing but the database to go by."""
    for server in cluster.servers:
        server.kill()
        assert "Traceback" not in server.log.read_text()
    http = cluster.servers[0].start().http
    stored = {each: frozenset(holders(http, each)) for each in clients.history.capacity}
    assert clients.odd == []
    return check(clients.history, stored)


def test_no_write_is_lost_no_read_is_stale_and_nothing_is_booked_twice(
    tmp_path, own_database_server
):
    faults = [
        *(functools.partial(one_fails, it, role) for it in OF_ONE for role in ("active", "other")),
        functools.partial(parted_from_the_active_one, "silent", 1),
        functools.partial(parted_from_the_active_one, "reset", 2),
        the_active_one_is_alone,
        *[functools.partial(the_database_restarts, own_database_server)] * 2,
    ]
    random.Random(1).shuffle(faults)
    with Cluster(tmp_path, own_database_server) as cluster:
        with Clients(cluster) as clients:
            for fault in faults:
                clients.flow()
                fault(cluster, clients)
                cluster.all_serve()
            clients.flow()
        assert problems_of(cluster, clients) == []
    history = clients.history
    assert {each.done for each in history.claims} == {True, False, None}
    counts = {name: len(each) for name, each in vars(history).items() if name != "capacity"}
    print(counts, f"{len(clients.failed)} failed")


def test_the_checker_catches_standbys_that_do_not_wait_for_the_newest_commits(tmp_path, postgres):
    with Cluster(tmp_path, postgres, program=[sys.executable, "-c", WITHOUT_FRESHNESS]) as cluster:
        clients = Clients(cluster)
        # Such a standby would answer 404 for a provider that it has yet to hear of.
        newest = f"/resource_providers/{list(clients.history.capacity)[-1]}/inventories/PGPU"
        for server in cluster.servers:
            with cluster.client(server) as http:
                until(lambda: http.get(newest).is_success, "it to catch up")
        with clients:
            clients.flow(100)
        assert {each.kind for each in problems_of(cluster, clients)} == {"stale read"}


def test_each_reconciler_is_restarted_in_turn_and_no_request_fails(tmp_path, database_server):
    with Cluster(tmp_path, database_server) as cluster:
        with Clients(cluster, directly=False) as clients:
            for role in ("active", "standby", "active", "standby", "active"):
                server = cluster.active() if role == "active" else cluster.standbys()[0]
                clients.flow()
                server.stop()
                assert server.process.returncode == 0
                clients.flow()
                server.start()
                cluster.all_serve()
        assert clients.failed == []
        assert problems_of(cluster, clients) == []
