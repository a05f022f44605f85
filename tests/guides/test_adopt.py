import re

import pytest

from tests.support.guides import Guide, terminal
from tests.support.ledgers import uuid_of
from tests.support.server import Server, run
from tests.support.sysfs import FakeHost

pytest.importorskip("libvirt", reason="needs moorage[libvirt]")

DOMAIN = """<domain type='test'><name>{}</name><uuid>{}</uuid>
    <memory unit='MiB'>512</memory><vcpu>2</vcpu><os><type>hvm</type></os></domain>"""


def report(server, name, *guests):
    directory = server.directory / name
    host = FakeHost(directory / "root").two_nodes()
    domains = "".join(DOMAIN.format(each, uuid_of(each)) for each in guests)
    (directory / "node.xml").write_text(f"<node>{domains}</node>")
    (directory / "agent.toml").write_text('interval = "1h"')
    options = ["--root", host, "--name", name, "--libvirt-uri", f"test://{directory}/node.xml"]
    options += ["--state-dir", directory / "state", "--config", directory / "agent.toml"]
    done = run("moorage-agent", "run", "--once", *options, env=server.env)
    assert done.returncode == 0, done.stderr


def test_a_fleet_is_adopted_as_printed(tmp_path):
    guide = Guide("adopt")
    with (
        Server(tmp_path, auth="token", config=guide.settings(1)) as server,
        guide.at(terminal(server.env, tmp_path)),
    ):
        report(server, "hv1", "web-1", "web-2")
        report(server, "hv2", "db-1")
        assert "web-1" in guide.follow(2)[0]
        guide.follow(3)
        assert not server.http.get(f"/allocations/{uuid_of('db-1')}").json()["allocations"]
        assert re.search(r"moorage undo \w+", guide.follow(4)[0])
        guide.follow(5)
        usages = server.http.get("/usages", params={"project_id": "shop"}).json()["usages"]
        assert usages == {"INSTANCE": {"consumer_count": 3, "VCPU": 6, "MEMORY_MB": 1536}}
        assert "violated" in guide.follow(6)[0].lower()
