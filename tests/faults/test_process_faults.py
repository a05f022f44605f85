import contextlib
import os
import random
import socket
import sqlite3
import subprocess
import sys
import time

import pytest

from tests.support.server import Server, run
from tests.support.sysfs import FakeHost
from tests.support.waiting import until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]


def test_a_hundred_sigkills(tmp_path, traffic):
    chance = random.Random(1)
    with Server(tmp_path) as server:
        claims = traffic(server)
        for _ in range(100):
            claims.flows()
            time.sleep(chance.random() * 0.05)
            server.kill()
            server.start()
        claims.verify(server)


ALWAYS_TIDYING = """
from moorage_reconciler.cli.main import main
from moorage_reconciler.ledger import image_writer
from moorage_reconciler.store import folding, upkeep

folding.MOST_RECENT_CHANGES, folding.SMALLEST_SLICE, upkeep._ROWS_BETWEEN_CHECKPOINTS = 40, 4, 10
image_writer.LEAST_RECORDS = image_writer._FIRST_LOOK_SECONDS = image_writer._LOOK_SECONDS = 0
main()
"""


def test_sigkills_amid_folds_checkpoints_images_and_backups(tmp_path, traffic):
    chance = random.Random(1)
    with Server(tmp_path, program=[sys.executable, "-c", ALWAYS_TIDYING]) as server:
        claims, files = traffic(server), [server.state_dir / "moorage.db"]
        for turn in range(8):
            for _ in range(chance.randint(1, 6)):
                claims.flows()
            if turn == 4:
                files.append(tmp_path / f"{turn}.db")
                backup = run("moorage", "db", "backup", files[-1], "--state-dir", server.state_dir)
                assert backup.returncode == 0, backup.stderr
            server.kill()
            server.start()
        claims.verify(server)
    assert "wrote the image" in server.log.read_text()
    assert "cannot" not in server.log.read_text()
    for file in files:
        with contextlib.closing(sqlite3.connect(file)) as database:
            assert database.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
            assert database.execute("SELECT count(*) FROM recent_changes").fetchone() < (200,)


def test_a_second_reconciler_on_the_same_file_is_turned_away(tmp_path, traffic):
    with Server(tmp_path) as server:
        claims = traffic(server)
        database = f"sqlite:///{server.state_dir}/moorage.db"
        for where in (
            ("--state-dir", server.state_dir),
            ("--state-dir", tmp_path, "--database", database),
        ):
            second = run("moorage", "serve", "--listen", "127.0.0.1:0", *where)
            assert second.returncode == 1
            assert f"in use by another reconciler (process {server.process.pid})" in second.stderr
        claims.verify(server)


@pytest.mark.skipif(os.geteuid() != 0, reason="mounting a small filesystem needs root")
def test_a_full_disk(tmp_path, traffic):
    disk = tmp_path / "state"
    disk.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64m", "moorage-test", disk], check=True)
    try:
        with Server(tmp_path) as server:
            claims = traffic(server)
            claims.flows()
            with (disk / "filler").open("wb", 0) as filler, contextlib.suppress(OSError):
                while filler.write(bytes(4096)):
                    pass
            until(lambda: "disk is full" in server.log.read_text(), "a commit to fail")
            until(lambda: server.http.get("/resource_providers").is_success, "reads to go on")
            (disk / "filler").unlink()
            claims.flows()
            server.kill()
            claims.verify(server.start())
    finally:
        subprocess.run(["umount", disk], check=True)


def test_a_corrupt_agent_state_file(tmp_path, traffic):
    host = FakeHost(tmp_path / "host").two_nodes()
    with Server(tmp_path) as server:
        claims = traffic(server)
        options = (
            "run",
            "--once",
            "--root",
            host.root,
            "--name",
            "h1",
            "--state-dir",
            tmp_path / "a",
        )
        assert run("moorage-agent", *options, env=server.env).returncode == 0
        tree = server.http.get("/resource_providers?name=h1").json()
        state = tmp_path / "a" / "agent.json"
        good = state.read_bytes()
        for damaged in (b"", good[:20], bytes(len(good))):
            state.write_bytes(damaged)
            refused = run("moorage-agent", *options, env=server.env)
            assert refused.returncode == 1 and "is corrupt" in refused.stderr
            assert state.read_bytes() == damaged
        state.write_bytes(good)
        assert run("moorage-agent", *options, env=server.env).returncode == 0
        assert server.http.get("/resource_providers?name=h1").json() == tree
        claims.verify(server)


def test_slow_and_half_open_clients_are_dropped_and_delay_nobody(tmp_path, traffic):
    put = (
        b"PUT /allocations/6f1f6c1e-0000-4000-8000-000000000001 HTTP/1.1\r\nX-Auth-Token: admin\r\n"
        b"Content-Type: application/json\r\nContent-Length: 500\r\n\r\n{"
    )
    with Server(tmp_path) as server, contextlib.ExitStack() as stack:
        claims = traffic(server)
        idlers = []
        for beginning in (b"", b"GET /resource_providers HTTP/1.1\r\nX-Auth", put) * 100:
            idlers.append(stack.enter_context(socket.create_connection(("127.0.0.1", server.port))))
            idlers[-1].sendall(beginning)
        idlers[-1].shutdown(socket.SHUT_WR)
        claims.flows()
        for idler in idlers:
            idler.settimeout(60)
            with contextlib.suppress(ConnectionResetError):
                assert idler.recv(12) in (b"", b"HTTP/1.1 400")
        claims.verify(server)
    assert "Traceback" not in server.log.read_text()
