"""Neutron as the source of networks, against stand-ins."""

import asyncio
import contextlib
import subprocess
import sys
import threading
from pathlib import Path

import httpx
import pytest

from moorage_reconciler.instances import request
from moorage_reconciler.instances.sources import Asker
from moorage_reconciler.model.errors import Invalid, Unavailable
from moorage_reconciler.openstack.clients import session
from moorage_reconciler.openstack.clients.clouds import find_cloud
from moorage_reconciler.openstack.sources.cloud import Cloud as Account
from moorage_reconciler.openstack.sources.networks import NeutronNetworks
from tests.support import neutron_cases
from tests.support.building import advance
from tests.support.cloud import Cloud
from tests.support.keystone import refusal
from tests.support.neutron_bindings import BindingNeutron
from tests.support.neutron_cases import Cases, Neutron

pytestmark = pytest.mark.anyio
site = neutron_cases.site

EVENTS = "/compute/v2.1/os-server-external-events"
PROJECTS = {"web": "tenant"}
"""IDs by name."""


def with_projects(request, answer):
    if not request.path.startswith("/projects"):
        return answer()
    if (id := request.path.partition("/projects/")[2]) in PROJECTS.values():
        return 200, {"project": {"id": id}}
    named = [{"id": id} for name, id in PROJECTS.items() if name == request.query.get("name")]
    return refusal(404, "no such project") if id else (200, {"projects": named})


@pytest.fixture
def cloud(monkeypatch):
    monkeypatch.setattr(session, "RETRY_PAUSES", (0.0,))
    with Cloud(None) as cloud:
        cloud.neutron, cloud.intercept = BindingNeutron(), with_projects
        cloud.neutron.switches = dict.fromkeys(("h1", "h2"), ("bridge", {"bridge_name": "br0"}))
        yield cloud


@pytest.fixture
def neutron(cloud):
    url, token = f"{cloud.url}/networking/v2.0", {"X-Auth-Token": cloud.keystone.issue("operator")}
    with httpx.Client(base_url=url, headers=token, trust_env=False, verify=False) as admin:
        yield Neutron(admin, {"auth": cloud.auth("operator")}, "tenant", "admin")


class TestTheStandIn(Cases):
    pass


def failing(cloud, answer, method="GET"):
    def intercept(request, true):
        is_meant = (request.service, request.method) == ("neutron", method)
        return answer(true) if is_meant else with_projects(request, true)

    cloud.intercept = intercept


async def test_only_a_callers_own_token_is_blamed_for_a_403(site, cloud):
    failing(cloud, lambda _: refusal(403, "PolicyNotAuthorized"))
    with contextlib.closing(session.Session(find_cloud("it"))) as signed_in:
        networks = NeutronNetworks(Account(signed_in))
        for what, find in (("network", networks.find), ("port", networks.find_port)):
            with pytest.raises(Invalid, match=f"does not let this token look for {what} 'it'"):
                await find(Asker("tenant", cloud.keystone.issue("tenant")), "it")
            with pytest.raises(Unavailable):
                await find(Asker("web"), "it")


@pytest.mark.parametrize("how", ["500", "garbage", "silence"])
async def test_a_neutron_that_is_down_gives_503_and_leaves_nothing(
    site, neutron, cloud, monkeypatch, how
):
    network, released = neutron.network(), threading.Event()
    answers = {"500": lambda _: (500, None), "garbage": lambda _: (200, ["<html>"])}
    if how == "silence":
        monkeypatch.setattr(request, "LOOK_UP_SECONDS", 0.2)
    failing(cloud, answers.get(how, lambda true: released.wait() and true()))
    cloud.requests.clear()
    answer = await site.ask({"Idempotency-Key": "k"}, networks=[network["name"]])
    released.set()
    assert (answer.status_code, answer.json()["code"]) == (503, "SOURCE_UNAVAILABLE")
    assert cloud.url not in answer.text and not any(each.is_write for each in cloud.requests)
    assert (await site.used())["instances"] == 0


async def test_a_request_that_comes_again_does_not_find_its_own_port_in_use(site, neutron):
    port, key = neutron.add("port", network_id=neutron.network()["id"]), {"Idempotency-Key": "k"}
    first = (await site.ask(key, ports=[port["id"]])).json()["id"]
    await site.first_order("h1")
    assert (await site.ask(key, ports=[port["id"]])).json()["id"] == first


