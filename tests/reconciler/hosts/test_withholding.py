"""Devices that an operator, the agent or one-time use keeps from guests."""

import random

import pytest
from msgspec.structs import replace

from moorage_reconciler.model.errors import Conflict
from moorage_reconciler.usage.withholding import ONE_TIME_USE
from tests.support import launching
from tests.support.agents import domain, gpu, host_tree, nic, vf_address
from tests.support.fleets import open_site
from tests.support.ledgers import MemoryStore, uuid_of

pytestmark = pytest.mark.anyio

PF, GPU, SLICED, DRIVE = "0000:41:00.0", "0000:af:00.0", "0000:5e:00.0", "0000:01:00.0"
AUDIO, MDEV = "0000:af:00.1", uuid_of("mdev")
VFS = [vf_address(PF, n) for n in range(4)]
H_PF, H_GPU, H_SLICED, H_DRIVE = f"h-pf-{PF}", *(f"h-gpu-{a}" for a in (GPU, SLICED, DRIVE))
VF = "SRIOV_NET_VF"
SMALL = {"h-numa0": {"VCPU": 2, "MEMORY_MB": 2048}}


def tree(layout="numa", pf=None, card=None):
    card = card or replace(gpu(GPU), functions=dict.fromkeys([GPU, AUDIO], "PGPU"))
    drive = replace(gpu(DRIVE), traits={ONE_TIME_USE: "pci"})
    devices = [pf or nic(PF, bandwidth=1000), card, gpu(SLICED, vgpus=4, mdevs=[MDEV]), drive]
    return host_tree(layout, devices=devices)


def kept_by_agent(card, *devices, configured=0):
    ((name, inventory),) = card.inventories.items()
    inventories = {name: replace(inventory, reserved=max(configured, len(devices)))}
    return replace(
        card, inventories=inventories, withheld=dict.fromkeys(devices, "it is in a bond")
    )


@pytest.fixture
async def site():
    async with open_site() as opened:
        opened.agent = await opened.join("h", tree())
        yield opened


async def post(site, action, device, status=200, **body):
    answer = await site.http.post(f"/v1/hosts/h/{action}", json={"device": device, **body})
    assert answer.status_code == status, answer.text
    return answer.json()


async def withhold(site, device, status=200):
    return await post(site, "withhold", device, status, reason="it failed")


def reserved(site, name):
    return next(iter(site.provider(name).inventories.values())).reserved


def free(site, name):
    return site.provider(name).free(next(iter(site.provider(name).inventories)))


async def put_reserved(site, name, amount):
    provider = site.provider(name)
    resource_class, inventory = next(iter(provider.inventories.items()))
    body = {"total": inventory.total, "reserved": amount}
    body["resource_provider_generation"] = provider.generation
    path = f"/resource_providers/{provider.uuid}/inventories/{resource_class}"
    return (await site.http.put(path, json=body)).status_code


async def drift(site):
    answer = await site.http.post("/v1/heal", json={"graceSeconds": 0})
    shown = (await site.http.get("/v1/hosts/h")).json()["overCapacity"]
    return [each["kind"] for each in answer.json()["findings"]] + shown


async def start(site, *devices, name="vm", **more):
    await site.report(site.agent.start(domain(name, pci_devices=devices, **more)))


async def undefine(site, name="vm"):
    del site.agent.domains[uuid_of(name)]
    await site.report(site.agent)


