"""`moorage doctor`, on real reconcilers and databases."""

import contextlib
import json
import shlex
import socket
import sqlite3
from datetime import UTC, datetime, timedelta

import psycopg
import pytest
import trustme

from moorage_common.doctor.reaching import check_reconcilers
from moorage_reconciler.cli.commands.db import DatabaseOptions
from moorage_reconciler.cli.doctor.control_node import check_control_node
from moorage_reconciler.cli.doctor.fleet import check_fleet
from moorage_reconciler.store import maintenance
from moorage_reconciler.store.checkup import check_database
from moorage_reconciler.store.location import Location
from tests.support.doctor import problems, serving_tls
from tests.support.mariadb import Mariadb
from tests.support.postgres import Postgres
from tests.support.server import Server, run
from tests.support.sysfs import FakeHost
from tests.support.waiting import free_port, until


def test_a_control_node_is_checked_and_left_as_it_was(tmp_path, monkeypatch):
    with Server(tmp_path, auth="token") as server:
        command = ["doctor", "reconciler", "--state-dir", server.state_dir]
        done = run("moorage", *command, "--json")
        checks = json.loads(done.stdout)["checks"]
        # The tests' own directory may be in memory.
        statuses = {e["name"]: e["status"] for e in checks if "tmpfs" not in e["detail"]}
        assert set(statuses.values()) == {"ok"}
        assert statuses.keys() >= {"database", "format", "reconciler", "hosts", "drift"}

        where = ["--root", FakeHost(tmp_path / "h").two_nodes(), "--state-dir", tmp_path / "agent"]
        run("moorage-agent", "run", "--once", "--no-libvirt", "--name=h1", *where, env=server.env)
        commits = server.http.get("/metrics").text.split("\nmoorage_commits_total ")[1][:4]
        done = run("moorage", *command)
        assert done.returncode == 3
        assert (
            "partly unreadable: h1" in done.stdout
            and "Fix: run `moorage doctor` there" in done.stdout
        )
        assert f"\nmoorage_commits_total {commits}" in server.http.get("/metrics").text

        monkeypatch.setenv("MOORAGE_TOKEN", "wrong")
        assert "MOORAGE_TOKEN" in problems(check_fleet(server.url))["hosts", "warning"]
    monkeypatch.delenv("MOORAGE_TOKEN")
    done = run("moorage", *command)
    assert (done.returncode, "none was found running" in done.stdout) == (4, True)


def test_a_host_is_checked_by_the_agent_s_own_program(tmp_path):
    (config := tmp_path / "agent.toml").write_text("intervall = '1m'")
    where = ["--config", config, "--state-dir", tmp_path / "state"]
    done = run("moorage", "doctor", "host", *where, "--url", f"http://127.0.0.1:{free_port()}")
    assert done.returncode == 4
    for expected in ("This host:", "did you mean 'interval'", "no answer", "no agent has run"):
        assert expected in done.stdout
    assert list(tmp_path.iterdir()) == [config]


@pytest.mark.parametrize(
    ("text", "name", "cause"),
    [
        ("lisen = 1", "configuration", "did you mean 'listen'"),
        ("listen = '0.0.0.0:0'", "configuration", "unencrypted"),
        ("listen = '8778'", "configuration", "HOST:PORT"),
        ("listen = '127.0.0.1:0'\ntls = {cert = 'none.pem', key = 'none.key'}", "TLS", "none.pem"),
        ("listen = '127.0.0.1:0'", "database", "there is no database"),
    ],
)
def test_what_would_stop_a_start_is_named(tmp_path, text, name, cause):
    (config := tmp_path / "reconciler.toml").write_text(text)
    found = problems(check_control_node(DatabaseOptions(None, tmp_path / "state", config)))
    assert cause in found[name, "failed"]
    assert list(tmp_path.iterdir()) == [config]


