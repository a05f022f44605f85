"""What only MariaDB could get wrong. It also takes part in test_stores.py."""

import contextlib
import shutil
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest
import trustme
from structlog.testing import capture_logs

from moorage_common.errors import ConfigError, MoorageError
from moorage_reconciler.model.errors import Invalid
from moorage_reconciler.model.table import Log
from moorage_reconciler.store import lease, maintenance, revisions
from moorage_reconciler.store.base import Batch, LogRow, StoreError
from moorage_reconciler.store.location import Location
from tests.support.ledgers import memory_ledger
from tests.support.mariadb import MYSQLD, Mariadb
from tests.support.stores import opened
from tests.support.upstream import Upstream
from tests.support.waiting import until

pytestmark = pytest.mark.mariadb

NOTES = Log("notes", str, lambda _: ())


@contextlib.contextmanager
def setting(server, name, value):
    ((old,),) = server.sql(f"SELECT @@global.{name}")
    server.sql(f"SET GLOBAL {name} = {value}")
    try:
        yield
    finally:
        server.sql(f"SET GLOBAL {name} = {old}")


def others_tables(server, url):
    names = [name for (name,) in server.sql("SHOW TABLES", url) if not name.startswith("moorage_")]
    asked = ("SHOW CREATE TABLE", "SELECT * FROM")
    return {name: [server.sql(f"{each} {name}", url) for each in asked] for name in names}


def use_in_every_way(url, directory):
    location = Location.parse(url, None)
    assert maintenance.version(location) is None
    with opened(url) as store:
        store.commit(Batch({("host", "h1 "): "kept 🚢"}, [LogRow("journal", ["É🚢"], "entry")]))
    assert maintenance.backup(location, directory / "backup.db") == 1
    with opened(url) as store:
        store.commit(Batch({("host", "h2"): "replaced"}))
    assert maintenance.restore(location, directory / "backup.db", replace=True, verify=id) == 1
    for place in (url, f"sqlite:///{directory}/backup.db"):
        with opened(place) as store:
            assert list(store.load("host")) == ["kept 🚢"]
            assert store.read_log("journal", ["É🚢"], None, None) == [(1, "entry")]
            store.commit(Batch({("host", "h1 "): None}))
            assert list(store.load("host")) == []


def test_other_tables_in_the_database_are_left_alone(mariadb, tmp_path):
    url = mariadb.new_database() + "?charset=utf8"
    for name in ("alembic_version", "resource_providers", "records", "lease"):
        mariadb.sql(f"CREATE TABLE {name} (version_num VARCHAR(32) PRIMARY KEY)", url)
        mariadb.sql(f"INSERT INTO {name} VALUES ('a082b8bb98d0')", url)
    before = others_tables(mariadb, url)
    with capture_logs() as said:
        use_in_every_way(url, tmp_path)
    assert others_tables(mariadb, url) == before
    assert ["moorage import" in each["event"] for each in said] == [True]


@pytest.mark.slow
def test_placement_goes_on_in_a_database_that_it_shares(mariadb, tmp_path):
    url = mariadb.new_database()
    with Upstream(tmp_path / "first", "--database", url) as placement:
        assert placement.http.post("/resource_providers", json={"name": "theirs"}).is_success
        before = others_tables(mariadb, url)
        assert {"alembic_version", "allocations"} <= before.keys()
        use_in_every_way(url, tmp_path)
        assert others_tables(mariadb, url) == before
    with Upstream(tmp_path / "again", "--database", url) as placement:
        (provider,) = placement.http.get("/resource_providers").json()["resource_providers"]
        assert provider["name"] == "theirs"


def test_nothing_is_acknowledged_while_commits_are_not_flushed(mariadb):
    url, cause = mariadb.new_database(), "innodb_flush_log_at_trx_commit=2, .* set it to 1"
    with opened(url) as store:
        with setting(mariadb, "innodb_flush_log_at_trx_commit", 2):
            with pytest.raises(ConfigError, match=cause), opened(url):
                pass
            with pytest.raises(StoreError, match=cause):
                store.commit(Batch({("host", "h1"): "refused"}))
            assert maintenance.version(Location.parse(url, None)) == revisions.HEAD
        store.fence()
        assert list(store.load("host")) == []


def test_a_server_that_was_demoted_vouches_for_nothing(mariadb):
    url = mariadb.new_database()
    with opened(url) as holder, opened(url) as standby:
        beyond = holder.head._replace(offset=1)
        asks = [
            holder.confirm,
            *(partial(standby.commits_after, at) for at in (holder.head, beyond)),
        ]
        assert [bool(ask()) for ask in asks] == [False, True, False]
        with setting(mariadb, "read_only", 1):
            for ask in asks:
                with pytest.raises(StoreError, match="read_only"):
                    ask()
        assert [bool(ask()) for ask in asks] == [False, True, False]


