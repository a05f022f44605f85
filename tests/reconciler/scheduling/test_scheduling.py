import asyncio
import random
from uuid import uuid4

import pytest
from msgspec.structs import replace

from moorage_reconciler.ledger.claims import write_claims
from moorage_reconciler.model.catalogue import Flavor
from moorage_reconciler.model.consumer import Allocation, Consumer
from moorage_reconciler.model.fleet import finish
from moorage_reconciler.model.host import HOSTS
from moorage_reconciler.model.instance import Request
from moorage_reconciler.model.provider import PROVIDERS, SHARES_VIA_AGGREGATE, Inventory, Provider
from moorage_reconciler.scheduling.shape import shape_of
from moorage_reconciler.search.candidates import search
from tests.support.agents import gpu, nic
from tests.support.claiming import candidates_in
from tests.support.launching import INSTANCES, TENANT, Site

pytestmark = pytest.mark.anyio

GPU, PF = "0000:08:00.0", "0000:41:00.0"


def on_physnet(device):
    return replace(device, traits={"CUSTOM_PHYSNET_DATA_1": "pci"})


async def placed(tree, vcpus=2, ram=2048, specs=None, networks=()):
    """What one guest holds on one host, once heal has agreed with it; or else its fault."""
    async with Site() as site:
        await site.host("h", **tree)
        await site.add("network", name="fast", kind="sriov", source="data-1")
        await site.flavor("f", vcpus, ram, 10, specs)
        view = await site.create(flavor="f", networks=networks)
        if view["fault"]:
            assert not site.claims and (await site.used())["instances"] == 0
            return view["fault"]["message"].removeprefix("No valid host was found: ")
        await site.build()
        assert not (await site.heal(apply=False))["findings"]
        assert (view["vcpus"], view["ramMb"]) == (vcpus, ram)
        return view["allocations"]


DISK = {"h": {"DISK_GB": 10}}
SMALL = {"VCPU": 2, "MEMORY_MB": 2048}


@pytest.mark.parametrize(
    ("tree", "request_", "held"),
    [
        ({}, {}, DISK | {"h-numa0": SMALL}),
        ({"layout": "flat"}, {"vcpus": 12}, {"h": {"VCPU": 12, "MEMORY_MB": 2048, "DISK_GB": 10}}),
        ({"pool": "nfs"}, {}, {"nfs": {"DISK_GB": 10}, "h-numa0": SMALL}),
        (
            {"nodes": 4},
            {"vcpus": 12},
            DISK | {f"h-numa{n}": {"VCPU": 6, "MEMORY_MB": 1024} for n in (0, 1)},
        ),
        (
            {"offline": range(5)},
            {"vcpus": 10},
            DISK
            | {
                "h-numa0": {"VCPU": 3, "MEMORY_MB": 1024},
                "h-numa1": {"VCPU": 7, "MEMORY_MB": 1024},
            },
        ),
        (
            {},
            {"specs": {"hw:numa_nodes": "2"}},
            DISK | {f"h-numa{n}": {"VCPU": 1, "MEMORY_MB": 1024} for n in (0, 1)},
        ),
        (
            {"dedicated": (14, 15)},
            {"specs": {"hw:cpu_policy": "dedicated"}},
            DISK | {"h-numa1": {"PCPU": 2, "MEMORY_MB": 2048}},
        ),
        *(
            (
                {"hugepages": 1024},
                {"specs": {"hw:mem_page_size": size}},
                DISK | {"h-numa0": {"VCPU": 2, "CUSTOM_HUGEPAGES_2M": 1024}},
            )
            for size in ("2MB", "2048", "large", "any")
        ),
        ({}, {"specs": {"hw:mem_page_size": "any"}}, DISK | {"h-numa0": SMALL}),
        (
            {"devices": [gpu(GPU, node=1)]},
            {"specs": {"resources:PGPU": "1", "trait:HW_CPU_X86_AVX2": "required"}},
            DISK | {"h-numa1": SMALL, f"h-gpu-{GPU}": {"PGPU": 1}},
        ),
        ({"devices": [gpu(GPU, node=0)]}, {}, DISK | {"h-numa1": SMALL}),
        (
            {"devices": [gpu(GPU, node=1)], "offline": range(9, 16)},
            {"specs": {"resources1:PGPU": "1"}},
            DISK | {"h-numa0": SMALL, f"h-gpu-{GPU}": {"PGPU": 1}},
        ),
        (
            {"devices": [nic("0000:21:00.0"), on_physnet(nic(PF, node=1))]},
            {"networks": ["fast", "fast"]},
            DISK | {"h-numa1": SMALL, f"h-pf-{PF}": {"SRIOV_NET_VF": 2}},
        ),
    ],
)
async def test_what_a_guest_is_given(tree, request_, held):
    assert await placed(tree, **request_) == held


