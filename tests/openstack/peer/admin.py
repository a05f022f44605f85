"""Driving the real cloud as its administrator, without any of Moorage's own clients."""

import httpx

from tests.openstack.peer.configs import PASSWORD
from tests.openstack.peer.nova_process import IMAGE
from tests.openstack.peer.services import HOSTS
from tests.support.neutron import BANDWIDTH, EGRESS
from tests.support.waiting import until

FLAVORS = {
    "small": {"vcpus": 2, "ram": 2048, "disk": 20, "OS-FLV-EXT-DATA:ephemeral": 5, "swap": 1536},
    "large": {"vcpus": 4, "ram": 4096, "disk": 40},
}


def bridge_of(host):
    """The provider that has the bandwidth of physnet1."""
    return f"{host}:Open vSwitch agent:br1"


def checked(response):
    assert response.is_success, f"{response.request.url}: {response.status_code} {response.text}"
    return response.json() if response.content else None


class Admin:
    def __init__(self, services):
        self.services = services
        token = self.token("admin")
        self.keystone = self._client(f"{services.keystone_url}/v3", token)
        self.nova = self._client(f"{services.nova_url}/v2.1", token, "compute 2.80")
        self.placement = self._client(services.placement_url, token, "placement 1.28")
        self.neutron = self._client(f"{services.neutron_url}/v2.0", token)

    def close(self):
        for client in (self.keystone, self.nova, self.placement, self.neutron):
            client.close()

    def _client(self, url, token, version=None):
        headers = {"X-Auth-Token": token} | ({"OpenStack-API-Version": version} if version else {})
        return httpx.Client(base_url=url, headers=headers, timeout=300, trust_env=False)

    def token(self, user):
        """Each user has a project of the same name."""
        named = {"name": user, "domain": {"id": "default"}}
        identity = {"methods": ["password"], "password": {"user": named | {"password": PASSWORD}}}
        response = httpx.post(
            f"{self.services.keystone_url}/v3/auth/tokens",
            json={"auth": {"identity": identity, "scope": {"project": named}}},
            timeout=300,
            trust_env=False,
        )
        checked(response)
        return response.headers["X-Subject-Token"]

    def cloud_entry(self, user="admin"):
        auth = {"auth_url": self.services.keystone_url, "username": user, "password": PASSWORD}
        auth |= {"project_name": user, "user_domain_id": "default", "project_domain_id": "default"}
        return {"auth": auth, "region_name": "RegionOne"}

    def create(self, kind, **fields):
        return checked(self.keystone.post(f"/{kind}s", json={kind: fields}))[kind]["id"]

    def fill_catalog(self, more=None):
        urls = {"compute": f"{self.services.nova_url}/v2.1", "network": self.services.neutron_url}
        for kind, url in (urls | {"placement": self.services.placement_url} | (more or {})).items():
            service = self.create("service", type=kind, name=kind)
            for interface in ("public", "internal"):
                where = {"interface": interface, "region_id": "RegionOne", "url": url}
                self.create("endpoint", service_id=service, **where)
        self.add_user("tenant", "member")
        self.add_user("service", "admin", "service")

    def add_user(self, name, *roles):
        project = self.create("project", name=name)
        user = self.create("user", name=name, password=PASSWORD)
        for each in roles:
            [role] = checked(self.keystone.get("/roles", params={"name": each}))["roles"]
            checked(self.keystone.put(f"/projects/{project}/users/{user}/roles/{role['id']}"))

    def start_compute(self):
        """Nova with its flavors, and Neutron with a network whose ports need bandwidth."""
        self.services.start_nova()
        self.services.start_neutron()
        for name, size in FLAVORS.items():
            checked(self.nova.post("/flavors", json={"flavor": {"id": name, "name": name} | size}))
        policy = self._in_neutron("qos/policies", policy={"name": "guaranteed"})
        rule = {"min_kbps": BANDWIDTH[EGRESS], "direction": "egress"}
        rules = f"qos/policies/{policy}/minimum_bandwidth_rules"
        self._in_neutron(rules, minimum_bandwidth_rule=rule)
        network = {"provider:network_type": "flat", "provider:physical_network": "physnet1"}
        self.network = self._in_neutron("networks", network=network | {"qos_policy_id": policy})
        subnet = {"network_id": self.network, "cidr": "192.0.2.0/24", "ip_version": 4}
        self._in_neutron("subnets", subnet=subnet)
        assert self.providers().keys() >= set(map(bridge_of, HOSTS))

    def _in_neutron(self, path, **body):
        [made] = checked(self.neutron.post(f"/{path}", json=body)).values()
        return made["id"]

    def add_port(self):
        return self._in_neutron("ports", port={"network_id": self.network})

    def profile_of(self, port):
        return checked(self.neutron.get(f"/ports/{port}"))["port"]["binding:profile"]

    def set_profile(self, port, profile):
        body, headers = {"binding:profile": profile}, {"X-Auth-Token": self.token("service")}
        checked(self.neutron.put(f"/ports/{port}", json={"port": body}, headers=headers))

    def boot(self, name, host=None, port=None, group=None):
        server = {"name": name, "flavorRef": "small", "imageRef": IMAGE["id"]}
        server |= {"networks": [{"port": port}] if port else "none"}
        server |= {"host": host} if host else {}
        body = {"server": server} | ({"os:scheduler_hints": {"group": group}} if group else {})
        uuid = checked(self.nova.post("/servers", json=body))["server"]["id"]
        self.wait(uuid, "ACTIVE")
        return uuid

    def show(self, uuid):
        return checked(self.nova.get(f"/servers/{uuid}"))["server"]

    def host_of(self, uuid):
        return self.show(uuid)["OS-EXT-SRV-ATTR:hypervisor_hostname"]

    def act(self, uuid, action, then):
        checked(self.nova.post(f"/servers/{uuid}/action", json=action))
        self.wait(uuid, then)

    def wait(self, uuid, status):
        def settled():
            server = self.show(uuid)
            assert server["status"] != "ERROR", server
            return server["status"] == status and not server["OS-EXT-STS:task_state"]

        until(settled, f"server {uuid} to be {status}", 300)

    def soft_delete(self, uuid):
        checked(self.nova.delete(f"/servers/{uuid}"))
        self.wait(uuid, "SOFT_DELETED")

    def delete(self, uuid):
        checked(self.nova.post(f"/servers/{uuid}/action", json={"forceDelete": None}))
        until(lambda: self.nova.get(f"/servers/{uuid}").status_code == 404, "the delete", 300)
        until(lambda: not self.held(uuid), "Nova to release the server", 300)

    def migration_of(self, uuid):
        """Its latest."""
        listed = self.nova.get("/os-migrations", params={"instance_uuid": uuid})
        return checked(listed)["migrations"][0]

    def migration_status(self, uuid):
        listed = checked(self.nova.get("/os-migrations", params={"instance_uuid": uuid}))
        return next((each["status"] for each in listed["migrations"]), None)

    def force_down(self, host, down):
        found = self.nova.get("/os-services", params={"host": host, "binary": "nova-compute"})
        [service] = checked(found)["services"]
        checked(self.nova.put(f"/os-services/{service['id']}", json={"forced_down": down}))

    def providers(self):
        listed = checked(self.placement.get("/resource_providers"))["resource_providers"]
        return {each["name"]: each["uuid"] for each in listed}

    def held(self, consumer):
        """Amounts by provider name."""
        names = {uuid: name for name, uuid in self.providers().items()}
        found = checked(self.placement.get(f"/allocations/{consumer}"))["allocations"]
        return {names[uuid]: each["resources"] for uuid, each in found.items()}

    def hold(self, consumer, held):
        """Write behind Nova's back."""
        uuids = self.providers()
        old = checked(self.placement.get(f"/allocations/{consumer}"))
        body = {
            "allocations": {uuids[name]: {"resources": each} for name, each in held.items()},
            "consumer_generation": old.get("consumer_generation"),
            "project_id": old.get("project_id", "someone"),
            "user_id": old.get("user_id", "someone"),
        }
        checked(self.placement.put(f"/allocations/{consumer}", json=body))
