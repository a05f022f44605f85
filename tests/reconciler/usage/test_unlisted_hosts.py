"""What is in use stays so between a restart and its host's first complete list of domains."""

import random

import pytest
from msgspec.structs import replace

from moorage_common.client import ApiError
from moorage_common.wire.builds import Progress
from moorage_reconciler.model.errors import Unavailable
from moorage_reconciler.model.provider import PROVIDERS
from tests.reconciler.usage.test_free_on_the_host import (
    GPU,
    PLACEMENT,
    claim,
    host_with,
    provider,
    small,
)
from tests.support.agents import domain, host_tree
from tests.support.evacuating import EvacuatingSite
from tests.support.launching import Site
from tests.support.ledgers import uuid_of

pytestmark = pytest.mark.anyio

CARD = f"h1-gpu-{GPU}"
GUEST = domain("vm", 2, 4096, pinning=((6,), (7,)), pci_devices=(GPU,), disk_gb=40)
AWAY = {"domains": ("libvirt is away",)}


@pytest.fixture
async def site():
    async with Site() as site:
        yield site


def room(site):
    providers = site.parts.ledger.fleet.all(PROVIDERS)
    return {(p.name, name): p.free(name) for p in providers for name in p.inventories}


async def release(site, name="vm"):
    answer = await site.http.delete(f"/allocations/{uuid_of(name)}", headers=PLACEMENT)
    assert answer.status_code == 204


async def rewrite(site, held, name="vm"):
    rows = {provider(site, each).uuid: {"resources": amounts} for each, amounts in held.items()}
    old = site.claims.get(uuid_of(name))
    body = {"allocations": rows, "consumer_generation": old and old.generation}
    body |= {"project_id": "p", "user_id": "u", "consumer_type": "INSTANCE"}
    answer = await site.http.post("/allocations", json={uuid_of(name): body}, headers=PLACEMENT)
    assert answer.status_code == 204, answer.text


async def restarted_with(site, *guests, **tree):
    """The host, and the room that there was before the restart."""
    host = await host_with(site, *guests, **tree)
    await site.heal()
    before = room(site)
    await site.restart()
    return host, before


@pytest.mark.parametrize(
    "steps",
    [
        [None],
        [{}],
        [{"h1-numa0": {"MEMORY_MB": 1}}],
        [{"h1-numa0": {"MEMORY_MB": 4096, "PCPU": 2}}, {CARD: {"PGPU": 1}}, None],
    ],
    ids=["deleted", "emptied", "shrunk", "in steps"],
)
async def test_what_a_claim_gives_up_stays_taken_until_its_host_lists(site, steps):
    host, before = await restarted_with(site, GUEST, pool="nfs")
    for held in steps:
        await (release(site) if held is None else rewrite(site, held))
        assert room(site) == before
    await site.restart()
    assert room(site) == before
    found = await site.http.get("/allocation_candidates?resources=PGPU:1", headers=PLACEMENT)
    assert found.json()["allocation_requests"] == []
    for held in ({CARD: {"PGPU": 1}}, {"h1-numa0": {"PCPU": 1}}):
        assert (await claim(site, "other", held)).status_code == 409
    host.domains, host.incomplete = {}, AWAY
    await host.sync(site.http)
    assert room(site) == before
    host.incomplete = {}
    await host.sync(site.http)
    await site.restart()
    assert not any(each.unbooked for each in site.parts.ledger.fleet.all(PROVIDERS))


async def test_a_claim_that_moves_leaves_its_room_taken_and_can_come_back(site):
    await host_with(site, name="h2")
    _, before = await restarted_with(site, small("vm", pci_devices=(GPU,)))
    held = {provider_name(site, k): v for k, v in site.claims[uuid_of("vm")].by_provider().items()}
    await rewrite(site, {"h2-numa0": {"VCPU": 1}})
    assert room(site) == before | {("h2-numa0", "VCPU"): before["h2-numa0", "VCPU"] - 1}
    await rewrite(site, held)
    assert room(site) == before


@pytest.mark.parametrize("held", [{}, {"h2-numa0": {"VCPU": 1}}], ids=["released", "moved"])
async def test_a_guest_gets_its_own_hardware_back_after_further_restarts(site, held):
    await host_with(site, name="h2")
    _, before = await restarted_with(site, GUEST)
    own = {provider_name(site, k): v for k, v in site.claims[GUEST.uuid].by_provider().items()}
    for _ in range(2):
        await rewrite(site, held)
        await site.restart()
        await rewrite(site, own)
        assert {pair[0] for pair, free in room(site).items() if free != before[pair]} <= held.keys()
        await site.restart()


def provider_name(site, uuid):
    return site.parts.ledger.fleet.get(PROVIDERS, uuid).name


@pytest.mark.parametrize("use", ["released", "unadopted", "half a core", "unreadable"])
async def test_what_was_counted_before_a_restart_outlasts_it(site, use):
    guest = small("vm", pinning=((6,),)) if use == "half a core" else small("vm", disk_gb=9)
    host = await host_with(site, guest, cores=((6, 7),))
    if use == "unreadable":
        host.unreadable, host.incomplete = [uuid_of("odd")], AWAY
        await host.sync(site.http)
    elif use != "unadopted":
        await site.heal()
    if use == "released":  # And its host has not reported since.
        await release(site)
    before = room(site)
    assert provider(site, "h1-numa0").unbooked
    await site.restart()
    assert room(site) == before
    host.domains, host.unreadable, host.incomplete = {}, [], AWAY
    await host.sync(site.http)
    assert room(site) == before


async def test_a_claim_is_from_before_the_start_whatever_the_clocks_say(site):
    await host_with(site, small("vm"))
    await site.heal()
    before = room(site)
    site.clock.advance(-3600)
    await site.restart()
    site.clock.advance(7200)
    await release(site)
    assert room(site) == before


