import contextlib
import json
import shutil
from pathlib import Path

import pytest
from typer.testing import CliRunner

from moorage_reconciler.cli.commands import db as db_commands
from moorage_reconciler.cli.program import app
from moorage_reconciler.store import maintenance
from moorage_reconciler.store.base import Batch
from moorage_reconciler.store.location import Location
from moorage_reconciler.store.revisions import HEAD
from moorage_reconciler.store.sqlite import SqliteStore
from tests.support.claims import add_provider, claim, holders
from tests.support.server import Server, run


def db(*arguments):
    return run("moorage", "db", *arguments)


def test_an_online_backup_crosses_to_a_database_server_and_back(tmp_path, database_server):
    first, second = tmp_path / "first.db", tmp_path / "second.db"
    url = database_server.new_database()
    with Server(tmp_path / "sqlite") as server:
        host = add_provider(server.http, "h1", VCPU=8)
        guest, _ = claim(server.http, host, VCPU=2)
        assert db("backup", first, "--state-dir", server.state_dir).returncode == 0
        in_use = db("restore", first, "--state-dir", server.state_dir, "--force")
        assert in_use.returncode == 1 and "in use by another reconciler" in in_use.stderr

    assert db("restore", first, "--database", url).returncode == 0
    with Server(tmp_path / "moved", "--database", url) as moved:
        later, _ = claim(moved.http, host, VCPU=1)
        assert db("backup", second, "--database", url).returncode == 0

    occupied = db("restore", second, "--state-dir", server.state_dir)
    assert occupied.returncode == 1 and "--force" in occupied.stderr
    assert db("restore", second, "--state-dir", server.state_dir, "--force").returncode == 0
    with Server(tmp_path / "sqlite") as back:
        assert holders(back.http, host) == {guest: {"VCPU": 2}, later: {"VCPU": 1}}


def test_sync_creates_the_schema_that_version_shows(database_url):
    assert db("sync", "--database", database_url).returncode == 0
    shown = json.loads(db("version", "--database", database_url, "--json").stdout)
    assert shown["database"] == shown["program"] is not None


def test_mistakes_are_named_and_overwrite_nothing(tmp_path):
    notes = tmp_path / "notes.txt"
    notes.write_text("not a database, " * 20)
    state = ("--state-dir", tmp_path / "state")
    for arguments, cause in [
        (("version", *state), "there is no database"),
        (("restore", notes, *state), "notes.txt cannot be restored: file is not a database"),
        (("restore", tmp_path / "absent", *state), "No such file"),
        (("backup", notes, *state), "exists already"),
        (("sync", "--database", "mssql://me:secret@db/x"), "mssql://me:***@db/x is not a database"),
    ]:
        done = db(*arguments)
        assert (done.returncode, cause in done.stderr) == (1, True), done.stderr
    assert notes.read_text().startswith("not a database")


def test_a_ledger_whose_reconciler_stops_meanwhile_is_restored_whole(tmp_path, monkeypatch):
    live, target = SqliteStore(tmp_path / "live #1?.db"), tmp_path / "target.db"
    live.commit(Batch({("other", "key"): "{}"}))
    copy = shutil.copyfile
    monkeypatch.setattr(shutil, "copyfile", lambda *files: (copy(*files), live.close())[0])
    with contextlib.closing(live):
        count = maintenance.restore(Location(target), Path(live.shown), replace=False, verify=id)
    assert count == 1


def test_a_copied_ledger_is_restored_without_writing_beside_it(tmp_path):
    (shelf := tmp_path / "shelf").mkdir()  # Such as a medium that is mounted read-only.
    with contextlib.closing(SqliteStore(tmp_path / "live.db")) as live:
        live.commit(Batch({("other", "key"): "{}"}))
        files = {Path(shutil.copy(tmp_path / each, shelf)) for each in ("live.db", "live.db-wal")}
    target = Location(tmp_path / "target.db")
    assert maintenance.restore(target, shelf / "live.db", replace=False, verify=id) == 1
    assert set(shelf.iterdir()) == files


def test_a_restore_marks_the_launches_that_its_backup_has_under_way(tmp_path):
    backup = Path(__file__).parents[2] / "formats" / HEAD / "moorage.db"
    assert db("restore", backup, "--state-dir", tmp_path).returncode == 0
    with contextlib.closing(SqliteStore(tmp_path / "moorage.db")) as store:
        instances = list(map(json.loads, store.load("instance")))
    assert [each["name"] for each in instances if each.get("restored")] == ["building"]


def test_a_crashed_ledger_is_restored_whole_even_over_a_damaged_one(tmp_path):
    with Server(tmp_path / "crashed") as crashed:
        host = add_provider(crashed.http, "h1", VCPU=8)
        guest, _ = claim(crashed.http, host, VCPU=2)
        crashed.kill()
    target = Server(tmp_path / "target")
    target.state_dir.mkdir()
    (target.state_dir / "moorage.db").write_text("damaged " * 1000)
    restore = ("restore", crashed.state_dir / "moorage.db", "--state-dir", target.state_dir)
    assert "is damaged; add --force" in db(*restore).stderr
    assert db(*restore, "--force").returncode == 0
    assert next(target.state_dir.glob("*.damaged-*")).read_text().startswith("damaged")
    with target:
        assert holders(target.http, host) == {guest: {"VCPU": 2}}


@pytest.mark.parametrize("file", ["database.url", "reconciler.toml"])
def test_the_services_state_directory_means_the_services_database(tmp_path, monkeypatch, file):
    def synced(*options):
        return CliRunner().invoke(app, ["db", "sync", *map(str, options)]).stdout

    state, config, moved = tmp_path / "state", tmp_path / "reconciler.toml", tmp_path / "moved.db"
    monkeypatch.setattr(db_commands, "SYSTEM_STATE_DIR", state)
    monkeypatch.setattr(db_commands, "SERVICE_CONFIG", config)
    config.touch()
    assert synced("--config", config).startswith(f"{state}/moorage.db ")
    url = f"sqlite:///{moved}"
    (tmp_path / file).write_text(f"{url}\n" if file == "database.url" else f'database = "{url}"')
    for options in (("--state-dir", state), ("--config", config)):
        assert synced(*options).startswith(f"{moved} ")
    assert synced("--state-dir", tmp_path / "other").startswith(f"{tmp_path}/other/")
