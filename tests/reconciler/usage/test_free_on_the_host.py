"""What a reported domain uses is not on offer, whether or not it has a claim."""

import random

import pytest
from msgspec.structs import replace

from moorage_common.wire.builds import Progress
from moorage_common.wire.domain import MemoryRange
from moorage_reconciler.model.errors import Unavailable
from moorage_reconciler.model.provider import PROVIDERS_BY_NAME
from moorage_reconciler.store.base import StoreError
from tests.support.agents import domain, gpu, nic, vf_address
from tests.support.launching import Site
from tests.support.ledgers import uuid_of

pytestmark = pytest.mark.anyio

GPU, OTHER_GPU, PF = "0000:08:00.0", "0000:09:00.0", "0000:41:00.0"
PLACEMENT = {"OpenStack-API-Version": "placement 1.39"}
DEDICATED = {"hw:cpu_policy": "dedicated"}
SPECS = {
    "gpu": {"resources:PGPU": "1"},
    "vf": {"resources:SRIOV_NET_VF": "1"},
    "pinned": DEDICATED,
    "huge": {"hw:mem_page_size": "2MB"},
}


@pytest.fixture
async def site():
    async with Site() as site:
        for name, specs in SPECS.items():
            await site.flavor(name, vcpus=1, ram=1024, specs=specs)
        yield site


async def host_with(site, *domains, name="h1", cores=(), **tree):
    devices = [gpu(GPU), nic(PF, vfs=1)]
    tree = {"nodes": 1, "dedicated": (6, 7), "hugepages": 512, "devices": devices} | tree
    host = await site.host(name, **tree)
    providers = (replace(p, cores=cores) if p.dedicated_cpus else p for p in host.tree.providers)
    host.tree = replace(host.tree, providers=tuple(providers))
    await host.start(*domains).sync(site.http)
    return host


def provider(site, name):
    return site.parts.ledger.fleet.find_one(PROVIDERS_BY_NAME, name)


async def room_for(site, flavor, **question):
    """Capacity's count, once explain and the scheduler have agreed with it."""
    question = {"flavor": flavor} | question
    fits = (await site.http.get("/v1/capacity", params=question)).json()["fits"]
    assert (await site.http.get("/v1/explain", params=question)).json()["fits"] == bool(fits)
    made = [await site.create(**question) for _ in range(fits + 1)]
    assert [each["fault"] and each["fault"]["code"] for each in made] == [
        *[None] * fits,
        "NO_VALID_HOST",
    ]
    for each in made:
        await site.delete(each["id"])
    await site.build()
    return fits


async def claim(site, name, held):
    rows = {provider(site, each).uuid: {"resources": amounts} for each, amounts in held.items()}
    owner = {"project_id": "p", "user_id": "u", "consumer_type": "INSTANCE"}
    body = {"allocations": rows, "consumer_generation": None} | owner
    return await site.http.put(f"/allocations/{uuid_of(name)}", json=body, headers=PLACEMENT)


def small(name, **fields):
    return domain(name, **{"vcpus": 1, "memory_mb": 256} | fields)


@pytest.mark.parametrize("adopted", [False, True])
@pytest.mark.parametrize(
    ("flavor", "guest"),
    [
        ("gpu", small("vm", pci_devices=(GPU,))),
        ("gpu", small("vm", pci_devices=(GPU,), state="shutoff")),
        ("gpu", small("vm", next_boot=small("vm", pci_devices=(GPU,)))),
        ("gpu", small("vm", shared_functions=(GPU,))),
        ("vf", small("vm", pci_devices=(vf_address(PF, 0),))),
        ("vf", small("vm", pci_devices=(PF,))),
        ("pinned", small("vm", vcpus=2, pinning=((6,), (7,)))),
        ("pinned", small("vm", pinning=((6, 7),))),
        ("pinned", small("vm", emulator_cpus=(6,), io_cpus=((7,),))),
        ("pinned", small("vm", pinning=((6,),), next_boot=small("vm", pinning=((7,),)))),
        ("huge", small("vm", page_size_kib=2048)),
        ("small", small("vm", vcpus=5)),
        ("small", small("vm", memory_mb=14000)),
        ("small", small("vm", disk_gb=495)),
    ],
)
async def test_what_a_domain_uses_is_not_handed_out(site, flavor, guest, adopted):
    host = await host_with(site, guest)
    if adopted:
        await site.heal()
    assert await room_for(site, flavor) == 0
    host.domains.clear()
    await site.heal()
    assert await room_for(site, flavor) > 0