async def test_claims_that_come_and_go_keep_only_hardware(site):
    _, before = await restarted_with(site)
    for name in ("a", "b"):
        await claim(site, name, {"h1-numa0": {"VCPU": 2, "MEMORY_MB": 512}})
        await release(site, name)
    assert room(site) == before
    await claim(site, "c", {"h1-numa0": {"VCPU": 2}, CARD: {"PGPU": 1}})
    await release(site, "c")
    assert room(site) == before | {(CARD, "PGPU"): 0}


async def test_a_tree_without_an_agent_and_an_operators_class_are_free_at_once(site):
    await host_with(site)
    await site.http.post("/resource_providers", json={"name": "plain"}, headers=PLACEMENT)
    await site.http.put("/resource_classes/CUSTOM_LICENCE", headers=PLACEMENT)
    for name, added in (("plain", "PGPU"), ("h1", "CUSTOM_LICENCE")):
        path = f"/resource_providers/{provider(site, name).uuid}/inventories"
        body = {"resource_class": added, "total": 1}
        (await site.http.post(path, json=body, headers=PLACEMENT)).raise_for_status()
    before = room(site)
    await rewrite(site, {"plain": {"PGPU": 1}, "h1": {"CUSTOM_LICENCE": 1}})
    await site.restart()
    await release(site)
    assert room(site) == before


async def test_a_guest_that_its_host_has_removed_is_free_before_any_list(site):
    await site.flavor("gpu", specs={"resources:PGPU": "1"})
    host = await host_with(site)
    before, made = room(site), await site.create(flavor="gpu")
    await site.build()
    await site.restart()
    await site.delete(made["id"])
    (order,) = await host.orders(site.http)
    await host.exchange(site.http, Progress(order.instance, order.attempt, "cleaned"))
    assert (await site.show(made["id"]), room(site)) == (None, before)


async def test_an_operator_is_told_why_and_retiring_the_host_frees_its_pool(site):
    await host_with(site, name="h2", pool="nfs", devices=[])
    empty = room(site)
    await restarted_with(site, GUEST, pool="nfs")
    await release(site)
    (note,) = (await site.http.get("/v1/hosts/h1")).json()["notes"]
    assert "has not listed its domains" in note and uuid_of("vm") in note
    explained = await site.http.get("/v1/explain", params={"query": "resources=PGPU:1"})
    assert "guests may be using 1 that no claim counts" in explained.text
    (await site.http.post("/v1/hosts/h1/retire", json={"apply": True})).raise_for_status()
    assert room(site) == empty
    await site.restart()
    assert room(site) == empty


async def test_an_evacuation_leaves_nothing_taken_on_a_host_that_never_reports():
    async with EvacuatingSite() as site:
        guest = await site.launch()
        await site.add_others()
        await site.restart()
        await site.kill("h1")
        (await site.evacuate(fenced=True)).raise_for_status()
        await site.settle()
        assert site.where(guest) == {"h2": "running"}
        assert not any(each.unbooked for each in site.parts.ledger.fleet.all(PROVIDERS))


async def test_a_new_layout_moves_what_is_taken_to_every_node(site):
    host = await site.host("h1", layout="flat")
    await host.start(small("gone", vcpus=2), small("kept")).sync(site.http)
    await site.heal()
    await site.restart()
    await release(site, "gone")
    host.tree = replace(host_tree(nodes=2), launches=True)
    host.domains, host.incomplete = {}, AWAY
    await host.sync(site.http)
    taken = [provider(site, each).unbooked for each in ("h1", "h1-numa0", "h1-numa1")]
    assert taken == [{}, *[{"VCPU": 2, "MEMORY_MB": 256}] * 2]


async def test_a_new_layout_keeps_the_idle_half_of_a_core_taken(site):
    host, _ = await restarted_with(site, small("vm", pinning=((6,),)), cores=((6, 7),))
    host.tree = replace(host_tree("flat", nodes=1, dedicated=(6, 7)), launches=True)
    host.domains, host.incomplete = {}, AWAY
    await host.sync(site.http)
    assert room(site)["h1", "PCPU"] == 0


async def test_a_report_whose_commit_failed_leaves_the_stored_count_true(site):
    host = await host_with(site, GUEST)
    before, host.domains, site.store.fail = room(site), {}, "after"
    with pytest.raises(ApiError, match="database failed"):
        await host.sync(site.http)
    while True:
        try:
            assert room(site) == before
            break
        except Unavailable:
            await site.parts.ledger.pause()
    await site.restart()
    assert room(site) == before


async def rooms_through_claims(seed, restarts):
    rng, rooms = random.Random(seed), []
    guests = [
        small("vm0", vcpus=2),
        small("vm1", pinning=((6,),)),
        small("vm2", pci_devices=(GPU,)),
    ]
    asks = [{}, {"VCPU": 1}, {"VCPU": 2, "MEMORY_MB": 128}, {"MEMORY_MB": 512}]
    async with Site() as site:
        await host_with(site, *guests, cores=((6, 7),))
        await site.heal()
        for _ in range(12):
            if rng.random() < 0.3 and restarts:
                await site.restart()
            asked = rng.choice(asks)
            await rewrite(site, {"h1-numa0": asked} if asked else {}, f"vm{rng.randrange(3)}")
            rooms.append(room(site))
    return rooms


@pytest.mark.parametrize("seed", range(4))
async def test_a_restart_never_offers_more_than_the_evidence_would_have(seed):
    known, unknown = [await rooms_through_claims(seed, each) for each in (False, True)]
    for with_evidence, without in zip(known, unknown, strict=True):
        assert all(without[pair] <= free for pair, free in with_evidence.items())
