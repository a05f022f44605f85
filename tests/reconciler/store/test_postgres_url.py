import contextlib
import traceback
from urllib.parse import quote

import psycopg
import pytest
from psycopg.conninfo import conninfo_to_dict

from moorage_common.errors import ConfigError
from moorage_reconciler.store import maintenance, revisions
from moorage_reconciler.store import postgres as postgres_store
from moorage_reconciler.store.base import Batch, StoreError
from moorage_reconciler.store.location import Location
from tests.support.postgres import Postgres
from tests.support.server import Server, run
from tests.support.waiting import free_port, until

NAME = '"東京 ☃"'


def at(url):
    return Location.parse(url, None)


@contextlib.contextmanager
def opened(url):
    with contextlib.closing(at(url).open()) as store:
        assert store.try_to_lead()
        yield store


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://",
        "postgres://me:p%40ss%2F@db:5433/my%20books",
        "postgresql://h1:5432,h2:5433/db?target_session_attrs=primary",
        "postgresql://h1,h2:5433/db",
        "postgresql://me@[2001:db8::1]:5432,[::1]/db",
        "postgresql://%2Frun%2Fpostgresql/db",
        "postgresql:///db?host=/run/postgresql&port=5433",
        "postgresql:///db?host=h1,h2&port=1,2",
        "postgresql://db:5432/db?user=me@example.com&password=a+b@c",
        "postgresql://db/db?options=-c%20timezone%3DUTC+1&ssl=true",
        "host=h1,h2 dbname=db password='a b://c'",
    ],
)
def test_a_url_means_what_it_means_to_libpq(url):
    assert at(f" {url}\n").where.parameters == conninfo_to_dict(url)


@pytest.mark.parametrize(
    ("url", "meant"),
    [
        ("postgresql+psycopg://me@db/x", "user=me host=db dbname=x"),
        ("PostgreSQL://h1:1, h2:2/x", "host=h1,h2 port=1,2 dbname=x"),
        ("postgresql://me:a/b?c#100% d@db/x", "user=me password='a/b?c#100% d' host=db dbname=x"),
        ("postgresql://me:12/34@db/x", "user=me password=12/34 host=db dbname=x"),
        ("postgresql://me@site:pw@db/x", "user=me@site password=pw host=db dbname=x"),
        ("postgresql:///x?host=h1:1&host=h2:2", "host=h1,h2 port=1,2 dbname=x"),
        ("postgresql:///?options=-c+a=b+-c+c=d&sslmode=", "options='-c a=b -c c=d'"),
    ],
)
def test_looser_spellings_are_taken(url, meant):
    assert at(url).where.parameters == conninfo_to_dict(meant)


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("postgresql://me:secret@db/x?password=secret", "postgresql://me:***@db/x"),
        ("postgres://a:1,[::1]:2/x?sslpassword=secret", "postgresql://a:1,[::1]:2/x"),
        ("host=db password=secret sslmode=require", "postgresql://:***@db/?sslmode=require"),
    ],
)
def test_a_password_is_not_shown(url, shown):
    assert str(at(url)) == shown
    assert "secret" not in repr(at(url))


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("postgresql://me:top@secret@db/x", "%40"),
        ("postgresql://me:top@a/secret@db/x", "%40"),
        ("postgresql://me:top@a?secret@db/x", "does not know"),
        ("postgresql://db/x?password=top&secret", "does not know"),
        ("postgresql://me:secret@db/x?sslmod=require", "'sslmod' .* did you mean 'sslmode'"),
        ("postgresql://me:secret/x", "port"),
        ("postgresql://me:secret@db:70000/x", "port"),
        ("postgresql://me:secret@[::1/x", "cannot be read"),
        ("postgresql://me:secret%00@db/x", "cannot be read"),
        ("postgresql://me:secret%ff@db/x", "cannot be read"),
        ("password=top secret", "cannot be read"),
        ("postgresql://me:secret@db/x?client_encoding=latin1", "client_encoding=latin1"),
        ("mssql://me:top@secret@db/x?passwd=secret", "not a database that Moorage uses"),
    ],
)
def test_a_bad_url_is_refused_without_its_password(url, cause):
    with pytest.raises(ConfigError, match=cause) as refusal:
        at(url)
    assert "secret" not in "".join(traceback.format_exception(refusal.value))


def test_a_unix_socket_is_reached(postgres):
    name, directory = postgres.new_database().rpartition("/")[2], postgres.socket_directory
    with opened(f"postgresql://moorage@{quote(directory, safe='')}:{postgres.port}/{name}"):
        url = f"postgres:///{name}?host={directory}&port={postgres.port}&user=moorage"
        assert maintenance.version(at(url)) == revisions.HEAD


def test_the_primary_is_found_behind_a_standby_and_after_a_promotion(tmp_path):
    with Postgres() as primary, Postgres(standby_of=primary) as standby:
        ports = (free_port(), standby.port, primary.port)
        url = f"postgresql://moorage:secret@{','.join(f'127.0.0.1:{p}' for p in ports)}/postgres"
        with Server(tmp_path, "--database", url) as server:
            assert server.http.put("/traits/CUSTOM_BEFORE").status_code == 201
            backup = run("moorage", "db", "backup", tmp_path / "backup.db", "--database", url)
            assert "wrote 1 records" in backup.stdout
            with pytest.raises(ConfigError, match="a standby cannot be written to"):
                at(f"{url}?target_session_attrs=standby").open()
            at(f"{url}?target_session_attrs=any").open().close()

            with psycopg.connect(standby.url(), autocommit=True) as connection:
                until(lambda: maintenance.version(at(standby.url())), "the schema to replicate")
                until(lambda: connection.execute("TABLE records").fetchone(), "the trait too")
                primary.stop()
                with pytest.raises(StoreError, match="standby"):
                    maintenance.version(at(url))
                assert maintenance.version(at(f"{url}?target_session_attrs=standby"))
                connection.execute("SELECT pg_promote()")
            until(lambda: server.http.put("/traits/CUSTOM_AFTER").is_success, "writes to resume")
            assert server.http.get("/traits/CUSTOM_BEFORE").status_code == 204
        assert "secret" not in server.log.read_text()


def test_latin1_is_refused_before_anything_is_written(postgres):
    url = postgres.new_database("LATIN1")
    with pytest.raises(ConfigError, match=r"encoding LATIN1.*createdb --encoding UTF8"):
        at(url).open()
    assert maintenance.version(at(url)) is None


def test_a_ledger_in_latin1_can_be_moved_out(postgres, tmp_path, monkeypatch):
    old, new = postgres.new_database("LATIN1"), postgres.new_database()
    with monkeypatch.context() as earlier:
        earlier.setattr(postgres_store, "check_encoding", lambda *_: None)
        with opened(old) as store:
            store.commit(Batch({("host", "h"): '"Zürich"'}))
    maintenance.backup(at(old), tmp_path / "backup.db")
    maintenance.restore(at(new), tmp_path / "backup.db", replace=False, verify=id)
    with opened(new) as store:
        assert list(store.load("host")) == ['"Zürich"']


@pytest.mark.parametrize("encoding", ["UTF8", "SQL_ASCII"])
def test_any_name_is_kept_whatever_the_client_would_default_to(postgres, encoding, monkeypatch):
    url = postgres.new_database(encoding)
    monkeypatch.setenv("PGCLIENTENCODING", "LATIN1")
    with opened(f"{url}?options=-c%20client_encoding%3DLATIN1") as store:
        store.commit(Batch({("host", NAME): NAME}))
        assert list(store.load("host")) == [NAME]
