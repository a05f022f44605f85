"""What has to hold with any Neutron. A module imports the cases and gives them a `neutron`."""

import asyncio
import itertools
import json
from uuid import uuid4

import pytest
from msgspec.structs import replace

from moorage_common.wire.builds import Failure, Progress
from moorage_reconciler.instances import linker
from moorage_reconciler.openstack.clients.session import Session
from moorage_reconciler.openstack.config import SourcesConfig
from tests.support.agents import nic
from tests.support.linked_site import SMALLER, LinkedSite
from tests.support.neutron import EGRESS

BROKEN = Failure("spawning", "it broke", "no memory", elsewhere=True)
_VLANS = {"provider:network_type": "vlan", "provider:physical_network": "physnet0"}


class Neutron:
    """Through its API alone. The Moorage project `web` is Keystone's `project`."""

    def __init__(self, admin, entry, project, other):
        self.admin, self.entry, self.project, self.other = admin, entry, project, other
        self.made = []

    def add(self, kind, **fields):
        path = "/rbac-policies" if kind == "rbac_policy" else f"/{kind}s"
        answer = self.admin.post(path, json={kind: {"project_id": self.project} | fields})
        assert answer.is_success, answer.text
        self.made.append(f"{path}/{answer.json()[kind]['id']}")
        return answer.json()[kind]

    def network(self, cidr="192.0.2.0/24", subnet=None, **fields):
        """Its name is like no other."""
        network = self.add("network", **{"name": f"Net-{uuid4().hex[:8]}"} | _VLANS | fields)
        if cidr:
            owner = {"project_id": network["project_id"], "network_id": network["id"]}
            self.add("subnet", cidr=cidr, ip_version=4, **owner, **subnet or {})
        return network

    def guarantee(self, kbps):
        """A policy with a minimum bandwidth."""
        made = self.admin.post("/qos/policies", json={"policy": {"shared": True}})
        self.made.insert(0, path := f"/qos/policies/{made.json()['policy']['id']}")
        rule = {"minimum_bandwidth_rule": {"min_kbps": kbps, "direction": "egress"}}
        self.admin.post(f"{path}/minimum_bandwidth_rules", json=rule).raise_for_status()
        return made.json()["policy"]["id"]

    def port(self, id):
        return self.admin.get(f"/ports/{id}").json().get("port")

    def ports_on(self, network):
        return self.admin.get("/ports", params={"network_id": network["id"]}).json()["ports"]

    def where(self, id):
        """The host that it is bound to, and all that it has a binding for."""
        bindings = self.admin.get(f"/ports/{id}/bindings").json()["bindings"]
        return self.port(id)["binding:host_id"], sorted(e["host"] for e in bindings if e["host"])

    def clear(self):
        for path in reversed(self.made):
            self.admin.delete(path)


@pytest.fixture
async def site(neutron, tmp_path, monkeypatch):
    monkeypatch.setattr(linker, "FIRST_RETRY_SECONDS", 0.01)
    (clouds := tmp_path / "clouds.yaml").write_text(json.dumps({"clouds": {"it": neutron.entry}}))
    monkeypatch.setenv("OS_CLIENT_CONFIG_FILE", str(clouds))
    site = LinkedSite()
    site.config = replace(site.config, sources=SourcesConfig("it", networks="neutron"))
    async with site:
        yield site


async def life(site, neutron, **asked):
    """A retry, a move and a delete. Returns the port's ID."""
    await site.add_others(**SMALLER)
    site.hosts["h1"].failure = BROKEN
    view = await site.launched(**asked)
    (port,) = (each["id"] for each in view["ports"])
    assert (view["status"], neutron.where(port)) == ("ACTIVE", ("h2", ["h2"]))
    assert neutron.port(port)["device_id"] == view["id"]
    assert (await site.moved(view["id"]))["host"] == "h1"
    assert neutron.where(port) == ("h1", ["h1"])
    assert "migrating_to" not in neutron.port(port)["binding:profile"]
    await site.deleted(view["id"])
    return port


def kill_at_every_write(site, monkeypatch, when):
    """Each is cut short once: `before` it is sent, or `after` it has been made."""
    call, kills, turns = Session.call, [], itertools.count()

    async def dying(self, service, method, url, *rest):
        if method == "GET":
            return await call(self, service, method, url, *rest)
        key = method, url, json.dumps(rest[2]), site.steps_stored()
        if key in kills:
            return await call(self, service, method, url, *rest)
        kills.append(key)
        assert next(turns) < 100
        if when == "after":
            await asyncio.gather(call(self, service, method, url, *rest), return_exceptions=True)
        return await site.die()

    monkeypatch.setattr(Session, "call", dying)
    return kills


