"""Placing an instance in the write that records it, against leaving it to a round."""

import asyncio
import random

import pytest

from moorage_reconciler.instances.scheduler import Scheduler
from moorage_reconciler.model.instance import INSTANCES
from tests.support.agents import gpu
from tests.support.launching import Site

pytestmark = pytest.mark.anyio


async def outcomes_of_bursts(seed):
    """And how many commits they took."""
    rng, outcomes, live, commits = random.Random(seed), [], [], 0
    async with Site() as site:
        for n in range(5):
            devices = [gpu("0000:08:00.0", vgpus=2)] if n % 2 else []
            await site.host(f"h{n}", cpus=rng.choice([4, 8]), devices=devices)
        await site.flavor("wide", vcpus=7)
        await site.flavor("gpu", specs={"resources:VGPU": "1"})
        for _ in range(12):
            commits -= site.parts.ledger.commits
            flavors = rng.choices(["small", "wide", "gpu"], k=rng.randint(1, 6))
            views = await asyncio.gather(*(site.create(flavor=each) for each in flavors))
            commits += site.parts.ledger.commits
            outcomes += [(each.get("allocations"), each["status"]) for each in views]
            live += [each["id"] for each in views]
            await site.delete(live.pop(rng.randrange(len(live))))
            await site.build()
        metrics = (await site.http.get("/metrics")).text.splitlines()
    counted = [each for each in metrics if each.startswith("moorage_scheduling_decisions")]
    return (outcomes, counted), commits


async def test_the_same_hosts_are_chosen_in_fewer_commits(monkeypatch):
    at_once, few = await outcomes_of_bursts(seed=1)
    monkeypatch.setattr(Scheduler, "place_at_once", lambda *_: None)
    in_rounds, many = await outcomes_of_bursts(seed=1)
    assert at_once == in_rounds
    assert {status for _, status in at_once[0]} == {"BUILD", "ERROR"}
    assert few < many


async def test_room_that_a_failed_commit_would_have_taken_is_still_offered():
    async with Site() as site:
        await site.host("h1", devices=[gpu("0000:08:00.0")])
        await site.flavor("gpu", specs={"resources:PGPU": "1"})
        await site.create()
        site.store.fail = "before"
        assert (await site.ask(flavor="gpu")).status_code == 503
        while (await site.http.get("/readyz")).is_error:
            await asyncio.sleep(0.01)
        assert (await site.create(flavor="gpu"))["host"] == "h1"
        assert len(site.parts.ledger.fleet.all(INSTANCES)) == 2
