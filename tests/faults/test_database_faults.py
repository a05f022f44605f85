import contextlib
import os
import select
import signal
import socket
import socketserver
import subprocess
import threading

import psutil
import pytest

from tests.support.mariadb import Mariadb
from tests.support.server import Server
from tests.support.waiting import until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

POSTGRES_SYNC = b"S\0\0\0\4"


def ready(server):
    return server.http.get("/readyz").is_success


@pytest.mark.parametrize("fault", [signal.SIGSTOP, signal.SIGKILL], ids=lambda each: each.name)
def test_the_active_reconciler_is_frozen_past_its_lease_or_killed(
    tmp_path, database_server, traffic, fault
):
    database = ("--database", database_server.new_database())
    with Server(tmp_path / "a", *database) as active, Server(tmp_path / "b", *database) as standby:
        claims = traffic(active, standby)
        for _ in range(4):
            claims.flows()
            active.process.send_signal(fault)
            try:
                until(lambda server=standby: ready(server), "the standby to take over")
                claims.flows()
            finally:
                active.process.send_signal(signal.SIGCONT)
            if fault == signal.SIGKILL:
                active.kill()
                active.start()
            assert not ready(active)
            active, standby = standby, active
        claims.verify(active)


def test_the_database_crashes_and_restarts(tmp_path, own_database_server, traffic):
    cluster = own_database_server
    with Server(tmp_path, "--database", cluster.new_database()) as server:
        claims = traffic(server)
        for _ in range(5):
            claims.flows()
            cluster.stop()
            until(lambda: not ready(server), "the reconciler to notice")
            cluster.start()
        claims.verify(server)


@contextlib.contextmanager
def frozen(cluster):
    first = psutil.Process(cluster.process.pid)
    first.suspend()
    processes = [first, *first.children()]
    try:
        for each in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                each.suspend()
        yield
    finally:
        for each in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                each.resume()


def test_the_database_hangs_and_holds_up_neither_answers_nor_a_stop(
    tmp_path, own_database_server, traffic
):
    cluster = own_database_server
    with Server(tmp_path, "--database", cluster.new_database()) as server:
        claims = traffic(server)
        claims.flows()
        with frozen(cluster):
            until(lambda: not ready(server), "the reconciler to notice")
        claims.flows()
        with frozen(cluster):
            server.process.terminate()
            assert server.process.wait(60) == 1
        assert "without waiting any longer" in server.log.read_text()
        assert "Traceback" not in server.log.read_text()
        claims.verify(server.start())


@pytest.mark.mariadb
@pytest.mark.skipif(os.geteuid() != 0, reason="mounting a small filesystem needs root")
def test_mariadbs_disk_is_full(tmp_path, traffic):
    disk = tmp_path / "disk"
    disk.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=400m", "moorage-test", disk], check=True)
    try:
        with (
            Mariadb("--skip-log-bin", under=disk) as database,
            Server(tmp_path, "--database", database.new_database()) as server,
        ):
            claims = traffic(server)
            claims.flows()
            with (disk / "filler").open("wb", 0) as filler, contextlib.suppress(OSError):
                while filler.write(bytes(1 << 16)):
                    pass
            until(lambda: "is full" in server.log.read_text(), "a commit to fail")
            (disk / "filler").unlink()
            claims.flows()
            database.stop()
            database.start()
            claims.verify(server)
    finally:
        subprocess.run(["umount", disk], check=True)


class Cutter(socketserver.ThreadingTCPServer):
    """Stands before the database, and cuts the connection at the COMMIT of a claim when told to."""

    daemon_threads = True

    def __init__(self, port):
        super().__init__(("127.0.0.1", 0), Relay)
        self.port = port
        self.cut = None


class Relay(socketserver.BaseRequestHandler):
    def handle(self):
        client, claiming, begun = self.request, False, False
        with socket.create_connection(("127.0.0.1", self.server.port)) as database:
            while True:
                source = select.select([client, database], [], [])[0][0]
                if not (data := source.recv(1 << 16)):
                    return None
                if source is client and (b"COMMIT\0" in data or data.endswith(b"\3COMMIT")):
                    if claiming and self.server.cut:
                        return self.cut_off(database, data)
                    claiming = begun = False
                begun |= source is client and b"BEGIN\0" in data
                claiming |= source is client and b'"allocations' in data
                if claiming and not begun and data.endswith(POSTGRES_SYNC):  # It commits by itself.
                    if self.server.cut:
                        return self.cut_off(database, data)
                    claiming = False
                (database if source is client else client).sendall(data)

    def cut_off(self, database, commit):
        how, self.server.cut = self.server.cut, None
        if how == "late":  # The reconciler sees the cut, and the commit arrives after all.
            self.request.shutdown(socket.SHUT_RDWR)
            threading.Event().wait(1)
        if how != "lost":
            database.sendall(commit)
            database.recv(1 << 16)


def test_the_connection_is_cut_during_commit(tmp_path, database_server, traffic):
    name = database_server.new_database().rpartition("/")[2]
    with Cutter(database_server.port) as cutter, contextlib.ExitStack() as stack:
        threading.Thread(target=cutter.serve_forever, daemon=True).start()
        stack.callback(cutter.shutdown)
        url = database_server.url(name, cutter.server_address[1])
        url += "?ssl_disabled=true" if isinstance(database_server, Mariadb) else "?sslmode=disable"
        server = stack.enter_context(Server(tmp_path, "--database", url))
        claims = traffic(server)
        for how in ("lost", "unanswered", "late") * 5:
            claims.flows()
            cutter.cut = how
            until(lambda: cutter.cut is None, "a commit to cut")
            until(lambda: ready(server), "the reconciler to recover")
        claims.verify(server)

        listed = f"/resource_providers/{claims.roomy}/allocations"
        in_memory = server.http.get(listed).json()
        server.stop()
        assert server.start().http.get(listed).json() == in_memory
    assert server.log.read_text().count("commit failed") >= 15