async def test_an_adopted_domain_counts_once(site):
    await host_with(site, domain("vm", 2, pinning=((0,), (6,)), pci_devices=(GPU,)))
    before = [await room_for(site, each) for each in ("small", "pinned")]
    await site.heal()
    assert [await room_for(site, each) for each in ("small", "pinned")] == before == [2, 1]
    assert not any(provider(site, each).unbooked for each in ("h1-numa0", f"h1-gpu-{GPU}"))


async def test_a_raw_claim_on_a_held_device_is_refused_unless_it_is_the_holders(site):
    await host_with(site, small("vm", pci_devices=(GPU,)))
    wanted = {f"h1-gpu-{GPU}": {"PGPU": 1}}
    candidates = await site.http.get("/allocation_candidates?resources=PGPU:1", headers=PLACEMENT)
    assert candidates.json()["allocation_requests"] == []
    refusal = await claim(site, "other", wanted)
    assert (refusal.status_code, "in use by a domain" in refusal.text) == (409, True)
    assert (await claim(site, "vm", wanted)).status_code == 204
    await site.http.delete(f"/allocations/{uuid_of('vm')}")
    assert (await claim(site, "other", wanted)).status_code == 409


async def test_a_claim_on_one_gpu_does_not_free_the_one_that_its_domain_holds(site):
    await host_with(site, small("vm", pci_devices=(GPU,)), devices=[gpu(GPU), gpu(OTHER_GPU)])
    assert (await claim(site, "vm", {f"h1-gpu-{OTHER_GPU}": {"PGPU": 1}})).status_code == 204
    assert await room_for(site, "gpu") == 0


async def test_a_restored_database_does_not_book_a_gpu_twice(site):
    host = await host_with(site)
    backup = dict(site.store.records)
    await site.create(flavor="gpu")
    await site.build()
    await site.restart(backup)
    await host.sync(site.http)
    assert await room_for(site, "gpu") == 0


@pytest.mark.parametrize("use", ["pci_devices", "shared_functions"])
async def test_a_held_device_stays_taken_across_a_restart(site, use):
    host = await host_with(site, small("vm", **{use: (GPU,)}))
    card = {f"h1-gpu-{GPU}": {"PGPU": 1}}
    await site.restart()
    assert (await claim(site, "other", card)).status_code == 409
    host.domains.clear()
    host.incomplete = {"domains": ("libvirt is down",)}
    await host.sync(site.http)
    assert (await claim(site, "other", card)).status_code == 409
    host.incomplete = {}
    await host.sync(site.http)
    await site.restart()
    assert (await claim(site, "other", card)).status_code == 204


async def test_the_count_outlasts_a_failed_commit(site, monkeypatch):
    await host_with(site, small("vm", pci_devices=(GPU,)))

    def fail(_):
        monkeypatch.undo()
        raise StoreError("the disk is full")

    monkeypatch.setattr(site.store, "commit", fail)
    assert (await claim(site, "vm", {f"h1-gpu-{GPU}": {"PGPU": 1}})).status_code == 503
    while True:
        try:
            assert provider(site, f"h1-gpu-{GPU}").unbooked == {"PGPU": 1}
            break
        except Unavailable:
            await site.parts.ledger.pause()


async def test_an_unreadable_domain_may_hold_anything_exclusive(site):
    host = await host_with(site)
    host.unreadable, host.incomplete = [uuid_of("vm")], {"domains": ("one cannot be read",)}
    await host.sync(site.http)
    assert [await room_for(site, each) for each in (*SPECS, "small")] == [0, 0, 0, 0, 3]
    assert (await claim(site, "vm", {f"h1-gpu-{GPU}": {"PGPU": 1}})).status_code == 204


async def test_a_host_that_cannot_list_its_domains_keeps_what_it_last_said(site):
    host = await host_with(site, small("vm", pci_devices=(GPU,)))
    host.domains, host.incomplete = {}, {"domains": ("libvirt is away",)}
    await host.sync(site.http)
    assert await room_for(site, "gpu") == 0


