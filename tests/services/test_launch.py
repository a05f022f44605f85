"""Emulated guests from the real Glance, Neutron and Cinder, asked for as a tenant would."""

import contextlib
import io
import json
import os
from uuid import uuid4

import openstack
import pytest
import yaml
from pycdlib import PyCdlib

from tests.openstack.peer.admin import checked
from tests.openstack.peer.services import SHARE
from tests.openstack.test_as_placement import listen_at
from tests.services.hypervisor import Hypervisor
from tests.support.builders import domains
from tests.support.counting import counting_image
from tests.support.images import qemu_img
from tests.support.moving import as_nfs, attempt_directory, wait_for_count
from tests.support.neutron import EGRESS
from tests.support.neutron_cases import Neutron
from tests.support.server import Server, run
from tests.support.tenant import Tenant
from tests.support.waiting import until

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(1800),
    pytest.mark.skipif(os.geteuid() != 0, reason="needs root, for network namespaces"),
]

PATIENCE = 300
PLUGGED = "network-vif-plugged"
CONFIG = """
[sources]
cloud = "it"
images = "glance"
networks = "neutron"
volumes = "cinder"
"""


class Site:
    def __init__(self, stack, cloud, directory):
        self.cloud, services = cloud, cloud.services
        clouds = directory / "clouds.yaml"
        clouds.write_text(json.dumps({"clouds": {"it": cloud.cloud_entry("service")}}))
        keystone = "--keystone-config", services.placement_conf
        program = ["env", f"OS_CLIENT_CONFIG_FILE={clouds}", *Server(directory).program]
        self.server = Server(directory, *keystone, auth="keystone", config=CONFIG, program=program)
        listen_at(self.server, services.nova_url)
        stack.enter_context(self.server)
        stack.callback(lambda: print(self.server.log.read_text()))
        share = f'shares = {{ "{SHARE}" = "{services.share}" }}'
        nfs = as_nfs(services.share)
        self.one, self.two = self.hosts = [
            Hypervisor(stack, name, number, self.server.env, share, nfs)
            for number, name in enumerate(("one", "two"), 1)
        ]
        self.one.wire_to(self.two)
        self.two.start_open_vswitch()
        for host in self.hosts:
            host.agent.start()
            cloud.add_agent(host.name)
        for host in self.hosts:
            Tenant(self.server, PATIENCE).wait_until_launching(host.agent.log)
        self.admin("flavor create tiny --vcpus 1 --ram 32M --disk 1G")
        ids = map(cloud.project_id, ("tenant", "other"))
        self.neutron = Neutron(cloud.neutron_as("service"), None, *ids)
        stack.callback(self.neutron.clear)
        self.image = f"counter-{uuid4().hex[:8]}"
        (raw := directory / "raw").write_bytes(counting_image())
        qemu_img("convert", "-f", "raw", "-O", "qcow2", raw, qcow2 := directory / "qcow2")
        cloud.add_image(self.image, qcow2.read_bytes(), disk_format="qcow2")
        self._env = self.server.env | {"MOORAGE_TOKEN": cloud.token("tenant")}

    def admin(self, line):
        return _ok(self.server.moorage(*line.split(), timeout=PATIENCE))

    def try_as_tenant(self, line):
        project = "--project", self.neutron.project
        return run("moorage", *line.split(), *project, env=self._env, timeout=PATIENCE)

    def tenant(self, line):
        return _ok(self.try_as_tenant(line))

    def create(self, options):
        line = f"instance create web --flavor tiny --image {self.image} {options} --json"
        return json.loads(self.tenant(line))["id"]

    def get(self, id, more=""):
        path = f"/v1/projects/{self.neutron.project}/compute/instances/{id}{more}"
        return checked(self.server.http.get(path))

    def results(self, id, event):
        events = self.get(id, "/events")["events"]
        return [(each["result"], each.get("host")) for each in events if each["event"] == event]

    def wait_until(self, id, condition, what):
        def reached():
            view = self.get(id)
            assert view["status"] != "ERROR", view["fault"]
            return condition(view) and view

        return until(reached, what, PATIENCE, pause=0.3)

    def paused_on(self, host, id):
        """Its port."""
        is_paused = lambda _: domains(host.libvirtd).get(id) == "paused"  # noqa: E731
        return self.wait_until(id, is_paused, "a paused guest")["ports"][0]["id"]

    def active(self, id):
        return self.wait_until(id, lambda view: view["status"] == "ACTIVE", "the launch to end")

    @contextlib.contextmanager
    def only(self, host):
        other = self.one if host is self.two else self.two
        self.admin(f"hosts disable {other.name}")
        yield
        self.admin(f"hosts enable {other.name}")

    @contextlib.contextmanager
    def busy(self, host):
        """So that the other is tried first."""
        http, path = self.server.http, f"/allocations/{uuid4()}"
        (root,) = checked(http.get(f"/resource_providers?name={host.name}"))["resource_providers"]
        claim = {"allocations": {root["uuid"]: {"resources": {"MEMORY_MB": 512}}}}
        claim |= {"project_id": "p", "user_id": "u", "consumer_generation": None}
        checked(http.put(path, json=claim | {"consumer_type": "BALLAST"}))
        yield
        checked(http.delete(path))

    def attachments(self, volume):
        attachments = self.cloud.attachments_of(volume)
        return sorted((each["status"], each["instance"]) for each in attachments)

    def assert_gone(self, id, network, volume=None):
        self.tenant(f"instance delete {id} --wait")
        assert self.neutron.ports_on(network) == []
        if volume:
            assert self.cloud.attachments_of(volume) == []
            assert self.cloud.volume(volume)["status"] == "available"
        for host in self.hosts:
            until(lambda host=host: not host.agent.leftovers(), "the host to clean up", PATIENCE)
            assert (domains(host.libvirtd), host.taps()) == ({}, [])
        assert self.server.http.get(f"/allocations/{id}").json()["allocations"] == {}
        assert json.loads(self.admin("heal --json"))["findings"] == []


