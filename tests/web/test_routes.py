"""The page's files, and the routes made for it."""

import asyncio

import pytest

from moorage_reconciler.api.v1.heal import HealRoutes
from tests.support.agents import domain, host_tree
from tests.support.fleets import open_site
from tests.support.ledgers import uuid_of

pytestmark = pytest.mark.anyio


async def test_the_files_need_no_token_and_the_data_does():
    async with open_site() as site:
        del site.http.headers["X-Auth-Token"]
        page = await site.http.get("/ui")
        assert page.headers["content-type"] == "text/html; charset=utf-8"
        assert page.headers["content-security-policy"].startswith("default-src 'none'")
        again = await site.http.get("/ui", headers={"If-None-Match": page.headers["etag"]})
        assert again.status_code == 304
        assert (await site.http.post("/ui")).status_code == 405
        for path in ("/ui/%2e%2e/files.py", "/v1/overview", "/v1/placement-groups"):
            assert (await site.http.get(path)).status_code == 401


async def test_the_overview_sums_each_tree_and_names_its_troubles():
    async with open_site() as site:
        await site.join("h1", host_tree(rack="r1", zone="z"), interval=1)
        await site.claim("vm", {"h1-numa0": {"VCPU": 9}}, observed=True)
        await site.http.patch("/v1/hosts/h1", json={"disabled": True})
        site.ledger.clock.advance(3600)
        await site.join("h2")
        await site.http.post("/resource_providers", json={"name": "nova-1"})
        overview = (await site.http.get("/v1/overview")).json()
    hosts = {each.pop("name"): each for each in overview.pop("hosts")}
    assert overview == {"consumers": 1, "simulated": False}
    assert hosts["h1"] == {
        "usage": {"VCPU": [9, 16], "MEMORY_MB": [0, 32768], "DISK_GB": [0, 500]},
        "rack": "r1",
        "zone": "z",
        "troubles": ["silent", "over_capacity", "disabled"],
    }
    assert list(hosts["h2"]) == ["usage"]
    assert hosts["nova-1"] == {"usage": {}}


async def test_groups_of_every_project_come_in_pages():
    async with open_site() as site:
        for project in ("b", "a", "c"):
            path = f"/v1/projects/{project}/compute/placement-groups"
            await site.http.post(path, json={"name": "db"})
        page = (await site.http.get("/v1/placement-groups?limit=1&offset=1")).json()
        assert [each["group"]["project"] for each in page["groups"]] == ["b"]
        assert (page["total"], page["violated"]) == (3, 0)
        assert (await site.http.get("/v1/placement-groups?offset=-1")).status_code == 400


async def test_a_look_at_drift_writes_nothing_and_does_not_wait_for_a_run():
    async with open_site() as site:
        agent = await site.join("h1")
        await site.report(agent.start(domain("vm")))
        (routes,) = (each for each in site.parts.routes if isinstance(each, HealRoutes))
        async with routes.healer.runs.next():
            answer = await asyncio.wait_for(site.http.get("/v1/heal/preview"), 30)
        (finding,) = answer.json()["findings"]
        assert (finding["kind"], finding["outcome"]) == ("missing", "planned")
        assert site.held("vm") == {}


async def test_a_heal_makes_only_the_repairs_that_were_previewed_and_so_does_an_undo():
    async def outcomes(path, **body):
        report = (await site.http.post(path, json=body)).raise_for_status().json()
        return report, {each["consumer"]: each["outcome"] for each in report["findings"]}

    async with open_site() as site:
        agent = await site.join("h1")
        await site.report(agent.start(domain("same")).start(domain("grows", vcpus=1)))
        preview, _ = await outcomes("/v1/heal")
        await site.report(agent.start(domain("grows", vcpus=2)).start(domain("new")))
        repairs = [each["repair"] for each in preview["findings"]]
        _, done = await outcomes("/v1/heal", apply=True, repairs=repairs)
        refused = {uuid_of("grows"): "refused", uuid_of("new"): "refused"}
        assert done == {uuid_of("same"): "done", **refused}
        assert site.held("same") and not site.held("grows") and not site.held("new")

        run, _ = await outcomes("/v1/heal", apply=True)
        undo = f"/v1/heal/runs/{run['run']}/undo"
        repairs = {
            each["consumer"]: each["repair"] for each in (await outcomes(undo))[0]["findings"]
        }
        _, done = await outcomes(undo, apply=True, repairs=[repairs[uuid_of("new")]])
        assert done == refused | {uuid_of("new"): "done"}
        assert site.held("grows") and not site.held("new")