async def test_a_definition_left_by_a_migration_keeps_only_its_hardware(site):
    guest = domain("vm", 6, pci_devices=(GPU,))
    await host_with(site, replace(guest, state="shutoff"))
    await host_with(site, guest, name="h2")
    await site.heal()
    assert [await room_for(site, each) for each in ("gpu", "small")] == [0, 3]


async def test_unadopted_disks_of_all_hosts_come_off_their_pool(site):
    for name in ("h1", "h2"):
        await host_with(site, small(f"on {name}", disk_gb=240), name=name, pool="nfs")
    assert await room_for(site, "small") == 2


async def test_floating_hugepages_go_where_bound_ones_leave_room(site):
    host = await host_with(site, small("a", memory_mb=1024, page_size_kib=2048), nodes=2)
    await site.heal()
    await host.start(small("b", memory=(MemoryRange(1024, 2048, (0,)),))).sync(site.http)
    assert await room_for(site, "huge") == 0


async def test_a_deleted_guests_room_is_free_before_the_next_scan(site):
    host = await host_with(site)
    made = await site.create(flavor="gpu")
    await site.build()
    await host.get_ticket(site.http)
    overtaken = host.start(small("other")).scan()
    await site.delete(made["id"])
    (order,) = await host.orders(site.http)
    await host.exchange(site.http, Progress(order.instance, order.attempt, "cleaned"))
    await host.deliver(site.http, overtaken)
    assert provider(site, f"h1-gpu-{GPU}").free("PGPU") == 1
    await host.sync(site.http)  # It is still there after all.
    assert provider(site, f"h1-gpu-{GPU}").free("PGPU") == 0


async def test_dedicated_guests_are_counted_in_whole_cores(site):
    await site.flavor("three", vcpus=3, specs=DEDICATED)
    host = await host_with(site, dedicated=(1, 2, 3, 5, 6, 7), cores=((1, 5), (2, 6), (3, 7)))
    assert [await room_for(site, each) for each in ("pinned", "three")] == [3, 1]
    await host.start(small("vm", vcpus=2, pinning=((1,), (2,)))).sync(site.http)
    assert [await room_for(site, each) for each in ("pinned", "three")] == [1, 0]


@pytest.mark.parametrize(
    ("one", "other", "words"),
    [
        ({"pinning": ((4,),)}, {"emulator_cpus": (4,)}, "dedicated CPU 4 is"),
        ({"pinning": ((6,),)}, {"pinning": ((7,),)}, "the core of CPUs 6 and 7 is"),
        ({"pci_devices": (GPU,)}, {"next_boot": small("b", pci_devices=(GPU,))}, GPU),
        ({"pci_devices": (GPU,)}, {"shared_functions": (GPU,)}, GPU),
        ({"pci_devices": (vf_address(PF, 0),)}, {"pci_devices": (vf_address(PF, 0),)}, "41:10.0"),
        ({"pci_devices": (vf_address(PF, 0),)}, {"pci_devices": (vf_address(PF, 1),)}, "IOMMU"),
        ({"shared_functions": (PF,)}, {"shared_functions": (PF,)}, None),
        ({"other_devices": ("interface a",)}, {"other_devices": ("interface a",)}, "interface a"),
        ({"other_devices": ("interface a",)}, {"other_devices": ("interface b",)}, None),
        ({"shared_functions": (PF,)}, {"pci_devices": (vf_address(PF, 2),)}, None),
        ({"pinning": ((4,),)}, {"pinning": ((5,),)}, None),
    ],
)
async def test_heal_reports_any_two_holders_of_one_thing(site, one, other, words):
    first, second = vf_address(PF, 0), vf_address(PF, 1)
    card = replace(nic(PF), group_mates={first: (second,), second: (first,)})
    guests = small("a", **one), small("b", **other)
    await host_with(
        site, *guests, dedicated=(4, 5, 6, 7), cores=((6, 7),), devices=[gpu(GPU), card]
    )
    findings = (await site.heal())["findings"]
    shared = {f["guest"]: words in f["reason"] for f in findings if f["kind"] == "shared_device"}
    assert shared == ({"a": True, "b": True} if words else {})