def _ok(done):
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def xml_of(host, id):
    with host.libvirtd.connect() as connection:
        return connection.lookupByUUIDString(id).XMLDesc(0)


def network_config(host, id):
    (iso := PyCdlib()).open(str(attempt_directory(host.agent, id) / "seed.iso"))
    iso.get_file_from_iso_fp(content := io.BytesIO(), rr_path="/network-config")
    iso.close()
    return yaml.safe_load(content.getvalue())["config"]


@pytest.fixture
def site(running):
    """A test that fails leaves its guest."""
    yield running
    for each in checked(running.server.http.get("/v1/instances"))["instances"]:
        running.tenant(f"instance delete {each['id']} --wait")


@pytest.fixture(scope="module")
def running(cloud, tmp_path_factory):
    with contextlib.ExitStack() as stack:
        yield Site(stack, cloud, tmp_path_factory.mktemp("reconciler"))


def test_a_guest_boots_from_glance_on_a_neutron_port_with_a_cinder_volume(site, cloud):
    route = {"destination": "198.51.100.0/24", "nexthop": "192.0.2.9"}
    network, volume = site.neutron.network(subnet={"host_routes": [route]}), cloud.add_volume("d")
    with site.only(site.one):
        id = site.create(f"--network {network['name']} --volume {volume}")
        port = site.paused_on(site.one, id)
    assert site.one.taps("br0") == [f"tap{port[:11]}"]
    assert (site.get(id)["status"], site.neutron.port(port)["status"]) == ("BUILD", "DOWN")
    assert (attempt_directory(site.one.agent, id) / "console.log").read_text() == ""

    cloud.report_device("one", f"tap{port[:11]}")
    site.active(id)
    assert site.results(id, PLUGGED) == [("success", "one")]
    wait_for_count(attempt_directory(site.one.agent, id))
    address = site.neutron.port(port)["fixed_ips"][0]["ip_address"]
    assert address in site.tenant("instance show web")
    assert network_config(site.one, id)[0]["subnets"] == [
        {"type": "static", "address": f"{address}/24", "gateway": "192.0.2.1"}
        | {"routes": [{"network": "198.51.100.0/24", "gateway": "192.0.2.9"}]}
    ]
    assert f"volume-{volume}" in xml_of(site.one, id)
    until(lambda: site.attachments(volume) == [("attached", id)], "the attachment", PATIENCE)
    assert cloud.volume(volume)["status"] == "in-use"

    site.admin(f"instance migrate {id} --wait")
    directory = attempt_directory(site.two.agent, id)
    wait_for_count(directory, wait_for_count(directory))
    assert (site.one.taps(), site.two.taps("br0")) == ([], [f"tap{port[:11]}"])
    until(lambda: site.neutron.where(port) == ("two", ["two"]), "the port to follow", PATIENCE)
    until(lambda: site.attachments(volume) == [("attached", id)], "the volume to follow", PATIENCE)
    site.assert_gone(id, network, volume)


