"""What each release stored opens whole."""

import contextlib
import json
import shutil
import sqlite3
from pathlib import Path

import msgspec
import pytest

from moorage_agent.launch.power import load_power
from moorage_agent.launch.records import AttemptRecords
from moorage_reconciler.ledger import codec
from moorage_reconciler.model.host import HOSTS
from moorage_reconciler.model.instance import ATTEMPTS
from moorage_reconciler.model.tables import TABLES
from moorage_reconciler.model.unbooked import UNBOOKED
from moorage_reconciler.store.location import Location
from moorage_reconciler.store.revisions import HEAD
from tests.support.agents import domain
from tests.support.launching import SimBuilder, Site
from tests.support.ledgers import reconciler
from tests.support.server import Server, run
from tests.support.sysfs import FakeHost

STORED = (*TABLES, UNBOOKED)
HERE = Path(__file__).parent


@pytest.fixture(params=sorted(path.name for path in HERE.glob("[0-9]*")))
def stored(request, tmp_path):
    return Path(shutil.copytree(HERE / request.param, tmp_path / "state"))


def within(old, new):
    """The new value, less the fields that a later release has added."""
    if isinstance(old, dict) and isinstance(new, dict):
        return {key: within(old[key], new[key]) for key in old if key in new}
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        unordered = all(isinstance(each, str) for each in old) and set(old) == set(map(str, new))
        return old if unordered else [within(*pair) for pair in zip(old, new, strict=True)]
    return new


def test_this_release_has_recorded_every_kind_of_record(tmp_path):
    shutil.copy(HERE / HEAD / "moorage.db", tmp_path)
    with contextlib.closing(Location.parse(None, tmp_path).open()) as store:
        kinds = [codec.STAMP, *(table.name for table in STORED)]
        assert [kind for kind in kinds if not list(store.load(kind))] == []


def test_no_stored_field_is_dropped(stored):
    with contextlib.closing(Location.parse(None, stored).open()) as store:
        for table in STORED:
            for body in list(store.load(table.name)):
                (record,) = codec.decode(table.record, [body])
                assert within(json.loads(body), json.loads(codec.encode(record))) == json.loads(
                    body
                )
    builds = stored / "agent/builds"
    (file,), (build,) = builds.glob("*.json"), AttemptRecords(builds, lambda: None).all()
    for path, read in ((file, build), (builds / "power", load_power(builds / "power"))):
        written = json.loads(path.read_text())
        assert within(written, json.loads(msgspec.json.encode(read))) == written


@pytest.mark.anyio
async def test_a_restored_database_gives_the_recorded_answers(stored, database_url):
    assert (
        run(
            "moorage", "db", "restore", stored / "moorage.db", "--database", database_url
        ).returncode
        == 0
    )
    with contextlib.closing(Location.parse(database_url, None).open()) as store:
        assert store.try_to_lead()
        async with reconciler(store=store) as (_, http):
            for path, recorded in json.loads((stored / "answers.json").read_text()).items():
                assert within(recorded, (await http.get(path)).json()) == recorded, path


@pytest.mark.anyio
@pytest.mark.parametrize("recent", [False, True])
async def test_a_launch_in_flight_completes_and_an_older_guest_is_deleted(stored, recent):
    if recent:
        with contextlib.closing(sqlite3.connect(stored / "moorage.db")) as database, database:
            launches = "FROM records WHERE kind IN ('instance', 'build', 'attempt')"
            database.execute(f"INSERT INTO recent_changes (kind, key, body) SELECT * {launches}")
            database.execute(f"DELETE {launches}")
    site = Site()
    with contextlib.closing(Location.parse(None, stored).open()) as site.store:
        async with site.started():
            fleet = site.parts.ledger.fleet
            (ordered,) = (each for each in fleet.all(ATTEMPTS) if each.order)
            for host in fleet.all(HOSTS):
                if host.tree.launches:
                    site.hosts[host.name] = SimBuilder(host.name, host.reported or host.tree)
            built = (await site.show("db"))["id"]
            home = site.hosts[(await site.show("db"))["host"]].start(domain("db", uuid=built))
            home.built.add(built)
            await site.build()
            assert (await site.show("building"))["status"] == "ACTIVE"
            assert site.hosts[fleet.get(HOSTS, ordered.host).name].stages[ordered.id] == "active"
            await site.delete(built)
            await site.build()
            assert home.destroyed == [built] and built not in site.claims


@pytest.mark.anyio
async def test_a_class_quota_counts_the_guests_that_a_release_stored(stored):
    site = Site()
    with contextlib.closing(Location.parse(None, stored).open()) as site.store:
        async with site.started():
            await site.http.put("/v1/projects/web/compute/quota", json={"resources": {"PGPU": 1}})
            await site.flavor("gpu", specs={"resources:PGPU": "1"})
            assert "PGPU (1 of 1 in use" in (await site.ask(flavor="gpu")).json()["message"]


def test_an_agent_keeps_its_id_and_its_credential(stored, tmp_path):
    host_id = json.loads((stored / "agent/agent.json").read_text())["hostId"]
    options = ["--name", "enrolled", "--root", FakeHost(tmp_path / "host").two_nodes().root]
    options += ["--state-dir", stored / "agent"]
    with Server(tmp_path, auth="token") as server:
        env = {"MOORAGE_URL": server.url, "XDG_STATE_HOME": "/absent"}
        assert run("moorage-agent", "run", "--once", *options, env=env).returncode == 0
        assert server.http.get("/v1/hosts/enrolled").json()["id"] == host_id
