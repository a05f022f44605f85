"""Every route, with every kind of token: no way across projects, and no layout for a tenant."""

import asyncio
import itertools
import re

import pytest

from moorage_common.wire.builds import Failure
from moorage_common.wire.enrolment import hash_secret, new_secret
from moorage_reconciler.api.v1.routing import PREFIX
from moorage_reconciler.model.provider import PROVIDERS
from tests.support.launching import Site
from tests.support.ledgers import uuid_of

pytestmark = pytest.mark.anyio

EVERYTHING = {"statements": [{"effect": "allow", "actions": ["*"], "resources": ["*"]}]}
OPEN_TO_ALL = {"/v1/whoami", "/v1/openapi.json"}
LAYOUT = "layout-"
THEIRS = "theirs-"


async def populate(site, project, prefix):
    """A group, and members that are active, failed in their build, and fit nowhere."""
    base = f"/v1/projects/{project}/compute"
    group = {"name": f"{prefix}group", "level": "rack"}
    refs = [(await site.http.post(f"{base}/placement-groups", json=group)).json()["id"]]
    broken = Failure("spawning", "it did not start", f"{LAYOUT}detail", elsewhere=False)
    for number, failure in enumerate([broken, None, None, None]):
        for host in site.hosts.values():
            host.failure = failure
        body = {"name": f"{prefix}vm{number}", "flavor": "small", "placementGroup": group["name"]}
        refs.append((await site.http.post(f"{base}/instances", json=body)).json()["id"])
        view = {"status": "BUILD"}
        while view["status"] == "BUILD":
            await asyncio.sleep(0.01)
            await site.build()
            view = (await site.http.get(f"{base}/instances/{refs[-1]}")).json()
    volume = {"name": f"{prefix}volume", "pool": f"{LAYOUT}pool", "volume": f"{LAYOUT}{project}"}
    await site.add("volume", **volume, project=project, hosts=[f"{LAYOUT}h1"])
    return [*refs, group["name"], f"{prefix}vm1", volume["name"]]


async def tokens_of(site):
    async def issue(path, **wanted):
        return (await site.http.post(path, json=wanted)).raise_for_status().json()["token"]

    policies = {"custom": EVERYTHING} | {n: n for n in ("member", "reader", "monitor", "service")}
    tokens = {
        name: await issue("/v1/tokens", principal=name, project="web", policy=policy)
        for name, policy in policies.items()
    }
    tokens |= {"join": await issue("/v1/join-tokens", uses=2), "host": new_secret()}
    enrolment = {"hostId": uuid_of("new"), "name": "new", "secretHash": hash_secret(tokens["host"])}
    await site.http.post("/v1/enrol", json=enrolment, headers={"X-Auth-Token": tokens["join"]})
    return tokens | {"invalid": new_secret(), "none": ""}


async def requests_for(site, refs):
    paths = (await site.http.get(f"{PREFIX}/openapi.json")).json()["paths"]
    assert len(paths) > 30
    for template, operations in paths.items():
        for method, project, ref in itertools.product(operations, ("web", "other"), refs):
            if "{" in template or (project, ref) == ("web", refs[0]):
                path = re.sub(r"{\w+}", ref, template.replace("{project}", project))
                yield method.upper(), path, ref


def bodies(path, ref):
    if path.endswith("/instances"):
        base = {"name": "new", "flavor": "small"}
        return [base | {"placementGroup": ref}, base | {"volumes": [ref]}]
    if path.endswith("/placement-groups"):
        return [{"name": "new", "adoptInstanceIds": [ref]}]
    return [{"displayName": "changed"} if "/placement-groups/" in path else {}]


def allowed(kind, method, path):
    """Who gets past the door at all."""
    own = path.startswith(("/v1/projects/web/", "/v1/find", "/v1/guests/")) or re.match(
        r"/v1/(flavor|image|network|volume)s", path
    )
    return {
        "member": own,
        "custom": own,
        "reader": own and method == "GET",
        "service": method == "POST" and path.endswith("/events"),
        "join": path == "/v1/enrol",
        "host": path.startswith(("/v1/sync", "/v1/enrol/")),
    }.get(kind) or (path in OPEN_TO_ALL and kind not in ("invalid", "none"))


@pytest.mark.timeout(600)
async def test_no_token_crosses_projects_or_sees_the_layout():
    async with Site() as site:
        for name in ("h1", "h2"):
            places = {level: f"{LAYOUT}{level}-{name}" for level in ("rack", "zone", "power")}
            await site.host(LAYOUT + name, **places)
        ours, theirs = await populate(site, "web", "our-"), await populate(site, "other", THEIRS)
        fleet = site.parts.ledger.fleet
        secrets = [LAYOUT, THEIRS, *theirs, *fleet.records(PROVIDERS)]
        secrets += [host.host_id for host in site.hosts.values()]
        listings = [f"/v1/projects/other/compute/{n}" for n in ("instances", "placement-groups")]
        before = [(await site.http.get(each)).json() for each in listings]
        assert [each["status"] for each in before[0]["instances"]].count("ACTIVE") == 2

        tokens, succeeded = await tokens_of(site), set()
        requests = {each async for each in requests_for(site, [*ours, *theirs, f"{LAYOUT}h1"])}
        for method, path, ref in sorted(requests, key=lambda each: (each[0] != "GET", each)):
            site.clock.advance(1)
            for (kind, token), body in itertools.product(tokens.items(), bodies(path, ref)):
                answer = await site.http.request(
                    method, path, json=body, headers={"X-Auth-Token": token}
                )
                about = f"{kind}: {method} {path} {body}: {answer.status_code} {answer.text}"
                assert answer.status_code < 500 and answer.status_code != 429, about
                if not allowed(kind, method, path):
                    assert answer.status_code in (401, 403, 404), about
                if kind in ("member", "custom", "reader") and "/projects/other/" in path:
                    assert answer.status_code == 404, about
                if answer.is_success:
                    succeeded.add((kind, method))
                # An error may repeat what the caller itself said.
                text = answer.text if answer.is_success else answer.text.replace(ref, "")
                assert not [each for each in secrets if each in text], about

        assert succeeded >= {("member", each) for each in ("GET", "POST", "PATCH", "DELETE")}
        for host in site.hosts.values():
            await host.sync(site.http)
        assert [(await site.http.get(each)).json() for each in listings] == before