async def test_two_requests_at_once_cannot_both_have_a_port(site, neutron):
    port = neutron.add("port", network_id=neutron.network()["id"])
    answers = await asyncio.gather(*(site.ask(ports=[port["id"]]) for _ in range(4)))
    assert [each.status_code for each in answers].count(202) == 1


async def test_a_create_that_lands_late_makes_no_second_port(site, neutron, cloud):
    """The first times out, and is carried out only when the second has looked and found none."""
    network, late = neutron.network(), []

    def slow(true):
        late.append(true)
        return (504, None) if len(late) == 1 else (late[0](), true())[1]

    failing(cloud, slow, "POST")
    view = await site.launched(networks=[network["id"]])
    assert (view["status"], len(late), len(neutron.ports_on(network))) == ("ACTIVE", 2, 1)


@pytest.mark.parametrize(
    ("binding", "cause"),
    [
        (("ovs", {"ovs_hybrid_plug": True}), "iptables_hybrid"),
        (("ovs", {}), "lacks the ability open-vswitch"),
        (("vhostuser", {}), "as vhostuser"),
    ],
)
async def test_a_binding_that_the_host_cannot_plug_is_undone(site, neutron, cloud, binding, cause):
    network, cloud.neutron.switches["h1"] = neutron.network(), binding
    view = await site.launched(networks=[network["id"]])
    assert cause in view["fault"]["detail"] and neutron.ports_on(network) == []


async def test_a_project_that_keystone_lacks_is_named(site, neutron):
    body = {"name": "vm", "flavor": "small", "networks": [neutron.network()["id"]]}
    answer = await site.http.post("/v1/projects/shop/compute/instances", json=body)
    assert (answer.status_code, answer.json()["message"]) == (
        *(400, "Keystone has no enabled project 'shop'"),
    )


async def test_the_catalogue_takes_no_network_that_would_never_be_used(site):
    answer = await site.http.post(
        "/v1/networks", json={"name": "a", "kind": "bridge", "source": "b"}
    )
    assert (answer.status_code, answer.json()["code"]) == (409, "NOT_THE_SOURCE")


async def test_each_event_is_answered_as_nova_would_and_releases_only_its_port(
    site, neutron, cloud
):
    id = (await site.ask(networks=[neutron.network()["id"]] * 2)).json()["id"]
    first, second = (each.port for each in (await site.first_order("h1")).guest.networks)
    await advance(site, "h1", 2)

    async def post(*events, user="nova", path=EVENTS):
        plugged = {"name": "network-vif-plugged", "server_uuid": id, "tag": first}
        body, token = {"events": [plugged | e for e in events]}, cloud.keystone.issue(user)
        return await site.http.post(path, json=body, headers={"X-Auth-Token": token})

    assert (await site.http.post(EVENTS, json={})).status_code == 401
    assert (await post({}, user="tenant")).status_code == 403
    assert "badRequest" in (await post({"status": "done"})).json()
    others = {"server_uuid": first}, {"name": "volume-extended"}, {"name": "network-changed"}
    answer = await post({"status": "failed"}, *others)
    assert (answer.status_code, [(e["code"], e["status"]) for e in answer.json()["events"]]) == (
        *(207, [(200, "failed"), (404, "failed"), (422, "failed"), (200, "completed")]),
    )
    assert (await site.first_order("h1")).plugged == ()
    answer = await post({"tag": second}, path=EVENTS.replace("/os-", "/0123abcd/os-"))
    assert (answer.status_code, (await site.first_order("h1")).plugged) == (200, (second,))


def test_without_a_cloud_nothing_of_this_is_imported():
    script = """
import asyncio, sys
from tests.support.launching import Site

async def launch():
    async with Site() as site:
        await site.host("h1")
        await site.add("network", name="lan", kind="bridge", source="br0")
        await site.create(networks=["lan"])
        await site.build()
        await site.heal()
        assert (await site.http.get("/compute/v2.1")).status_code == 404

asyncio.run(launch())
ours = "moorage_reconciler.openstack.sources"
sys.exit([e for e in sys.modules if e.startswith(("openstack", "keystoneauth", ours))] or 0)
"""
    root = Path(__file__).parents[4]
    done = subprocess.run([sys.executable, "-c", script], cwd=root, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