@pytest.mark.slow
def test_a_binary_log_that_is_not_flushed_is_refused():
    with Mariadb("--log-bin=binlog", "--sync-binlog=0") as server:
        url = server.new_database()
        with pytest.raises(ConfigError, match="sync_binlog=0"), opened(url):
            pass
        with setting(server, "sync_binlog", 1), opened(url) as store:
            assert store.leads()


@pytest.mark.slow
@pytest.mark.anyio
async def test_only_a_record_beyond_the_packet_is_refused_and_it_alone(mariadb, tmp_path):
    url = mariadb.new_database()
    with setting(mariadb, "max_allowed_packet", 4 << 20), opened(url) as store:
        worst = "'" * (store.largest_record - 2)
        async with memory_ledger(store) as ledger:
            writes = [
                ledger.write(lambda draft, note=note: draft.append(NOTES, note))
                for note in (worst, worst + "'", worst, "small")
            ]
            with pytest.raises(Invalid, match="max_allowed_packet"):
                await writes.pop(1)
            for write in writes:
                await write
            assert [note for _, note in await ledger.read_log(NOTES)] == ["small", worst, worst]
            assert ledger.failed_commits == 0
        keys = [("host", f"{number:'>2000}") for number in range(3000)]
        store.commit(Batch(dict.fromkeys(keys, worst[:1000]) | {keys[0]: worst + "''"}))
        assert len(list(store.load("host"))) == 3000
        store.commit(Batch(dict.fromkeys(keys)))
        assert list(store.load("host")) == []

    with opened(f"sqlite:///{tmp_path}/large.db") as store:
        store.commit(Batch({("host", "h1"): "x" * (9 << 20)}))
    with pytest.raises(MoorageError, match="raise its max_allowed_packet"):
        maintenance.restore(
            Location.parse(url, None), tmp_path / "large.db", replace=True, verify=id
        )
    with setting(mariadb, "max_allowed_packet", 1 << 20), pytest.raises(ConfigError, match="16M"):
        Location.parse(url, None).open()


@pytest.mark.slow
def test_the_servers_defaults_cut_nothing_short(mariadb):
    url = mariadb.new_database()
    mariadb.sql(f"ALTER DATABASE {url.rpartition('/')[2]} CHARACTER SET latin1")
    odd = ("sql_select_limit = 1", "sql_safe_updates = 1", "sql_mode = 'ANSI,NO_BACKSLASH_ESCAPES'")
    mariadb.sql("SET " + ", ".join(f"GLOBAL {each}" for each in odd))
    try:
        with opened(url) as store:
            store.commit(Batch({("host", "a\\"): "\\'🚢", ("host", "b"): ""}))
            assert sorted(store.load("host")) == ["", "\\'🚢"]
    finally:
        mariadb.sql("SET " + ", ".join(f"GLOBAL {each.split()[0]} = DEFAULT" for each in odd))


@pytest.mark.slow
def test_reconcilers_that_start_together_make_one_ledger_with_one_leader(mariadb):
    location = Location.parse(mariadb.new_database(), None)
    with ThreadPoolExecutor(4) as threads, contextlib.ExitStack() as stack:
        stores = list(threads.map(lambda _: location.open(), range(4)))
        for store in stores:
            stack.callback(store.close)
        assert sum(threads.map(lambda store: store.try_to_lead(), stores)) == 1


@pytest.mark.slow
def test_a_creation_that_was_cut_short_is_finished_but_a_damaged_ledger_is_kept(mariadb):
    url = mariadb.new_database()
    Location.parse(url, None).open().close()
    for statement in (
        "DROP TABLE moorage_records",
        *(f"DELETE FROM moorage_{each}" for each in ("alembic_version", "lease", "fence")),
    ):
        mariadb.sql(statement, url)
    with opened(url) as store:
        store.commit(Batch({("host", "h1"): "kept"}))
    mariadb.sql("DROP TABLE moorage_alembic_version", url)
    with pytest.raises(revisions.WrongSchema, match="restore a backup"), opened(url):
        pass
    assert mariadb.sql("SELECT body FROM moorage_records", url) == [("kept",)]


@pytest.mark.slow
def test_a_migration_gives_what_it_gives_on_sqlite(mariadb, tmp_path):
    released = Path(__file__).parents[2] / "formats/0001/moorage.db"
    with contextlib.closing(sqlite3.connect(shutil.copy(released, tmp_path / "old.db"))) as old:
        rows = {(kind, key): body for kind, key, body in old.execute("SELECT * FROM records")}
        recent = old.execute("SELECT kind, key, body FROM recent_changes ORDER BY number")
        rows |= {(kind, key): body for kind, key, body in recent}
    url = mariadb.new_database()
    mariadb.sql("CREATE TABLE alembic_version (version_num VARCHAR(32) PRIMARY KEY)", url)
    with opened(url) as store:
        store.commit(Batch(rows))
    mariadb.sql("UPDATE moorage_alembic_version SET version_num = '0001'", url)
    with opened(url) as store, opened(f"sqlite:///{tmp_path}/old.db") as expected:
        assert list(store.load("attempt"))
        for kind in {"attempt", *(kind for kind, _ in rows)}:
            assert sorted(store.load(kind)) == sorted(expected.load(kind))
    assert maintenance.version(Location.parse(url, None)) == revisions.HEAD
    assert mariadb.sql("SELECT * FROM alembic_version", url) == []


