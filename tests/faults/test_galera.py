"""A real cluster of three nodes, with reconcilers on different ones."""

import contextlib
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from moorage_reconciler.store import lease
from moorage_reconciler.store.base import Batch, LogRow, StoreError, Superseded
from moorage_reconciler.store.location import Location
from tests.support.claims import add_provider, claim, holders
from tests.support.haproxy import haproxy
from tests.support.mariadb import MYSQLD, galera
from tests.support.server import Server
from tests.support.stores import opened
from tests.support.waiting import free_port, until

pytestmark = [
    pytest.mark.slow,
    pytest.mark.mariadb,
    pytest.mark.timeout(900),
    pytest.mark.skipif(bool(MYSQLD), reason="MySQL has no Galera"),
]


@pytest.fixture(scope="module")
def nodes():
    with galera() as cluster:
        yield cluster


def new_database(nodes):
    """Its URL on each node."""
    name = nodes[0].new_database().rpartition("/")[2]
    for node in nodes:
        until(lambda node=node: node.sql(f"SELECT 1 FROM mysql.db WHERE db = '{name}'"), "a grant")
    return [node.url(name) for node in nodes]


@contextlib.contextmanager
def any_node(nodes, url, directory):
    """A URL whose connections go round the nodes."""
    port = free_port()
    config = f"listen galera\n bind 127.0.0.1:{port}\n balance roundrobin\n option redispatch 1\n"
    config += " timeout connect 1s\n timeout client 1h\n timeout server 1h\n"
    config += "".join(f" server n{each.port} 127.0.0.1:{each.port}\n" for each in nodes)
    with haproxy(directory, config, port):
        yield nodes[0].url(url.rpartition("/")[2], port)


def ready(server):
    return server.http.get("/readyz").is_success


def test_a_row_lock_does_not_keep_another_node_from_writing(nodes):
    """Why a commit cannot just lock the lease, as it does on PostgreSQL."""
    url = new_database(nodes)[0]
    Location.parse(url, None).open().close()
    with nodes[0].connect(url) as locking, locking.cursor() as cursor:
        cursor.execute("BEGIN")
        assert cursor.execute("SELECT * FROM moorage_lease FOR UPDATE") == 1
        nodes[1].sql("SET STATEMENT wsrep_sync_wait = 7 FOR UPDATE moorage_lease SET beat = 7", url)
        assert nodes[1].sql("SELECT beat FROM moorage_lease", url) == [(7,)]


def test_a_takeover_on_another_node_undoes_a_commit_that_is_under_way(nodes, monkeypatch):
    urls = new_database(nodes)
    with opened(urls[0]) as first, opened(urls[1]) as second:
        monkeypatch.setattr(lease, "TAKEOVER_SECONDS", -1)
        with pytest.raises(StoreError, match="Deadlock"), first.transaction() as connection:
            connection.exec_driver_sql("INSERT INTO moorage_records VALUES ('host', 'h1', 'never')")
            until(second.try_to_lead, "the takeover")
        with pytest.raises(Superseded):
            first.commit(Batch({("host", "h1"): "never"}))
        assert list(second.load("host")) == []


def test_a_node_that_lags_gives_no_stale_ledger(nodes):
    urls = new_database(nodes)
    with opened(urls[0]) as first, opened(urls[2]) as second, ThreadPoolExecutor(1) as thread:
        assert list(second.load("host")) == []
        with nodes[2].connect(urls[2]) as pausing, pausing.cursor() as cursor:
            cursor.execute("FLUSH TABLES WITH READ LOCK")
            first.commit(Batch({("host", "h1"): "new"}))
            assert cursor.execute("SELECT * FROM moorage_records") == 0
            loaded = thread.submit(lambda: list(second.load("host")))
            with pytest.raises(TimeoutError):
                loaded.result(1)
        assert loaded.result() == ["new"]


def test_connections_to_any_node_make_one_ledger_and_no_commit_fails(nodes, tmp_path):
    with any_node(nodes, new_database(nodes)[0], tmp_path) as url, contextlib.ExitStack() as stack:
        with ThreadPoolExecutor(3) as threads:
            stores = list(threads.map(lambda _: Location.parse(url, None).open(), range(3)))
            for store in stores:
                stack.callback(store.close)
            leading = list(threads.map(lambda store: store.try_to_lead(), stores))
        assert sum(leading) == 1
        leader = stores[leading.index(True)]
        for number in range(1, 200):
            if number % 10 == 0:
                leader.fence()
                leader._engine.dispose()  # On to the next node.
            leader.commit(Batch({("host", "h1"): str(number)}, [LogRow("journal", [], "entry")]))
            assert list(leader.load("host")) == [str(number)]
            assert stores[number % 3].read_log("journal", [], 1, None) == [(number, "entry")]


def test_reconcilers_on_different_nodes_take_turns(nodes, tmp_path, traffic):
    urls = new_database(nodes)
    with (
        Server(tmp_path / "a", "--database", urls[0]) as active,
        Server(tmp_path / "b", "--database", urls[1]) as standby,
    ):
        claims = traffic(active, standby)
        for _ in range(4):
            claims.flows()
            active.process.send_signal(signal.SIGSTOP)
            try:
                until(lambda server=standby: ready(server), "the standby to take over")
                claims.flows()
            finally:
                active.process.send_signal(signal.SIGCONT)
            assert not ready(active)
            active, standby = standby, active
        claims.verify(active)
    assert active.log.read_text().count("sync_binlog=0") == 1


def test_one_node_may_die_and_the_last_one_grants_nothing(tmp_path, traffic):
    with galera() as nodes, contextlib.ExitStack() as stack:
        urls = new_database(nodes)
        first = stack.enter_context(Server(tmp_path / "a", "--database", urls[0]))
        url = stack.enter_context(any_node(nodes, urls[0], tmp_path))
        second = stack.enter_context(Server(tmp_path / "b", "--database", url))
        claims = traffic(first, second)
        claims.flows()
        nodes[0].stop()
        until(lambda: ready(second), "the standby to take over")
        claims.verify(second)

        host = add_provider(second.http, "h1", VCPU=8)
        guest, _ = claim(second.http, host, VCPU=1)
        assert holders(second.http, host) == {guest: {"VCPU": 1}}
        nodes[1].stop()
        assert claim(second.http, host, VCPU=1)[1].status_code == 503
        until(lambda: "WSREP" in second.log.read_text(), "the last node to refuse")
        assert not ready(second)