@pytest.mark.parametrize(
    ("typed", "device", "provider", "amount"),
    [
        ("00000000:AF:00.0", GPU, H_GPU, 1),
        (" af:00.1\n", GPU, H_GPU, 1),
        (H_GPU.upper(), GPU, H_GPU, 1),
        ("pci_0000_41_10_2", VFS[2], H_PF, 1),
        (f"pf-{PF}", PF, H_PF, 4),
        (MDEV.upper(), MDEV, H_SLICED, 1),
        (f"mdev_{MDEV.replace('-', '_')}_0000_5e_00_0", MDEV, H_SLICED, 1),
        (SLICED, SLICED, H_SLICED, 4),
    ],
)
async def test_a_device_is_withheld_and_given_back_once(site, typed, device, provider, amount):
    answers = [await withhold(site, typed) for _ in range(2)]
    assert [(each["device"], each["changed"]) for each in answers] == [
        (device, True),
        (device, False),
    ]
    assert reserved(site, provider) == amount
    assert free(site, provider) == (4 if provider != H_GPU else 1) - amount
    (shown,) = answers[1]["host"]["withheld"]
    assert (shown["provider"], shown["by"], shown["reason"]) == (provider, "operator", "it failed")
    assert [(await post(site, "give-back", typed))["changed"] for _ in range(2)] == [True, False]
    assert reserved(site, provider) == 0
    told = [(each.action, each.why) for each in await site.journal()]
    assert told == [("withhold", f"{device}: it failed"), ("give-back", f"{device} is given back")]


async def test_what_names_no_device_or_the_wrong_part_is_refused(site):
    for typed in ("0000:af:01.0", "h-numa0", uuid_of("other")):
        assert "offers no device" in (await withhold(site, typed, 404))["message"]
        await post(site, "give-back", typed, 404)
    await post(site, "withhold", GPU, 400, reason=" ")
    await withhold(site, VFS[0])
    assert VFS[0] in (await post(site, "give-back", PF, 409))["message"]
    await withhold(site, PF)
    assert "whole card" in (await post(site, "give-back", VFS[1], 409))["message"]
    member = {"X-Auth-Token": "dev:web", "X-Roles": "member"}
    answer = await site.http.post("/v1/hosts/h/give-back", json={"device": PF}, headers=member)
    assert answer.status_code == 403


async def test_it_outlasts_reshapes_disabling_a_fall_off_the_bus_and_a_restart():
    store = MemoryStore()
    async with open_site(store=store) as site:
        agent = await site.join("h", tree())
        await withhold(site, VFS[0])
        await withhold(site, GPU)
        await site.report(agent, tree("flat"))
        for disabled in (True, False):
            await site.http.patch("/v1/hosts/h", json={"disabled": disabled})
            assert (reserved(site, H_PF), reserved(site, H_GPU)) == (4 if disabled else 1, 1)
        await site.report(agent, host_tree())
        shown = (await site.http.get("/v1/hosts/h")).json()["withheld"]
        assert [each["provider"] for each in shown] == [None, None]
    async with open_site(store=store) as site:
        await site.report(agent, tree())
        assert (reserved(site, H_PF), reserved(site, H_GPU)) == (1, 1)
        await post(site, "give-back", VFS[0])
        await post(site, "give-back", GPU)
        assert (reserved(site, H_PF), reserved(site, H_GPU)) == (0, 0)


async def test_an_operators_reserved_may_add_to_it_but_not_undo_it(site):
    await withhold(site, VFS[0])
    await withhold(site, GPU)
    assert [await put_reserved(site, name, 0) for name in (H_PF, H_GPU)] == [409, 409]
    assert await put_reserved(site, H_PF, 3) == 200
    await site.report(site.agent)
    await post(site, "give-back", VFS[0])
    assert reserved(site, H_PF) == 3


@pytest.mark.parametrize("claimed", [True, False])
async def test_a_vf_that_a_guest_has_counts_once_until_the_guest_is_gone(site, claimed):
    await start(site, VFS[0])
    if claimed:
        await site.claim("vm", SMALL | {H_PF: {VF: 1}})
    (shown,) = (await withhold(site, VFS[0]))["host"]["withheld"]
    assert shown["heldBy"] == [uuid_of("vm")] and free(site, H_PF) == 3
    await site.claim("others", {H_PF: {VF: 3}})
    await site.claim("vm", SMALL | {H_PF: {VF: 1}})
    await undefine(site)
    assert not (await site.http.get("/v1/hosts/h")).json()["overCapacity"]
    await site.release("vm")
    assert (reserved(site, H_PF), free(site, H_PF)) == (1, 0)


