"""The ranking that is kept for each kind of request, against judging every host afresh."""

import asyncio
import random
from collections import Counter

import pytest
from msgspec.structs import replace

from moorage_reconciler.instances.scheduler import Scheduler
from moorage_reconciler.model.catalogue import FLAVORS
from moorage_reconciler.model.fleet import finish
from moorage_reconciler.model.host import DISABLED_TRAIT, HOSTS
from moorage_reconciler.model.instance import INSTANCES, Instance, Request
from moorage_reconciler.model.provider import PROVIDERS
from moorage_reconciler.scheduling import prospects, selection, weighers
from moorage_reconciler.scheduling.fitting import Locality
from moorage_reconciler.scheduling.ranking import Ranking
from moorage_reconciler.scheduling.selection import Choice, Selection, no_valid_host
from tests.support.agents import gpu
from tests.support.launching import Site
from tests.support.ledgers import uuid_of

pytestmark = pytest.mark.anyio


def pending(site, flavor, name="vm"):
    request = Request(site.parts.ledger.fleet.get(FLAVORS, flavor))
    return Instance(uuid_of(name), "web", name, "BUILD", launcher="moorage", request=request)


def judged_afresh(site, flavor):
    """Each host's choice or refusal, by its score."""
    fleet, weights = site.parts.ledger.fleet, site.config.launch.signed_weights
    judge = Selection(fleet, site.parts.evidence, pending(site, flavor), site.clock()).judge
    ranking = Ranking(fleet, weights)
    finish(ranking.refresh(fleet))
    capacities = (weighers.figures_of(each.tree)[1] for each in ranking.best_first)
    largest = weighers.Figures(*map(max, *capacities))
    order = sorted(
        ranking.best_first, key=lambda e: (-weighers.score(e.load, largest, weights), e.host.name)
    )
    return [judge(each.host) for each in order]


async def switch(site, agent, by_trait):
    """Out of use or back into it, with a change of its providers alone or of its host alone."""

    def toggle(draft):
        root = draft.get(PROVIDERS, draft.get(HOSTS, agent.host_id).root)
        draft.put(PROVIDERS, replace(root, traits=root.traits ^ {DISABLED_TRAIT}))

    if by_trait:
        await site.parts.ledger.write(toggle)
    else:
        agent.tree = replace(agent.tree, cannot_build=None if agent.tree.cannot_build else "no")
        await agent.sync(site.http)


@pytest.mark.parametrize(("strategy", "most_in_a_walk"), [("spread", 8000), ("pack", 2)])
async def test_the_host_and_its_alternates_are_the_best_of_all(
    strategy, most_in_a_walk, monkeypatch
):
    monkeypatch.setattr(prospects, "_MOST_SORTED_IN_A_WALK", most_in_a_walk)
    monkeypatch.setattr(selection, "_MOST_NEW_ANSWERS", most_in_a_walk)
    rng, live, off, localities = random.Random(3), [], [], set()
    async with Site(strategy=strategy) as site:
        for n in range(16):
            devices = [gpu("0000:08:00.0", node=n % 2, vgpus=4)] if n % 3 == 0 else []
            await site.host(f"h{n:02}", cpus=rng.choice([4, 8]), devices=devices)
        await site.flavor("wide", vcpus=7)
        await site.flavor("gpu", vcpus=3, specs={"resources:VGPU": "1"})
        for _ in range(90):
            if live and rng.random() < 0.3:
                await site.delete(live.pop(rng.randrange(len(live))))
                await site.build()
            if rng.random() < 0.3:
                off.append((rng.choice(list(site.hosts.values())), rng.random() < 0.5))
                await switch(site, *off[-1])
            elif off and rng.random() < 0.4:
                await switch(site, *off.pop(0))
            judged = judged_afresh(site, flavor := rng.choice(["small", "wide", "gpu"]))
            best = sorted((c for c in judged if isinstance(c, Choice)), key=lambda c: c.merit)[:3]
            live.append((await site.create(flavor=flavor))["id"])
            made = site.parts.ledger.fleet.get(INSTANCES, live[-1])
            chosen = [made.host, *made.alternates] if made.host else []
            assert chosen == [each.host.id for each in best]
            assert best or made.fault == no_valid_host(Counter(judged), made.fault.at)
            localities.add(best[0].offer.locality if best else Locality.NOWHERE)
    assert localities == set(Locality)


async def decided(site, instances):
    """They are all in one round."""
    ledger = site.parts.ledger
    await ledger.write(lambda draft: [draft.put(INSTANCES, each) for each in instances])
    async with asyncio.timeout(10):
        return [await site.until(e.id, lambda v: "host" in v or v["fault"]) for e in instances]


async def test_more_kinds_of_request_than_are_kept_are_all_decided(monkeypatch):
    monkeypatch.setattr(prospects, "_MOST_SORTED_IN_A_WALK", 2)
    async with Site() as site:
        for n in range(8):
            await site.host(f"h{n}")
        for n in range(40):
            await site.flavor(f"vast{n}", vcpus=900 + n)
        views = await decided(site, [pending(site, f"vast{n}", f"vm{n}") for n in range(40)])
        assert all(each["fault"]["detail"].startswith("8 ruled out") for each in views)


async def test_a_refusal_counts_the_host_that_an_earlier_launch_has_just_filled(monkeypatch):
    count = Scheduler._count_refusals

    def once_it_has_reported(scheduler, ids):
        site.parts.evidence[agent.host_id] = seen
        return count(scheduler, ids)

    async with Site() as site:
        agent = await site.host("h", disk_gb=15)
        seen = site.parts.evidence.pop(agent.host_id)
        monkeypatch.setattr(Scheduler, "_count_refusals", once_it_has_reported)
        first, second = await decided(site, [pending(site, "small", name) for name in "ab"])
        assert "host" in first
        assert second["fault"]["detail"].startswith("1 ruled out")


async def test_each_refusal_of_a_round_has_its_own_reason():
    async with Site() as site:
        await site.host("h")
        await site.flavor("wide", vcpus=999)
        await site.flavor("deep", disk=9999)
        wide, deep = await decided(site, [pending(site, each, each) for each in ("wide", "deep")])
        assert "VCPU" in wide["fault"]["message"] and "DISK_GB" in deep["fault"]["message"]


async def test_a_host_is_asked_again_when_its_limits_rise_though_no_more_is_free():
    async with Site() as site:
        await site.flavor("wide", vcpus=6)
        agent = await site.host("h", settings={"VCPU": {"max_unit": 1}})
        assert (await site.create(flavor="wide"))["fault"]

        def lift(draft):
            for each in draft.tree(draft.get(HOSTS, agent.host_id).root).providers.values():
                wider = {k: replace(e, max_unit=e.total) for k, e in each.inventories.items()}
                draft.put(PROVIDERS, replace(each, inventories=wider))

        await site.parts.ledger.write(lift)
        assert "host" in await site.create(flavor="wide")