def test_a_retry_on_a_second_host_and_a_delete_leave_nothing(site, cloud):
    network, volume = site.neutron.network(), cloud.add_volume("d")
    site.one.ip("link delete br0")
    try:
        with site.busy(site.two), cloud.reporting("two", site.two.taps):
            id = site.create(f"--network {network['id']} --volume {volume}")
            view = site.active(id)
    finally:
        site.one.ip("link add br0 up type bridge")
    assert site.results(id, "networking") == [("error", "one"), ("success", "two")]
    assert site.results(id, PLUGGED) == [("success", "two")]
    wait_for_count(attempt_directory(site.two.agent, id))
    assert [each["id"] for each in site.neutron.ports_on(network)] == [view["ports"][0]["id"]]
    assert site.neutron.where(view["ports"][0]["id"]) == ("two", ["two"])
    until(lambda: site.attachments(volume) == [("attached", id)], "one attachment", PATIENCE)
    site.assert_gone(id, network, volume)


def test_a_port_with_bandwidth_is_claimed_and_plugged_into_open_vswitch(site, cloud):
    """Neutron itself makes the providers, in Moorage. Its event comes while Moorage is down."""
    cloud.add_agent(
        "two",
        "Open vSwitch agent",
        bridge_mappings={"physnet1": "br1"},
        ovs_hybrid_plug=False,
        resource_provider_bandwidths={"br1": {"egress": 5000, "ingress": 5000}},
        resource_provider_hypervisors={"br1": "two"},
        resource_provider_inventory_defaults={},
    )
    policy = site.neutron.guarantee(1000)
    network = site.neutron.network(
        qos_policy_id=policy, **{"provider:physical_network": "physnet1"}
    )
    id = site.create(f"--network {network['name']}")
    port = site.paused_on(site.two, id)
    assert site.get(id)["allocations"]["two:Open vSwitch agent:br1"] == {EGRESS: 1000}
    assert (
        site.two.vsctl(f"get interface tap{port[:11]} external_ids:iface-id").strip('"\n') == port
    )

    site.server.kill()
    with (cloud.services.directory / "neutron.log").open() as log:
        log.read()
        cloud.report_device("two", port)
        until(lambda: "Exception in thread" in log.read(), "Neutron to give its event up", PATIENCE)
    site.server.start()
    site.active(id)
    assert site.results(id, PLUGGED) == [("warning", "two")]
    wait_for_count(attempt_directory(site.two.agent, id))
    site.assert_gone(id, network)
    assert site.two.vsctl("list-ports br-int") == ""


def test_the_sdk_finds_the_route_for_events_as_a_newer_neutron_does(site, cloud):
    event = {"name": PLUGGED, "server_uuid": str(uuid4()), "tag": str(uuid4())}
    with openstack.connect(load_yaml_config=False, **cloud.cloud_entry("service")) as sdk:
        body = {"events": [event]}
        answer = sdk.compute.post("/os-server-external-events", json=body, microversion="2.1")
    assert (answer.status_code, answer.json()["events"][0]["code"]) == (207, 404)


def test_a_tenant_is_told_at_once_of_all_that_is_not_its_own(site, cloud):
    network = site.neutron.network(project_id=site.neutron.other)
    port = site.neutron.add("port", network_id=network["id"], project_id=site.neutron.other)
    image = cloud.add_image("theirs", b"x" * 512, user="other")
    volume = cloud.add_volume("theirs", user="other")
    things = f"--image {image} --network {network['id']} --port {port['id']} --volume {volume}"
    done = site.try_as_tenant(f"instance create web --flavor tiny {things}")
    assert done.returncode == 1
    assert [
        e for e in ("image", "network", "port", "volume") if f"no {e} " not in done.stderr
    ] == []
    assert json.loads(site.tenant("instance list --json"))["instances"] == []