@pytest.mark.parametrize("claimed_first", [True, False])
async def test_a_vf_stays_off_offer_when_its_claim_goes_before_the_host_is_heard(claimed_first):
    """The guest may still run, and counts for the VF itself."""
    store = MemoryStore()
    async with open_site(store=store) as site:
        agent = site.agent = await site.join("h", tree())
        if claimed_first:
            await site.claim("vm", {H_PF: {VF: 1}})
        await start(site, VFS[0])
        if not claimed_first:
            await site.claim("vm", {H_PF: {VF: 1}})
        await withhold(site, VFS[0])
    async with open_site(store=store) as site:
        await site.release("vm")
        assert (reserved(site, H_PF), free(site, H_PF)) == (0, 3)
    async with open_site(store=store) as restarted:
        assert free(restarted, H_PF) == 3
        agent.domains.clear()
        await restarted.report(agent)
        assert (reserved(restarted, H_PF), free(restarted, H_PF)) == (1, 3)


async def test_a_card_that_a_guest_has_is_reserved_and_no_drift(site):
    await start(site, GPU)
    await site.claim("vm", SMALL | {H_GPU: {"PGPU": 1}})
    await withhold(site, GPU)
    await site.report(site.agent)
    assert reserved(site, H_GPU) == 1 and await drift(site) == []
    assert site.held("vm")[H_GPU] == {"PGPU": 1}


@pytest.mark.parametrize("configured", [0, 1])
async def test_reserved_follows_the_agent_and_keeps_the_operators_own(site, configured):
    async def after_keeping(*devices):
        pf = kept_by_agent(nic(PF), *devices, configured=configured)
        await site.report(site.agent, tree(pf=pf))
        return reserved(site, H_PF)

    steps = [(), VFS[:1], VFS[:3], ()]
    assert [await after_keeping(*each) for each in steps] == [configured, 1, 3, configured]
    assert await put_reserved(site, H_PF, 2) == 200
    assert [await after_keeping(*each) for each in steps] == [2, 2, 3, 2]
    await after_keeping(*VFS[:3])
    assert await put_reserved(site, H_PF, 2) == 409
    await withhold(site, VFS[0])
    assert reserved(site, H_PF) == 3
    await withhold(site, VFS[3])
    assert reserved(site, H_PF) == 4


async def test_a_card_reserved_through_placement_stays_so_when_the_host_has_used_it(site):
    assert await put_reserved(site, H_GPU, 1) == 200
    await site.report(site.agent, tree(card=kept_by_agent(gpu(GPU), GPU)))
    await site.report(site.agent, tree())
    assert reserved(site, H_GPU) == 1


async def test_what_an_incomplete_source_leaves_out_stays_until_it_is_read_whole(site):
    pf = replace(kept_by_agent(nic(PF), VFS[0]), group_mates={VFS[1]: (AUDIO,)}, cannot_build="why")
    bare = replace(host_tree("flat", dedicated=range(4), devices=[nic(PF)]), launches=True)
    root, _ = bare.providers
    providers = replace(root, cores=((0, 1), (2, 3))), replace(pf, parent="root")
    whole = replace(bare, providers=providers, cannot_build="no KVM")
    await site.report(site.agent, whole)
    await site.report(site.agent, bare, pci="unread", cpu="unread", capabilities="unread")
    host = site.host("h").tree
    assert host.cannot_build == "no KVM" and host.providers[0] == whole.providers[0]
    assert replace(host.providers[1], inventories=pf.inventories) == whole.providers[1]
    assert reserved(site, H_PF) == 1
    await site.report(site.agent, bare)
    assert site.host("h").tree == bare and reserved(site, H_PF) == 0


