"""Where upstream is wrong about claims. The races run against a real server."""

import asyncio
from collections import Counter

import httpx
import pytest

from tests.support.ledgers import uuid_of
from tests.support.server import Server

pytestmark = pytest.mark.anyio


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("claims")) as running:
        yield running


@pytest.fixture
async def http(server):
    options = {"headers": server.http.headers, "timeout": 60, "trust_env": False}
    async with httpx.AsyncClient(base_url=server.url, **options) as client:
        yield client


async def offer(http, name, **totals):
    await http.post("/resource_providers", json={"name": name, "uuid": uuid_of(name)})
    inventories = {each: {"total": total} for each, total in totals.items()}
    url = f"/resource_providers/{uuid_of(name)}/inventories"
    generation = (await http.get(url)).json()["resource_provider_generation"]
    body = {"resource_provider_generation": generation, "inventories": inventories}
    (await http.put(url, json=body)).raise_for_status()


async def claim(http, name, provider, generation=None, **amounts):
    body = {
        "allocations": {uuid_of(provider): {"resources": amounts}} if amounts else {},
        "project_id": "p",
        "user_id": "u",
        "consumer_generation": generation,
        "consumer_type": "INSTANCE",
    }
    return (await http.put(f"/allocations/{uuid_of(name)}", json=body)).status_code


async def used(http, provider):
    return (await http.get(f"/resource_providers/{uuid_of(provider)}/usages")).json()["usages"]


async def test_one_of_the_claims_racing_for_a_gpu_wins(http):
    for race in range(40):
        gpu = f"gpu{race}"
        await offer(http, gpu, PGPU=1)
        statuses = await asyncio.gather(*(claim(http, f"{gpu}-{n}", gpu, PGPU=1) for n in range(4)))
        assert sorted(statuses) == [204, 409, 409, 409]
        assert await used(http, gpu) == {"PGPU": 1}


async def test_a_busy_pool_refuses_nobody_until_it_is_full(http):
    await offer(http, "pool", DISK_GB=80)
    claims = (claim(http, f"disk{n}", "pool", DISK_GB=1) for n in range(90))
    assert Counter(await asyncio.gather(*claims)) == {204: 80, 409: 10}
    assert await used(http, "pool") == {"DISK_GB": 80}


async def test_one_of_the_writes_racing_for_a_consumer_wins(http):
    await offer(http, "roomy", VCPU=100)
    statuses = await asyncio.gather(*(claim(http, "twin", "roomy", VCPU=n) for n in range(1, 9)))
    assert Counter(statuses) == {204: 1, 409: 7}
    assert await used(http, "roomy") == {"VCPU": statuses.index(204) + 1}


@pytest.mark.parametrize(
    ("provider", "amounts", "status"),
    [
        ("absent", {"VCPU": 1}, 400),
        ("host", {"CUSTOM_ABSENT": 1}, 400),
        ("host", {"VCPU": 99}, 409),
        ("host", {}, 204),
    ],
)
async def test_a_first_claim_that_gets_nothing_leaves_no_ghost(http, provider, amounts, status):
    await offer(http, "host", VCPU=8)
    name = f"ghost-{provider}-{amounts}"
    assert await claim(http, name, provider, **amounts) == status
    assert await claim(http, name, "host", VCPU=1) == 204


async def test_guests_can_shrink_but_not_grow_on_a_provider_over_capacity(http):
    await offer(http, "shrunk", VCPU=8)
    assert await claim(http, "big", "shrunk", VCPU=8) == 204
    await offer(http, "shrunk", VCPU=2)
    assert await claim(http, "big", "shrunk", generation=1, VCPU=6) == 204
    assert await claim(http, "big", "shrunk", generation=2, VCPU=7) == 409