@pytest.mark.parametrize(("days", "status"), [(-1, "failed"), (10, "warning"), (90, None)])
def test_a_certificate_is_missed_before_it_expires(tmp_path, monkeypatch, days, status):
    authority, until = trustme.CA(), datetime.now(UTC) + timedelta(days=days)
    issued = authority.issue_cert("127.0.0.1", not_after=until)
    issued.private_key_and_cert_chain_pem.write_to_path(pem := tmp_path / "server.pem")
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    config = tmp_path / "reconciler.toml"
    config.write_text(f"listen = '127.0.0.1:0'\ntls = {{cert = '{pem}', key = '{pem}'}}")
    found = problems(check_control_node(DatabaseOptions(None, tmp_path, config)))
    assert [each for name, each in found if name == "TLS"] == [status] * bool(status)
    with serving_tls(issued) as url:
        assert "MOORAGE_CA_FILE" in problems(check_reconcilers(url))["reconciler", "failed"]
        monkeypatch.setenv("MOORAGE_CA_FILE", str(tmp_path / "ca.pem"))
        found = problems(check_reconcilers(url))
        assert [(each, "renew it" in said) for (_, each), said in found.items()] == [
            (status, True)
        ] * bool(status)
        if days > 30:
            other = problems(check_reconcilers(url.replace("127.0.0.1", "localhost")))
            assert "made out to" in other["reconciler", "failed"]
            one_down = problems(check_reconcilers(f"http://127.0.0.1:{free_port()}, {url}"))
            assert list(one_down) == [("reconciler", "warning")]


def test_a_damaged_or_newer_file_is_not_passed(tmp_path):
    maintenance.sync(location := Location(path := tmp_path / "moorage.db"))
    with contextlib.closing(sqlite3.connect(path)) as connection, connection:
        connection.execute("UPDATE alembic_version SET version_num = '9999'")
    assert "upgrade Moorage" in problems(check_database(location))["format", "failed"]
    path.write_bytes(path.read_bytes()[:8192] + b"\xff" * 8192 + path.read_bytes()[16384:])
    said = problems(check_database(location))["database", "failed"]

    maintenance.sync(other := Location(tmp_path / "other.db"))
    maintenance.backup(other, backup := tmp_path / "backup.db")
    done = run(*shlex.split(said.split("`")[1].replace("FILE", str(backup))))
    assert done.returncode == 0, done.stderr
    assert not {"database", "format"} & {name for name, _ in problems(check_database(location))}


@pytest.mark.parametrize("bad", [",", "http://[x", "control:8778", "http://me:secret@h:port"])
def test_a_url_that_no_agent_would_take_fails(bad):
    for listed in (bad, f"http://127.0.0.1:{free_port()},{bad}" if bad != "," else bad):
        [check] = check_reconcilers(listed)
        assert (check.status, check.fix) == ("failed", "correct --url or MOORAGE_URL")
        assert "secret" not in check.detail


def test_only_a_lease_that_is_renewed_counts_as_active(database_server, tmp_path):
    location = Location.parse(url := database_server.new_database(), tmp_path)
    assert "no ledger yet" in problems(check_database(location))["format", "warning"]
    assert maintenance.version(location) is None
    with Server(tmp_path, "--database", url) as server:
        [active] = [each for each in check_database(location) if each.name == "active"]
        assert (active.status, socket.gethostname() in active.detail) == ("ok", True)
        with Server(tmp_path / "standby", "--database", url, config="drain = 0") as standby:
            said = [f"{standby.url} stands by", f"{server.url} is active"]
            urls = f"{standby.url},{server.url}"
            until(lambda: [each.detail for each in check_reconcilers(urls)] == said, "their roles")
        server.kill()
    assert "stopped renewing" in problems(check_database(location))["active", "failed"]


def test_postgres_that_does_not_flush_is_named(tmp_path):
    with Postgres() as server:
        location = Location.parse(server.new_database(), tmp_path)
        with psycopg.connect(server.url(), autocommit=True) as connection:
            connection.execute("ALTER SYSTEM SET fsync = off")
        server.stop()
        assert "start its server" in problems(check_database(location))["database", "failed"]
        server.start()
        assert "SET fsync = on" in problems(check_database(location))["durability", "failed"]


@pytest.mark.slow
@pytest.mark.mariadb
def test_mariadb_that_does_not_flush_is_named(tmp_path):
    with Mariadb() as server:
        location = Location.parse(server.new_database(), tmp_path)
        server.sql("SET GLOBAL innodb_flush_log_at_trx_commit = 2")
        assert "set it to 1" in problems(check_database(location))["durability", "failed"]