async def test_the_journal_names_guests_and_racks():
    async with open_site() as site:
        agent = await site.join("h1", host_tree(rack="r1"))
        await site.report(agent.start(domain("vm")))
        await site.http.post("/v1/heal", json={"apply": True})
        await site.http.patch("/v1/hosts/h1", json={"zone": "z"})
        moved, adopted = (await site.http.get("/v1/journal?host=%20H1%20")).json()["entries"]
    assert adopted["guests"] == {uuid_of("vm"): "vm"}
    assert sorted(moved["aggregates"].values()) == ["rack r1", "zone z"]


async def test_a_tree_without_an_agent_says_who_holds_it():
    async with open_site() as site:
        made = (await site.http.post("/resource_providers", json={"name": "nova-1"})).json()
        path = f"/resource_providers/{site.provider('nova-1').uuid}/inventories"
        body = {"resource_provider_generation": made["generation"]}
        await site.http.put(path, json=body | {"inventories": {"VCPU": {"total": 8}}})
        await site.claim("vm", {"nova-1": {"VCPU": 2}})
        (tree,) = (await site.http.get("/v1/trees?host=nova-1")).json()["trees"]
    assert [each["allocations"] for each in tree["guests"]] == [{"nova-1": {"VCPU": 2}}]


async def test_a_guest_is_shown_by_uuid_and_only_an_administrator_sees_a_bare_domain():
    async with open_site() as site:
        await site.report((await site.join("h1")).start(domain("vm")))
        wanted = {"principal": "tenant", "project": "shop"}
        member = {"X-Auth-Token": (await site.http.post("/v1/tokens", json=wanted)).json()["token"]}
        path = f"/v1/guests/{uuid_of('vm').upper()}"
        guest = (await site.http.get(path)).json()
        assert (guest["name"], guest["project"], guest["allocations"]) == ("vm", None, {})
        assert (guest["hosts"], guest["domains"]) == (["h1"], {"h1": "running"})
        assert (await site.http.get(path, headers=member)).status_code == 404
        assert (await site.http.get(f"/v1/guests/{uuid_of('none')}")).status_code == 404


@pytest.mark.parametrize(
    ("sender", "media_type", "status"),
    [
        ({"Sec-Fetch-Site": "cross-site"}, "text/plain", 403),
        ({"Sec-Fetch-Site": "same-site"}, "text/plain", 403),
        ({"Sec-Fetch-Site": "same-origin", "Origin": "https://proxy.test"}, "text/plain", 200),
        ({"Sec-Fetch-Site": "cross-site"}, "application/json", 200),
        ({"Origin": "http://other.test"}, "text/plain", 403),
        ({"Origin": "null"}, "text/plain", 403),
        ({"Origin": "http://ops.test:8778"}, "text/plain", 200),
        ({"Origin": "http://proxy.test"}, "application/json", 200),
        ({}, "application/x-www-form-urlencoded", 200),  # As `curl -d` sends it.
    ],
    ids=str,
)
async def test_another_sites_form_changes_nothing(sender, media_type, status):
    headers = sender | {"Host": "ops.test:8778", "Content-Type": media_type}
    async with open_site() as site:
        await site.report((await site.join("h1")).start(domain("vm")))
        answer = await site.http.post("/v1/heal", content='{"apply": true}', headers=headers)
        assert (answer.status_code, bool(site.held("vm"))) == (status, status == 200)
