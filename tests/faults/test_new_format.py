"""Reconcilers of two formats on one database: one side serves, and the other refuses."""

import signal

import pytest

from tests.support.claims import add_provider, claim, holders
from tests.support.released import RELEASES, python_of
from tests.support.server import Server, run
from tests.support.waiting import until

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("end", [signal.SIGTERM, signal.SIGSTOP], ids=lambda each: each.name)
def test_the_new_release_waits_for_the_old_one_and_then_shuts_it_out(tmp_path, postgres, end):
    released = [*python_of(RELEASES["0001"], tmp_path / "release"), "-m", "moorage_reconciler"]
    database = ("--database", postgres.new_database())
    with (
        Server(tmp_path / "a", *database, program=released) as old,
        Server(tmp_path / "b", *database, program=released) as old_standby,
        Server(tmp_path / "c", *database, config="drain = 0") as new,
        Server(tmp_path / "d", *database, config="drain = 0") as other,
    ):
        host = add_provider(old.http, "h1", VCPU=8)
        paths = ("/", "/servingz", "/readyz", "/resource_providers")
        assert {new.http.get(path).status_code for path in paths} == {503}
        assert "older reconciler" in new.http.get("/servingz").text
        assert new.http.post("/v1/heal", json={}).json()["code"] == "STANDBY"
        assert claim(new.http, host, VCPU=4)[1].status_code == 503
        before, granted = claim(old.http, host, VCPU=1)
        assert (
            granted.status_code == 204
            and "0001" in run("moorage", "db", "version", *database).stdout
        )

        old_standby.process.send_signal(signal.SIGSTOP)
        old.process.send_signal(end)
        try:
            until(lambda: all(it.http.get("/servingz").is_success for it in (new, other)))
        finally:
            for each in (old, old_standby):
                each.process.send_signal(signal.SIGCONT)
        for each in (old, old_standby) if end == signal.SIGSTOP else (old_standby,):
            assert each.process.wait(60) == 1
            assert "newer than this release's 0001" in each.log.read_text()
        after, _ = claim(other.http, host, VCPU=2)
        for each in (new, other):
            assert holders(each.http, host) == {before: {"VCPU": 1}, after: {"VCPU": 2}}
