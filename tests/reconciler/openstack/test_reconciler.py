"""What a reconciler adds to healing a cloud: witnesses, periodic runs and metrics."""

import asyncio
import os
import stat

import httpx
import pytest

from moorage_common.errors import ConfigError
from moorage_common.wire.cloud import Witness
from moorage_reconciler.app.config import ServerConfig
from moorage_reconciler.cli.cloud import heal as cloud_heal
from moorage_reconciler.heal.config import AppliedKinds, HealConfig
from moorage_reconciler.openstack.config import OpenStackConfig
from moorage_reconciler.openstack.heal import evidence
from tests.support.agents import SimAgent, domain
from tests.support.ledgers import reconciler, uuid_of
from tests.support.nova import NEEDS
from tests.support.server import Server


@pytest.mark.anyio
async def test_a_witness_blocks_releases_and_publishes_nothing(cloud, tmp_path):
    for name in ("forgotten", "gone"):
        cloud.hold(name, {"h1": NEEDS})
    cloud.hold("astray", {"h1": NEEDS, "h2": NEEDS})
    cloud.nova.add_server("astray", "h2")
    cloud.put("h1", traits=["COMPUTE_NODE"])
    agent = SimAgent("h1.example.org").start(domain("forgotten", state="shutoff"), domain("astray"))
    with Server(tmp_path / "reconciler") as server:

        async def heal():
            arguments = ("heal", "--os-cloud", "test", "--apply", "--grace", "0s")
            async with httpx.AsyncClient(base_url=server.url, headers=server.http.headers) as http:
                await agent.sync(http)
            return await asyncio.to_thread(server.moorage, *arguments)

        assert server.moorage("import", "--os-cloud", "test").returncode == 0
        imported = server.http.get("/v1/export").json()
        agent.incomplete = {"domains": ("libvirt is restarting",)}
        blind = await heal()
        assert (blind.returncode, "could not list its domains" in blind.stdout) == (4, True)
        agent.incomplete = {}
        await heal()
        seen = await heal()
        assert server.http.get("/v1/export").json() == imported
    assert seen.returncode == 3
    lines = [line.split()[:2] for line in seen.stdout.splitlines()]
    assert ["forgotten_domain", uuid_of("forgotten")] in lines
    assert ["stray_domain", uuid_of("astray")] in lines
    held = [sorted(cloud.held(name)) for name in ("forgotten", "gone", "astray")]
    assert held == [["h1"], [], ["h1", "h2"]]


@pytest.mark.anyio
@pytest.mark.parametrize("apply", [False, True])
async def test_a_periodic_run_only_reports_unless_told(cloud, apply):
    cloud.nova.add_server("vm")
    section = OpenStackConfig("test", apply=True) if apply else OpenStackConfig("test")
    async with reconciler(ServerConfig(openstack=section)) as (parts, http):
        [job] = [each for each in parts.jobs if each.name == "cloud heal"]
        await job.run()
        metrics = (await http.get("/metrics")).text
    assert bool(cloud.held("vm")) == apply
    series = 'repairs{action="adopt"}' if apply else 'drift{kind="missing"}'
    assert f"moorage_cloud_{series} 1.0" in metrics


def test_a_timer_gets_its_metrics_in_a_file(cloud, moorage, tmp_path):
    cloud.nova.cell_down = True
    file, umask = tmp_path / "heal.prom", os.umask(0o077)
    try:
        moorage("heal", "--metrics-file", file)
    finally:
        os.umask(umask)
    assert "moorage_cloud_heal_status 4.0" in file.read_text()
    assert file.stat().st_mode & stat.S_IROTH
    cloud.requests.clear()
    with pytest.raises(ConfigError, match="cannot write in"):
        moorage("heal", "--apply", "--metrics-file", tmp_path / "absent/heal.prom")
    assert cloud.requests == []


@pytest.mark.anyio
async def test_a_periodic_run_leaves_the_kinds_that_are_switched_off(cloud):
    cloud.nova.add_server("uncounted")
    cloud.boot("grown", vcpus=4)
    heal = HealConfig(apply=AppliedKinds(missing=False))
    config = ServerConfig(openstack=OpenStackConfig("test", apply=True), heal=heal)
    async with reconciler(config) as (parts, _):
        [job] = [each for each in parts.jobs if each.name == "cloud heal"]
        await job.run()
    assert (cloud.held("uncounted"), cloud.held("grown")["h1"]["VCPU"]) == ({}, 4)


def test_a_witness_that_a_restart_forgot_blocks_for_a_while(cloud, heal_twice, monkeypatch):
    cloud.hold("forgotten", {"h1": NEEDS})
    known = [Witness("h1", {uuid_of("forgotten"): True})]
    monkeypatch.setattr(cloud_heal, "_witnesses", lambda _: known)
    assert heal_twice().status == 3
    known.clear()
    run = heal_twice()
    assert (run.status, cloud.held("forgotten")) == (4, {"h1": NEEDS})
    assert "the agent on h1 has been missing" in run.reasons
    monkeypatch.setattr(evidence, "MISSED_FOR_SECONDS", 0.0)
    assert (heal_twice().status, cloud.held("forgotten")) == (0, {})