@pytest.mark.parametrize(
    ("tree", "request_", "reason"),
    [
        ({}, {"vcpus": 17}, "17 VCPU"),
        ({}, {"ram": 40000}, "40000 MEMORY_MB"),
        ({"disk_gb": 9}, {}, "10 DISK_GB"),
        ({"disk_gb": 9, "pool": "nfs"}, {}, "10 DISK_GB"),
        ({"launches": False}, {}, "allows launches"),
        ({}, {"specs": {"resources:PGPU": "1"}}, "1 PGPU"),
        ({}, {"specs": {"trait:CUSTOM_GOLD": "required"}}, "the trait CUSTOM_GOLD"),
        ({}, {"specs": {"trait:HW_CPU_X86_AVX2": "forbidden"}}, "without the trait HW_CPU_X86"),
        ({}, {"specs": {"hw:cpu_policy": "dedicated"}}, "2 PCPU"),
        ({}, {"specs": {"hw:mem_page_size": "1GB"}}, "2 CUSTOM_HUGEPAGES_1G"),
        ({}, {"vcpus": 12, "specs": {"hw:numa_nodes": "1"}}, "hw:numa_nodes=1"),
        ({"layout": "flat"}, {"specs": {"hw:numa_nodes": "2"}}, "hw:numa_nodes=2"),
        ({"devices": [nic(PF)]}, {"networks": ["fast"]}, "SRIOV_NET_VF free with the right traits"),
    ],
)
async def test_the_fault_names_the_requirement(tree, request_, reason):
    assert reason in await placed(tree, **request_)


async def test_the_fault_shows_a_tenant_no_layout():
    async with Site() as site:
        await site.host("alpha", cpus=64, zone="north", rack="rack-7")
        await site.host("beta", zone="south", rack="rack-8")
        await site.flavor("wide", vcpus=40)
        view = await site.create(flavor="wide", availabilityZone="south")
        assert view["fault"]["detail"].count("1 ruled out") == 2
        good = await site.create(availabilityZone="south")
        assert good["host"] == "beta"
        await site.build()
        seen = [(await site.http.get(INSTANCES, headers=TENANT)).json()]
        for id in (view["id"], good["id"]):
            seen += [await site.show(id, TENANT), await site.events(id, TENANT)]
        assert "40 VCPU" in seen[1]["fault"]["message"]
        for word in ("alpha", "beta", "north", "south", "rack", "numa", "ruled out"):
            assert word not in str(seen)


@pytest.mark.parametrize(("strategy", "hosts"), [("spread", "abcabc"), ("pack", "aaaaaa")])
async def test_spreading_and_packing(strategy, hosts):
    async with Site(strategy=strategy) as site:
        for name in "abc":
            await site.host(name)
        assert "".join([(await site.create())["host"] for _ in hosts]) == hosts


async def test_gpu_hosts_are_kept_for_gpu_work_and_one_node_beats_a_roomier_host():
    async with Site() as site:
        await site.host("gpus", cpus=4, memory_mb=65536, devices=[gpu(GPU)])
        await site.host("many-nodes", nodes=8, cpus=4)
        await site.host("one-node", nodes=1, cpus=6)
        await site.flavor("six", vcpus=6)
        assert (await site.create())["host"] == "many-nodes"
        assert (await site.create(flavor="six"))["host"] == "one-node"
        assert (await site.create(flavor="six"))["host"] == "many-nodes"


async def test_the_kept_ranking_chooses_as_a_fresh_one_would():
    """Across a restart the ranking is made anew, so both runs must agree."""

    async def hosts_chosen(restart_every):
        rng, chosen, live = random.Random(5), [], []
        async with Site() as site:
            for n in range(70):
                layout = rng.choice(["numa", "flat"])
                await site.host(f"h{n:02}", layout=layout, cpus=rng.choice([2, 4, 8]), pool="nfs")
            await site.flavor("wide", vcpus=12, disk=1)
            await site.flavor("thin", vcpus=3, disk=5)
            for step in range(60):
                if step % restart_every == 19:
                    await site.restart()
                    await asyncio.gather(*(each.sync(site.http) for each in site.hosts.values()))
                if live and rng.random() < 0.3:
                    await site.delete(live.pop(rng.randrange(len(live))))
                view = await site.create(flavor=rng.choice(["wide", "thin"]), launcher="external")
                live.append(view["id"])
                chosen.append(view.get("host"))
        return chosen

    kept = await hosts_chosen(restart_every=1)
    assert kept == await hosts_chosen(restart_every=20) and len(set(kept)) > 10


async def test_silent_and_disabled_hosts_take_nothing():
    async with Site() as site:
        await site.host("big", cpus=64)
        site.clock.advance(1000)
        assert "is reporting" in (await site.create())["fault"]["message"]
        await site.host("off", cpus=32, traits=["COMPUTE_STATUS_DISABLED"])
        await site.host("small")
        assert (await site.create())["host"] == "small"