@pytest.mark.slow
def test_a_leader_that_is_frozen_inside_a_commit_is_replaced(mariadb, monkeypatch):
    url = mariadb.new_database()
    with opened(url) as first, opened(url) as second:
        monkeypatch.setattr(lease, "TAKEOVER_SECONDS", -1)

        def takes_over():
            with contextlib.suppress(StoreError):
                return second.try_to_lead()

        with pytest.raises(StoreError), first.transaction() as connection:
            connection.exec_driver_sql("INSERT INTO moorage_records VALUES ('host', 'h1', 'never')")
            until(takes_over, "the server to end the frozen transaction")
        assert list(second.load("host")) == []


@pytest.mark.slow
def test_a_connection_that_was_closed_while_idle_fails_no_commit(mariadb):
    url = mariadb.new_database()
    with opened(url) as store:
        ours = (
            "SELECT id FROM information_schema.processlist WHERE db = DATABASE() AND user != 'root'"
        )
        for (thread,) in mariadb.sql(ours, url):
            mariadb.sql(f"KILL {thread}")
        store.commit(Batch({("host", "h1"): "1"}))
        assert list(store.load("host")) == ["1"]


@pytest.mark.slow
def test_a_socket_and_an_option_file_are_used(mariadb, tmp_path):
    name, file = mariadb.new_database().rpartition("/")[2], tmp_path / "my.cnf"
    with opened(f"mysql+pymysql://placement:secret@/{name}?unix_socket={mariadb.socket}") as store:
        assert store.leads()
    url = (
        f"{mariadb.url(name).replace(':secret', '')}?read_default_file={file}&read_default_group=p"
    )
    file.write_text("[p]\npassword = secret\n")
    assert maintenance.version(Location.parse(url, None)) == revisions.HEAD
    file.write_text("password = secret\n")
    with pytest.raises(StoreError, match="cannot be parsed") as refusal:
        maintenance.version(Location.parse(url, None))
    assert "secret" not in str(refusal.value)


@pytest.mark.slow
def test_tls_is_verified_as_the_url_says(mariadb, tmp_path, monkeypatch):
    ca, files = trustme.CA(), {name: tmp_path / name for name in ("ca", "other", "db", "me")}
    ca.cert_pem.write_to_path(files["ca"])
    trustme.CA().cert_pem.write_to_path(files["other"])
    ca.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(files["db"])
    ca.issue_cert("me.example").private_key_and_cert_chain_pem.write_to_path(files["me"])

    def outcome(url, query, host="127.0.0.1"):
        url = f"{url.replace('127.0.0.1', host)}?{query.format(**files)}"
        try:
            with opened(url) as store, store.transaction() as connection:
                cipher = connection.exec_driver_sql("SHOW STATUS LIKE 'Ssl_cipher'").one()[1]
        except StoreError as error:
            return str(error)
        return "encrypted" if cipher else "plain"

    options = (f"--ssl-ca={files['ca']}", f"--ssl-cert={files['db']}", f"--ssl-key={files['db']}")
    with Mariadb(*options) as server:
        url = server.new_database()
        for query, host, expected in [
            ("", "127.0.0.1", "encrypted"),
            ("ssl_disabled=false", "127.0.0.1", "encrypted"),
            ("ssl_disabled=True", "127.0.0.1", "plain"),
            ("ssl_ca={ca}", "127.0.0.1", "encrypted"),
            ("ssl_ca={ca}", "localhost", "mismatch"),
            ("ssl_ca={ca}&ssl_check_hostname=false", "localhost", "encrypted"),
            ("ssl_ca={other}", "127.0.0.1", "verify failed"),
            ("ssl_ca={other}&ssl_verify_cert=false", "127.0.0.1", "encrypted"),
            ("ssl_verify_cert=true", "127.0.0.1", "verify failed"),
            ("ssl_verify_cert=true&ssl_ca={ca}", "localhost", "encrypted"),
            ("ssl_verify_identity=true&ssl_ca={ca}", "localhost", "mismatch"),
            ("ssl_cert={ca}", "127.0.0.1", "a file or login in the URL"),
        ]:
            assert expected in outcome(url, query, host), query
        monkeypatch.setenv("SSL_CERT_FILE", str(files["ca"]))
        assert outcome(url, "ssl_verify_cert=true", "localhost") == "encrypted"
        assert "mismatch" in outcome(url, "ssl_verify_identity=true", "localhost")
        server.sql("ALTER USER placement REQUIRE X509")
        assert "Access denied" in outcome(url, "ssl_ca={ca}")
        assert outcome(url, "ssl_ca={ca}&ssl_cert={me}&ssl_key={me}") == "encrypted"
    if not MYSQLD:  # MySQL makes itself a certificate.
        assert "SSL is required" in outcome(mariadb.new_database(), "ssl=true")
