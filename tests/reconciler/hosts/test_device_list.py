"""Every card, with its state and who holds it."""

import pytest

from tests.support.agents import domain, gpu, host_tree, nic, vf_address
from tests.support.launching import TENANT, Site
from tests.support.ledgers import uuid_of

pytestmark = pytest.mark.anyio

A, B, C, D, PF = (f"0000:{bus}:00.0" for bus in ("1a", "1b", "1c", "1d", "41"))
MDEV = uuid_of("slice")
CARDS = [gpu(A), gpu(B), gpu(C), gpu(D, vgpus=4, mdevs=[MDEV]), nic(PF, bandwidth=100)]


async def listed(site, **query):
    return (await site.http.get("/v1/devices", params=query)).raise_for_status().json()


async def states(site, **query):
    return [(e["state"], e["free"]) for e in (await listed(site, **query))["devices"]]


async def test_a_card_is_free_only_if_a_guest_could_have_it():
    async with Site() as site:
        host = await site.host("h1", devices=CARDS)
        assert await states(site) == [("free", 1)] * 3 + [("free", 4)]
        host.start(domain("by-hand", pci_devices=(A, vf_address(PF, 1)), mdevs=(MDEV,)))
        await host.sync(site.http)
        await site.http.post("/v1/hosts/h1/withhold", json={"device": B, "reason": "ECC"})
        await site.flavor("gpu", specs={"resources:PGPU": "1"})
        built = await site.create(name="train", flavor="gpu")

        a, b, c, d = (await listed(site))["devices"]
        assert await states(site) == [("used", 0), ("withheld", 0), ("used", 0), ("partly_used", 3)]
        assert a["holders"] == [{"uuid": uuid_of("by-hand"), "name": "by-hand", "parts": [A]}]
        assert (b["reason"], b["usage"]) == ("ECC", {"PGPU": {"used": 0, "capacity": 1}})
        assert c["holders"] == [
            {"uuid": built["id"], "name": "train", "project": "web", "claimed": 1}
        ]
        assert d["holders"][0]["parts"] == [MDEV]
        [pf] = (await listed(site, kind="nic"))["devices"]
        assert (pf["free"], list(pf["usage"])) == (3, ["SRIOV_NET_VF"])
        assert await states(site, state="used", host=" H1") == [("used", 0)] * 2

        await site.build()
        site.clock.advance(3600)
        assert (await states(site))[3] == ("unknown", 0)
        await site.http.patch("/v1/hosts/h1", json={"disabled": True})
        assert (await states(site))[3] == ("unavailable", 0)
        host.tree = host_tree(devices=[each for each in CARDS if each.address != C])
        await host.sync(site.http)
        gone = (await listed(site))["devices"][2]
        assert "vanished" in gone["reason"] and gone["holders"] == [
            c["holders"][0] | {"parts": [C]}
        ]
        assert (await site.http.get("/v1/devices", headers=TENANT)).status_code == 403


async def test_pages_give_every_card_once_and_a_cloud_s_too():
    async with Site() as site:
        for name in ("h2", "h1"):
            await site.host(name, devices=CARDS)
        root = (await site.http.post("/resource_providers", json={"name": "nova/1"})).json()
        card = {"name": "nova_pci_0000_84_00_0", "parent_provider_uuid": root["uuid"]}
        uuid = (await site.http.post("/resource_providers", json=card)).json()["uuid"]
        vgpus = {"resource_provider_generation": 0, "inventories": {"VGPU": {"total": 8}}}
        await site.http.put(f"/resource_providers/{uuid}/inventories", json=vgpus)

        whole = (await listed(site, kind="all"))["devices"]
        own = [(host, each) for host in ("h1", "h2") for each in (A, B, C, D, PF)]
        assert [(e["host"], e["address"]) for e in whole] == [*own, ("nova/1", "0000:84:00.0")]
        for limit in (1, 3, 5, 11):
            pages = [await listed(site, kind="all", limit=limit)]
            while after := pages[-1]["next"]:
                pages.append(await listed(site, kind="all", limit=limit, after=after))
            assert [each for page in pages for each in page["devices"]] == whole
            assert len(pages) == -(-len(whole) // limit)