async def test_cores_stay_with_cpus_whose_change_of_class_is_blocked(site):
    def with_cores(dedicated, **more):
        plain = host_tree("flat", dedicated=dedicated, **more)
        cores = tuple((cpu, cpu + 1) for cpu in dedicated[::2])
        return replace(plain, providers=(replace(plain.providers[0], cores=cores),))

    await site.report(site.agent, with_cores(range(4)))
    await site.claim("vm", {"h": {"VCPU": 2}})
    await site.report(site.agent, with_cores(range(16), offline=[3]))
    assert site.host("h").blocked and site.host("h").tree.providers[0].cores == ((0, 1),)


async def test_a_one_time_use_card_is_withheld_in_the_commit_that_claims_it():
    store = MemoryStore()
    async with open_site(store=store) as site:
        agent = await site.join("h", tree())
        commits = site.ledger.commits
        await site.claim("vm", {H_DRIVE: {"PGPU": 1}})
        assert site.ledger.commits == commits + 1 and reserved(site, H_DRIVE) == 1
    async with open_site(store=store) as site:
        await site.claim("vm", SMALL | {H_DRIVE: {"PGPU": 1}})
        await site.report(agent.start(domain("vm", pci_devices=(DRIVE,))))
        assert await drift(site) == []
        await site.release("vm")
        with pytest.raises(Conflict):
            await site.claim("next", {H_DRIVE: {"PGPU": 1}})
        assert [each.action for each in await site.journal()] == ["withhold"]


@pytest.mark.parametrize("way", ["command", "placement"])
async def test_only_a_wipe_after_its_guest_has_gone_offers_it_again(site, way):
    async def say_wiped():
        if way == "placement":
            return await put_reserved(site, H_DRIVE, 0)
        body = {"device": DRIVE, "wiped": True}
        return (await site.http.post("/v1/hosts/h/give-back", json=body)).status_code

    for guest in ("first", "second"):
        await site.claim(guest, {H_DRIVE: {"PGPU": 1}})
        assert await say_wiped() == 409
        await site.release(guest)
        await site.report(site.agent)
        assert uuid_of(guest) in (await post(site, "give-back", DRIVE, 409))["message"]
        assert free(site, H_DRIVE) == 0 and await say_wiped() == 200
        await site.report(site.agent)
        assert free(site, H_DRIVE) == 1
    assert [each.action for each in await site.journal()] == ["withhold", "give-back"] * 2


@pytest.mark.parametrize(
    "how",
    [
        {"pci_devices": (DRIVE,)},
        {"shared_functions": (DRIVE,)},
        {"next_boot": domain("vm", pci_devices=(DRIVE,))},
    ],
)
async def test_a_domain_that_was_never_adopted_uses_it_up_too(site, how):
    await site.report(site.agent)
    await site.report(site.agent.start(domain("vm", **how)))
    await post(site, "give-back", DRIVE, 409, wiped=True)
    site.agent.unreadable = (uuid_of("vm"),)
    await undefine(site)
    await post(site, "give-back", DRIVE, 409, wiped=True)
    site.agent.unreadable = ()
    await site.report(site.agent)
    assert (reserved(site, H_DRIVE), free(site, H_DRIVE)) == (1, 0)
    await post(site, "give-back", DRIVE, wiped=True)
    assert free(site, H_DRIVE) == 1


async def test_the_domain_that_has_it_may_claim_it_and_hands_it_to_no_other(site):
    async def move(source, target, types):
        body = {}
        for name, held, kind in zip((source, target), ({}, {"PGPU": 1}), types, strict=True):
            now = (await site.http.get(f"/allocations/{uuid_of(name)}")).json()
            body[uuid_of(name)] = {
                "allocations": {site.provider(H_DRIVE).uuid: {"resources": held}} if held else {},
                "consumer_generation": now.get("consumer_generation"),
                "consumer_type": kind,
                "project_id": "p",
                "user_id": "u",
            }
        return (await site.http.post("/allocations", json=body)).status_code

    await start(site, DRIVE)
    with pytest.raises(Conflict):
        await site.claim("other", {H_DRIVE: {"PGPU": 1}})
    await site.claim("vm", {H_DRIVE: {"PGPU": 1}})
    await undefine(site)
    assert await move("vm", "other", ["INSTANCE", "INSTANCE"]) == 409
    assert await move("vm", "move", ["INSTANCE", "MIGRATION"]) == 204
    assert await move("move", "vm", ["MIGRATION", "INSTANCE"]) == 204


