"""One write cannot hand a guest's hardware to another guest, but a migration can hold it."""

import pytest

from tests.reconciler.usage.test_free_on_the_host import (
    GPU,
    OTHER_GPU,
    PF,
    host_with,
    provider,
    small,
)
from tests.support.agents import gpu, nic, vf_address
from tests.support.launching import Site
from tests.support.ledgers import uuid_of

pytestmark = pytest.mark.anyio

CARD, OTHER_CARD = ({f"h1-gpu-{each}": {"PGPU": 1}} for each in (GPU, OTHER_GPU))
CORE = {"h1-numa0": {"PCPU": 1}}
VM = small("vm", pci_devices=(GPU,))


@pytest.fixture
async def site():
    async with Site() as site:
        yield site


async def post(site, types=None, **claims):
    """Without `types` it speaks 1.28, as Nova does, where a consumer has none."""
    body = {}
    for name, held in claims.items():
        old = site.claims.get(uuid_of(name))
        rows = {provider(site, each).uuid: {"resources": n} for each, n in held.items()}
        body[uuid_of(name)] = {
            "allocations": rows,
            "consumer_generation": old and old.generation,
            "project_id": "p",
            "user_id": "u",
        } | ({"consumer_type": types.get(name, "INSTANCE")} if types is not None else {})
    version = {"OpenStack-API-Version": f"placement 1.{28 if types is None else 39}"}
    answer = await site.http.post("/allocations", json=body, headers=version)
    assert answer.status_code == 204 or "cannot pass to" in answer.text, answer.text
    return answer.status_code


@pytest.mark.parametrize("state", ["listed", "restarted", "unreadable"])
async def test_a_running_guests_device_goes_to_no_other_guest(site, state):
    host = await host_with(site, VM)
    await site.heal()
    if state == "restarted":
        await site.restart()
    elif state == "unreadable":
        await site.restart()
        host.domains, host.unreadable = {}, [VM.uuid]
        host.incomplete = {"domains": ("one cannot be read",)}
        await host.sync(site.http)
    assert await post(site, {}, vm={}, other=CARD) == 409
    assert list(site.claims) == [VM.uuid]


@pytest.mark.parametrize("known_as", ["instance", "domain here", "domain elsewhere"])
async def test_a_guest_is_known_without_a_type(site, known_as):
    host = await host_with(site, VM, *([small("other")] if known_as == "instance" else []))
    await site.heal()
    if known_as == "instance":
        await site.tracker.catch_up()
        await site.restart()
    elif known_as == "domain here":
        await host.start(small("other")).sync(site.http)
    else:
        await host_with(site, small("other"), name="h2")
    assert await post(site, vm={}, other=CARD) == 409


async def test_a_migration_passes_it_on_only_to_the_guest_that_has_it(site):
    await host_with(site, VM)
    await site.heal()
    assert await post(site, vm={}, move=CARD) == 204
    assert await post(site, {"move": "MIGRATION"}, move={}, other=CARD) == 409
    assert await post(site, move={}, vm=CARD) == 204


@pytest.mark.parametrize("types", [None, {"move": "MIGRATION", "move2": "MIGRATION"}])
@pytest.mark.parametrize("meanwhile", ["nothing", "it leaves", "restarts"])
async def test_nova_parks_and_reverts_on_a_full_host(site, types, meanwhile):
    guests = small("vm", pinning=((6,),), pci_devices=(GPU,)), small("vm2", pinning=((7,),))
    host = await host_with(site, *guests)
    await host_with(site, name="h2")
    await site.heal()

    async def pause():
        if meanwhile == "restarts":
            await site.restart()
        elif meanwhile == "it leaves":
            await host.sync(site.http)

    await pause()
    assert await post(site, types, vm={}, move=CARD | CORE) == 204
    assert await post(site, types, vm2={}, move2=CORE) == 204
    assert await post(site, types, vm={f"h2-gpu-{GPU}": {"PGPU": 1}}) == 204
    del host.domains[uuid_of("vm")]
    await pause()
    assert await post(site, types, move={}, vm=CARD | CORE) == 204
    assert await post(site, types, move2={}, vm2=CORE) == 204


async def test_what_no_domain_uses_changes_hands(site):
    vf, first = {f"h1-pf-{PF}": {"SRIOV_NET_VF": 1}}, vf_address(PF, 0)
    await host_with(site, small("vm", pci_devices=(first,)), devices=[gpu(GPU), nic(PF, vfs=2)])
    assert await post(site, {}, vm=vf | CARD) == 204
    assert await post(site, {}, vm={}, other=vf | CARD) == 204


async def test_two_guests_swap_claims_to_match_their_domains(site):
    await (host := await host_with(site, devices=[gpu(GPU), gpu(OTHER_GPU)])).sync(site.http)
    assert await post(site, {}, vm=OTHER_CARD, other=CARD) == 204
    await host.start(VM, small("other", pci_devices=(OTHER_GPU,))).sync(site.http)
    assert await post(site, {}, vm=CARD, other=OTHER_CARD) == 204
    assert await post(site, {}, vm=OTHER_CARD, other=CARD) == 409
