import pytest

from moorage_reconciler.ledger.claims import write_claims
from moorage_reconciler.ledger.plans import save_provider
from moorage_reconciler.model.group import GROUPS, Group
from moorage_reconciler.model.instance import INSTANCES, Instance
from tests.support.ledgers import consumer, provider, reconciler, uuid_of

pytestmark = pytest.mark.anyio


def fill(draft):
    draft.put(GROUPS, Group("g", "project", "apart", "spread", "host", "strict", 0.0))
    for guest, host in ("a", "h1"), ("b", "h2"):
        save_provider(draft, provider(host, VCPU=8))
        draft.put(INSTANCES, Instance(uuid_of(guest), "project", guest, "ACTIVE", "g"))
        write_claims(draft, [consumer(guest, {host: {"VCPU": 1}})])


def on(host):
    return {
        "allocations": {uuid_of(host): {"resources": {"VCPU": 1}}},
        "project_id": "project",
        "user_id": "user",
        "consumer_generation": 1,
        "consumer_type": "INSTANCE",
    }


H1 = {uuid_of("h1"): {"resource_provider_generation": 2, "inventories": {"VCPU": {"total": 8}}}}


@pytest.mark.parametrize(
    ("method", "url", "body"),
    [
        ("PUT", f"/allocations/{uuid_of('b')}", on("h1")),
        ("POST", "/allocations", {uuid_of("b"): on("h1")}),
        ("POST", "/reshaper", {"inventories": H1, "allocations": {uuid_of("b"): on("h1")}}),
    ],
)
async def test_no_route_puts_two_members_on_one_host(method, url, body):
    async with reconciler() as (parts, http):
        await parts.ledger.write(fill)
        response = await http.request(method, url, json=body, headers={"X-Roles": "service"})
        assert response.status_code == 409
        assert "cannot go there" in response.json()["errors"][0]["detail"]


async def test_two_members_can_swap_hosts_in_one_request():
    async with reconciler() as (parts, http):
        await parts.ledger.write(fill)
        swap = {uuid_of("a"): on("h2"), uuid_of("b"): on("h1")}
        assert (await http.post("/allocations", json=swap)).status_code == 204


async def test_a_member_is_not_moved_onto_another_by_a_new_parent():
    async with reconciler() as (parts, http):
        await parts.ledger.write(fill)
        empty = (await http.post("/resource_providers", json={"name": "empty"})).json()["uuid"]
        for parent, status in ((uuid_of("h1"), 409), (empty, 200)):
            body = {"name": "h2", "parent_provider_uuid": parent}
            response = await http.put(f"/resource_providers/{uuid_of('h2')}", json=body)
            assert response.status_code == status, response.text