class Cases:
    @pytest.mark.parametrize("kill", [None, "before", "after"])
    async def test_a_port_is_made_follows_the_guest_and_goes_with_it(
        self, site, neutron, monkeypatch, kill
    ):
        network = neutron.network()
        kills = kill_at_every_write(site, monkeypatch, kill) if kill else []
        await life(site, neutron, networks=[network["name"]])
        assert neutron.ports_on(network) == []
        assert not kill or {each[0] for each in kills} == {"POST", "PUT", "DELETE"}

    @pytest.mark.parametrize("kill", [None, "after"])
    async def test_a_port_that_was_given_is_handed_back_as_it_was(
        self, site, neutron, monkeypatch, kill
    ):
        own = {"binding:profile": {"mine": "yes"}, "name": f"port-{uuid4()}"}
        before = neutron.add("port", network_id=neutron.network()["id"], **own)
        if kill:
            kill_at_every_write(site, monkeypatch, kill)
        assert await life(site, neutron, ports=[f" {before['name'].upper()} "]) == before["id"]
        after = neutron.port(before["id"])
        same = ("device_id", "device_owner", "binding:profile", "mac_address", "fixed_ips")
        assert [after[each] for each in same] == [before[each] for each in same]
        owned = {"port": {"device_owner": "compute:nova"}}  # Only then are its bindings shown.
        neutron.admin.put(f"/ports/{before['id']}", json=owned)
        assert neutron.where(before["id"]) == ("", [])

    async def test_the_host_is_told_the_binding_and_the_addresses(self, site, neutron):
        route = {"destination": "198.51.100.0/24", "nexthop": "192.0.2.9"}
        subnet = {"host_routes": [route], "dns_nameservers": ["192.0.2.53"]}
        network = neutron.network(subnet=subnet, mtu=1400)
        id = (await site.ask(networks=[network["id"].upper()])).json()["id"]
        (nic,) = (await site.first_order("h1")).guest.networks
        (port,), (fixed,) = neutron.ports_on(network), nic.addresses
        address = port["fixed_ips"][0]["ip_address"]
        assert (nic.port, nic.mac, nic.source, nic.mtu) == (
            *(port["id"], port["mac_address"], "br0", 1400),
        )
        assert (fixed.address, fixed.gateway) == (f"{address}/24", "192.0.2.1")
        assert [(each.to, each.via) for each in fixed.routes] == [tuple(route.values())]
        assert (fixed.name_servers, nic.plug_timeout) == (("192.0.2.53",), 300)
        assert (port["project_id"], (await site.show(id))["ports"][0]["addresses"]) == (
            *(neutron.project, [address]),
        )
        given = {"ip": address, "mac": nic.mac, "source": "neutron"}
        assert (await site.show(id))["addresses"] == [given]
        await site.deleted(id)

    async def test_all_that_is_wrong_is_in_one_answer(self, site, neutron):
        own, foreign = neutron.network(), neutron.network(project_id=neutron.other)
        twins = [neutron.network(name=f"twin-{own['id']}") for _ in range(4)]
        networks = [
            foreign["id"],
            twins[0]["name"],
            neutron.network(None)["name"],
            own["name"][:-1],
        ]
        networks.append(neutron.network(admin_state_up=False)["id"])
        ports = [
            neutron.add("port", network_id=own["id"], device_id=str(uuid4())),
            neutron.add("port", network_id=foreign["id"], project_id=neutron.other),
            neutron.add("port", network_id=own["id"], **{"binding:vnic_type": "baremetal"}),
            *[neutron.add("port", network_id=own["id"])] * 2,
        ]
        answer = await site.ask(flavor="none", networks=networks, ports=[e["id"] for e in ports])
        said = {each["field"]: each["message"] for each in answer.json()["fields"]}
        expected = {
            "flavor": "there is no flavor",
            "networks[0]": "there is no network",
            "networks[1]": "there are 4 networks named",
            "networks[2]": "has no subnet",
            "networks[3]": f"did you mean {own['name']!r}",
            "networks[4]": "is turned off",
            "ports[0]": "is in use",
            "ports[1]": "there is no port",
            "ports[2]": "has the vnic_type baremetal",
            "ports[4]": "is listed twice",
        }
        assert (answer.status_code, said.keys()) == (400, expected.keys())
        assert [field for field, words in expected.items() if words not in said[field]] == []
        assert (site.links, (await site.used())["instances"]) == ([], 0)

    async def test_a_network_may_be_shared_with_all_or_with_the_project(self, site, neutron):
        public = neutron.network(project_id=neutron.other, shared=True)
        lent, withheld = (neutron.network(project_id=neutron.other) for _ in range(2))
        for network, target in ((lent, neutron.project), (withheld, uuid4().hex)):
            rule = {"object_type": "network", "action": "access_as_shared", "target_tenant": target}
            neutron.add("rbac_policy", object_id=network["id"], project_id=neutron.other, **rule)
        assert (await site.ask(networks=[withheld["name"]])).status_code == 400
        view = await site.launched(networks=[public["name"].lower(), lent["name"], lent["name"]])
        assert (view["status"], len({each["id"] for each in view["ports"]})) == ("ACTIVE", 3)
        await site.deleted(view["id"])

    async def test_a_network_without_a_free_address_fails_the_launch(self, site, neutron):
        roomy, full = neutron.network(), neutron.network("192.0.2.0/30")
        other = neutron.add("port", network_id=full["id"])
        view = await site.launched(networks=[roomy["name"], full["name"]])
        assert view["fault"]["message"].endswith(f"{full['name']}: it has no address left.")
        assert [e["id"] for n in (roomy, full) for e in neutron.ports_on(n)] == [other["id"]]

    async def test_a_host_that_neutron_cannot_bind_is_passed_over(self, site, neutron):
        await site.host("no-agent", storage="nfs", pool="nfs", cpus=32)
        view = await site.launched(networks=[neutron.network()["id"]])
        errors = [each["error"] for each in await site.events(view["id"]) if each["error"]]
        assert view["host"] == "h1" and errors[0].endswith("it cannot be bound to the host")
        last = (await site.moved(view["id"], to="no-agent"))["lastAction"]
        assert last["message"].endswith("it cannot be bound to the host")
        assert neutron.where(view["ports"][0]["id"]) == ("h1", ["h1"])
        await site.deleted(view["id"])

    async def test_a_direct_port_takes_a_vf_and_its_bandwidth_from_one_nic(self, site, neutron):
        slow, fast = (nic(f"0000:4{n}:00.0", bandwidth=kbps) for n, kbps in enumerate((500, 5000)))
        traits = {"CUSTOM_PHYSNET_PHYSNET0": "pci"}
        host = await site.host("h2", devices=[replace(e, traits=traits) for e in (slow, fast)])
        direct = {"binding:vnic_type": "direct", "qos_policy_id": neutron.guarantee(1000)}
        port = neutron.add("port", network_id=(network := neutron.network())["id"], **direct)
        id = (await site.ask(ports=[port["id"]])).json()["id"]
        order = await site.first_order("h2")
        (spec,) = order.guest.networks
        assert (spec.kind, spec.provider, spec.mac) == ("sriov", fast.key, port["mac_address"])
        assert spec.vlan == network["provider:segmentation_id"]
        assert order.guest.allocations[fast.key] == {"SRIOV_NET_VF": 1, EGRESS: 1000}
        picked = Progress(id, order.attempt, "building", functions={0: "0000:41:10.0"})
        assert (await host.exchange(site.http, picked)).orders == (order,)
        await site.work_until(id, lambda view: view["status"] == "ACTIVE")
        profile = {"pci_slot": "0000:41:10.0", "physical_network": "physnet0"}
        assert neutron.port(port["id"])["binding:profile"] == profile
        await site.deleted(id)
        assert neutron.port(port["id"])["binding:profile"] == {}

    async def test_an_evacuation_rebinds(self, site, neutron):
        view = await site.launched(networks=[neutron.network()["id"]])
        await site.add_others()
        await site.kill("h1")
        (await site.evacuate(fenced=True)).raise_for_status()
        await site.work_until(view["id"], lambda view: view["host"] == "h2")
        assert neutron.where(view["ports"][0]["id"]) == ("h2", ["h2"])
        await site.deleted(view["id"])

    async def test_a_host_that_is_replaced_keeps_its_bindings(self, site, neutron):
        view = await site.launched(networks=[neutron.network()["id"]])
        await site.replace_host("h1")
        await site.work_until(view["id"], lambda view: view["host"] == "h1")
        assert neutron.where(view["ports"][0]["id"]) == ("h1", ["h1"])
        await site.deleted(view["id"])

    async def test_a_guest_can_move_to_the_heir_of_its_hosts_old_name(self, site, neutron):
        view = await site.launched(networks=[neutron.network()["id"]])
        renamed = site.hosts["h9"] = site.hosts.pop("h1")
        renamed.name = "h9"
        await renamed.sync(site.http)
        await site.add_others()
        site.hosts["h2"].name = "h1"
        await site.hosts["h2"].sync(site.http)
        assert (await site.moved(view["id"]))["host"] == "h1"
        assert neutron.where(view["ports"][0]["id"]) == ("h1", ["h1"])
        await site.deleted(view["id"])

    async def test_a_port_that_has_been_given_to_another_is_left_alone(self, site, neutron):
        view = await site.launched(networks=[neutron.network()["id"]] * 2)
        taken, removed = (each["id"] for each in view["ports"])
        neutron.made.append(f"/ports/{taken}")
        neutron.admin.put(f"/ports/{taken}", json={"port": {"device_id": str(uuid4())}})
        neutron.admin.delete(f"/ports/{removed}")
        await site.deleted(view["id"])
        assert neutron.where(taken) == ("h1", ["h1"])

    async def test_heal_reports_only_this_moorages_ports_that_have_no_instance(self, site, neutron):
        network = neutron.network()
        view = await site.launched(networks=[network["id"]])
        owner = neutron.port(view["ports"][0]["id"])["device_owner"]
        ports = [
            neutron.add("port", network_id=network["id"], device_id=str(uuid4()), device_owner=each)
            for each in (*[owner] * 4, "compute:nova", "compute:moorage-0123456789ab")
        ]
        report = await site.heal()
        found = {each["consumer"]: each["reason"] for each in report["findings"]}
        assert found.keys() == {each["device_id"] for each in ports[:4]}
        assert report["standing"] == "drift" and ports[0]["id"] in found[ports[0]["device_id"]]
        assert all(neutron.port(each["id"]) for each in ports)
        await site.deleted(view["id"])