async def test_after_a_restart_requests_wait_for_agents_but_not_for_ever():
    async with Site() as site:
        h1 = await site.host("h1", zone="a")
        await site.host("h2", zone="b")
        await site.restart()
        soon, never = [(await site.ask(availabilityZone=zone)).json()["id"] for zone in "ab"]
        await site.flavor("huge", vcpus=99)
        assert (await site.create(flavor="huge"))["status"] == "ERROR"
        assert [(await site.show(id))["status"] for id in (soon, never)] == ["BUILD"] * 2
        await h1.sync(site.http)
        await site.until(soon, lambda view: view.get("host") == "h1")
        site.clock.advance(91)
        await site.until(never, lambda view: view["status"] == "ERROR")


async def test_a_claim_made_in_the_same_batch_sends_the_scheduler_down_the_list():
    async with Site() as site:
        big = await site.host("big", layout="flat", cpus=32)
        await site.host("small")
        await site.delete((await site.create(launcher="external"))["id"])
        ledger = site.parts.ledger
        rows = (Allocation(ledger.fleet.get(HOSTS, big.host_id).root, "VCPU", 64),)
        write = ledger.write

        def with_a_rival(decide):
            ledger.write = write
            write(lambda draft: write_claims(draft, [Consumer("rival", "p", "u", rows)]))
            return write(decide)

        ledger.write = with_a_rival
        assert (await site.create())["host"] == "small"


@pytest.mark.parametrize(("satisfaction", "members"), [("strict", 3), ("best-effort", 9)])
async def test_a_group_is_spread_before_any_weigher_is_heard(satisfaction, members):
    async with Site() as site:
        for n in range(6):
            await site.host(f"h{n}", rack=f"r{n % 3}", cpus=64 if n % 3 == 0 else 8)
        group = {"name": "g", "level": "rack", "satisfaction": satisfaction}
        await site.http.post("/v1/projects/web/compute/placement-groups", json=group)
        views = await asyncio.gather(*(site.create(placementGroup="g") for _ in range(9)))
        racks = sorted(int(view["host"][1]) % 3 for view in views if "host" in view)
        assert racks == sorted([0, 1, 2] * (members // 3))
        assert all(
            "'g' is strict at level rack" in v["fault"]["message"] for v in views if v["fault"]
        )


async def test_the_search_agrees_with_what_was_claimed():
    async with Site() as site:
        await site.host("h", devices=[gpu(GPU)])
        specs = {"resources1:PGPU": "1", "trait:HW_CPU_X86_AVX2": "required"}
        query = shape_of(Request(Flavor("f", 2, 2048, 10, specs)), built=True).as_query()
        fleet = site.parts.ledger.fleet
        offered = [each.allocations for each in candidates_in(finish(search(fleet, query)))]
        await site.flavor("f", specs=specs)
        assert site.claims[(await site.create(flavor="f"))["id"]].by_provider() in offered


@pytest.mark.parametrize("end", ["drained", "deleted", "kept to itself"])
async def test_a_sharing_provider_stops_lending(end):
    """What a host last offered is out of date, although the host itself has not changed."""
    async with Site() as site:
        hosts = [await site.host(f"h{n}") for n in range(3)]
        lender, aggregate = str(uuid4()), str(uuid4())

        def share(draft):
            addresses = {"IPV4_ADDRESS": Inventory(2)}
            traits = frozenset([SHARES_VIA_AGGREGATE])
            pool = Provider(lender, "addresses", lender, inventories=addresses, traits=traits)
            roots = [draft.get(PROVIDERS, draft.get(HOSTS, h.host_id).root) for h in hosts]
            for provider in (pool, *roots):
                draft.put(PROVIDERS, replace(provider, aggregates=(aggregate,)))

        def withdraw(draft):
            if end == "deleted":
                draft.delete(PROVIDERS, lender)
            else:
                draft.put(PROVIDERS, replace(draft.get(PROVIDERS, lender), traits=frozenset()))

        await site.parts.ledger.write(share)
        await site.flavor("public", specs={"resources:IPV4_ADDRESS": "1"})
        if end == "drained":
            await asyncio.gather(*(site.create(flavor="public") for _ in range(3)))
        else:
            site.clock.advance(1000)
            assert "is reporting" in (await site.create(flavor="public"))["fault"]["message"]
            await site.parts.ledger.write(withdraw)
            await site.build()
        assert "1 IPV4_ADDRESS" in (await site.create(flavor="public"))["fault"]["message"]


async def test_a_mixed_guest_is_ordered_with_the_vcpus_that_its_mask_dedicates():
    async with Site() as site:
        host = await site.host("h", dedicated=(13, 14, 15))
        specs = {"hw:cpu_policy": "mixed", "hw:cpu_dedicated_mask": "^1"}
        await site.flavor("mixed", vcpus=4, specs=specs)
        held = (await site.create(flavor="mixed"))["allocations"]
        assert held == DISK | {"h-numa1": {"VCPU": 1, "PCPU": 3, "MEMORY_MB": 2048}}
        (order,) = await host.orders(site.http)
        assert order.guest.dedicated_vcpus == (0, 2, 3)