@pytest.mark.parametrize(
    ("saved", "held"),
    [
        ({"vcpus": 4, "memory_mb": 128}, {"VCPU": 4, "MEMORY_MB": 256}),
        ({"pinning": ((0,),), "nodes": (0,)}, {"VCPU": 1, "MEMORY_MB": 256}),
        ({"page_size_kib": 2048}, {"VCPU": 1, "MEMORY_MB": 256, "CUSTOM_HUGEPAGES_2M": 128}),
    ],
)
async def test_a_guest_is_charged_once_for_the_larger_of_its_two_boots(site, saved, held):
    await host_with(site, small("vm", next_boot=small("vm", **saved)), nodes=2)
    await site.heal()
    assert site.claims[uuid_of("vm")].totals() == held
    assert (await site.heal())["findings"] == []


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"uncounted": ("a USB drive",)}, "a USB drive"),
        ({"pinning": ((5, 6),)}, "dedicated ones (6)"),
    ],
)
async def test_what_cannot_be_counted_is_reported(site, fields, words):
    await host_with(site, small("vm", **fields))
    await site.heal()
    (finding,) = (await site.heal())["findings"]
    assert (finding["kind"], words in finding["reason"]) == ("uncounted", True)


@pytest.mark.parametrize(("cpus", "room"), [((5, 6), 1), ((4, 5), 2), (tuple(range(8)), 2)])
async def test_a_pin_across_shared_and_dedicated_cpus_takes_those_off_offer(site, cpus, room):
    await host_with(site, small("vm", pinning=(cpus,)))
    await site.heal()
    assert await room_for(site, "pinned") == room


async def test_no_hugepage_is_free_beside_a_guest_with_an_unknown_number(site):
    host = await host_with(site, small("vm", uncounted=("pages",), uncounted_hugepages=True))
    assert [await room_for(site, each) for each in ("huge", "gpu")] == [0, 1]
    pages = {"h1-numa0": {"CUSTOM_HUGEPAGES_2M": 8}}
    assert [(await claim(site, each, pages)).status_code for each in ("other", "vm")] == [409, 204]
    await host.start(small("vm")).sync(site.http)
    assert (await claim(site, "other", pages)).status_code == 204


async def test_a_host_that_cannot_build_is_neither_scheduled_nor_counted(site):
    host = await host_with(site)
    host.tree = replace(host.tree, cannot_build="libvirt offers no KVM")
    await host.sync(site.http)
    assert await room_for(site, "small") == 0
    assert "libvirt offers no KVM" in (await site.http.get("/v1/explain?flavor=small")).text
    assert (await site.create(launcher="external"))["status"] == "RESERVED"


async def test_no_guest_is_built_on_a_device_that_the_agent_cannot_give(site):
    stuck = replace(gpu(GPU), cannot_build="it is in no IOMMU group")
    await host_with(site, devices=[stuck])
    assert [await room_for(site, each) for each in ("gpu", "small")] == [0, 3]
    assert "no IOMMU group" in (await site.http.get("/v1/explain?flavor=gpu")).text
    await host_with(site, name="h2", devices=[stuck, gpu(OTHER_GPU)])
    assert await room_for(site, "gpu") == 1
    question = {"flavor": "gpu", "launcher": "external"}
    assert (await site.http.get("/v1/capacity", params=question)).json()["fits"] == 3


async def counts_through_claims(seed):
    rng, counts = random.Random(seed), []
    asks = [{}, {"VCPU": 1}, {"VCPU": 1, "MEMORY_MB": 256}, {"VCPU": 2, "PCPU": 1}, {"PCPU": 1}]
    async with Site() as site:
        await host_with(site, small("vm0"), small("vm1", pinning=((6,),)), cores=((6, 7),))
        await host_with(site, small("vm2"), name="h2")
        for _ in range(80):
            guest, node = f"vm{rng.randrange(5)}", rng.choice(["h1-numa0", "h2-numa0"])
            await site.http.delete(f"/allocations/{uuid_of(guest)}", headers=PLACEMENT)
            counts.append([provider(site, each).unbooked for each in ("h1-numa0", "h2-numa0")])
            await claim(site, guest, {node: asked} if (asked := rng.choice(asks)) else {})
            counts.append([provider(site, each).unbooked for each in ("h1-numa0", "h2-numa0")])
    return counts


async def test_the_claims_that_are_not_counted_again_change_no_count(monkeypatch):
    counts = await counts_through_claims(seed=1)
    monkeypatch.setattr("moorage_reconciler.ledger.draft.is_exclusive", lambda _: True)
    assert counts == await counts_through_claims(seed=1)
    assert len(set(map(repr, counts))) > 5