async def test_launches_avoid_withheld_devices_and_use_up_a_one_time_use_card():
    async with launching.Site() as site:
        drive = replace(gpu(DRIVE), traits={ONE_TIME_USE: "pci"})
        host = await site.host("h", devices=[nic(PF), gpu(GPU), drive])
        await withhold(site, VFS[0])
        await withhold(site, GPU)
        await site.flavor("card", specs={"resources:PGPU": "1"})
        first = await site.create(flavor="card")
        (order,) = await host.orders(site.http)
        assert f"gpu-{DRIVE}" in order.guest.allocations and order.guest.withheld == (VFS[0], GPU)
        await site.build()
        guest = f"{first['id']} (vm)"
        for wiped in (False, True):
            assert guest in (await post(site, "give-back", DRIVE, 409, wiped=wiped))["message"]
        await site.delete(first["id"])
        await site.build()
        assert f"{guest} has held it" in (await site.http.get("/v1/journal")).text
        assert (await site.create(flavor="card"))["fault"]["code"] == "NO_VALID_HOST"
        await post(site, "give-back", DRIVE, wiped=True)
        assert (await site.create(flavor="card"))["host"] == "h"


async def test_a_release_that_is_undone_gets_its_one_time_use_card_back(site):
    await site.claim("vm", SMALL | {H_DRIVE: {"PGPU": 1}})
    for _ in range(2):
        await site.report(site.agent)
    run = (await site.http.post("/v1/heal", json={"apply": True, "graceSeconds": 0})).json()["run"]
    assert not site.held("vm")
    await site.http.post(f"/v1/heal/runs/{run}/undo", json={"apply": True})
    assert H_DRIVE in site.held("vm") and reserved(site, H_DRIVE) == 1


@pytest.mark.parametrize("seed", range(12))
async def test_whatever_happens_exactly_the_idle_vfs_are_free(site, seed):
    dice = random.Random(seed)
    withheld, kept, guests, claimed = set(), set(), set(), set()
    layout, disabled = "numa", False
    for _ in range(50):
        vf, step = dice.choice(VFS), dice.randrange(7)
        if step == 0:
            device = dice.choice([vf, vf, vf, PF])
            await (
                post(site, "give-back", device) if device in withheld else withhold(site, device)
            )
            withheld ^= {device}
        elif step == 1 and vf not in guests:
            kept ^= {vf}
        elif step == 2 and vf not in kept | guests:
            guests.add(vf)
            site.agent.start(domain(vf, pci_devices=(vf,)))
        elif step == 3 and vf in guests and not disabled:
            await (site.release(vf) if vf in claimed else site.claim(vf, {H_PF: {VF: 1}}))
            claimed ^= {vf}
        elif step == 4 and vf in guests:
            await undefine(site, vf)
            await site.release(vf)
            guests, claimed = guests - {vf}, claimed - {vf}
        elif step == 5:
            layout = dice.choice(["flat", "numa"])
        elif step == 6:
            disabled = dice.random() < 0.3
            await site.http.patch("/v1/hosts/h", json={"disabled": disabled})
        if step in (1, 2, 5):
            await site.report(site.agent, tree(layout, kept_by_agent(nic(PF), *sorted(kept))))
        idle = () if disabled or PF in withheld else set(VFS) - withheld - kept - guests
        assert max(0, free(site, H_PF)) == len(idle)
        assert not (await site.http.get("/v1/hosts/h")).json()["overCapacity"]
