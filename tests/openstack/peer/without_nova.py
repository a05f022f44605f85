"""Keystone, Glance, Neutron and Cinder, for a Moorage that listens at `nova_url`.

They take a minute to start. To keep one set for many runs of the tests:

    python -m tests.openstack.peer.without_nova /tmp/cloud &
    TEST_SERVICES=/tmp/cloud scripts/test services
"""

import contextlib
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.openstack.peer.admin import Admin, checked
from tests.openstack.peer.services import Services
from tests.support.waiting import until

BACK_ENDS = ("nfs", "iscsi", "fc")
BRIDGE_AGENT = "OFA driver agent"
"""What Neutron's fake mechanism driver calls its agent."""


class Cloud(Admin):
    """`tenant` and `other` are members of projects of those names."""

    def __init__(self, services):
        super().__init__(services)
        self.glance, self.cinder = self.glance_as("admin"), self.cinder_as("admin")

    def glance_as(self, user):
        return self._client(f"{self.services.glance_url}/v2", self.token(user))

    def cinder_as(self, user):
        return self._client(f"{self.services.cinder_url}/v3", self.token(user), "volume 3.54")

    def neutron_as(self, user):
        return self._client(f"{self.services.neutron_url}/v2.0", self.token(user))

    def project_id(self, name):
        return checked(self.keystone.get("/projects", params={"name": name}))["projects"][0]["id"]

    def need_user(self, name):
        if not checked(self.keystone.get("/projects", params={"name": name}))["projects"]:
            self.add_user(name, "member")

    def add_image(self, name, content, user="tenant", **fields):
        """With no content it stays `queued`."""
        glance = self.glance_as(user)
        fields = {"name": name, "disk_format": "raw", "container_format": "bare"} | fields
        id = checked(glance.post("/images", json=fields))["id"]
        if content is not None:
            headers = {"Content-Type": "application/octet-stream"}
            checked(glance.put(f"/images/{id}/file", content=content, headers=headers))
        return id

    def share_image(self, id, user, status):
        members, project = f"/images/{id}/members", self.project_id(user)
        checked(self.glance.post(members, json={"member": project}))
        checked(self.glance_as(user).put(f"{members}/{project}", json={"status": status}))

    def remove_image(self, id):
        checked(self.glance.delete(f"/images/{id}"))

    def add_volume(self, name, back_end="nfs", user="tenant", content=None, **fields):
        """With content, it is bootable."""
        cinder = self.cinder_as(user)
        volume = {"name": name, "size": 1, "volume_type": back_end} | fields
        id = checked(cinder.post("/volumes", json={"volume": volume}))["volume"]["id"]
        until(lambda: self.volume(id)["status"] != "creating", f"volume {name} to be made", 300)
        assert self.volume(id)["status"] == "available"
        if content is not None:
            with self.file_of(id).open("r+b") as file:
                file.write(content)
            bootable = {"os-set_bootable": {"bootable": True}}
            checked(cinder.post(f"/volumes/{id}/action", json=bootable))
        return id

    def set_image_metadata(self, id, **properties):
        action = {"os-set_image_metadata": {"metadata": properties}}
        checked(self.cinder.post(f"/volumes/{id}/action", json=action))

    def reserve_volume(self, id, instance):
        attachment = {"volume_uuid": id, "instance_uuid": instance}
        checked(self.cinder.post("/attachments", json={"attachment": attachment}))

    def volume(self, id):
        return checked(self.cinder.get(f"/volumes/{id}"))["volume"]

    def file_of(self, volume):
        [path] = self.services.directory.glob(f"*/volume-{volume}")
        return path

    def attachments_of(self, volume):
        """Also those that are only reserved, which the volume itself does not show."""
        query = {"all_tenants": 1, "volume_id": volume}
        return checked(self.cinder.get("/attachments/detail", params=query))["attachments"]

    def add_agent(self, host, agent_type=BRIDGE_AGENT, **configurations):
        """By default, ports of physnet0 are bound there as `bridge`, with `bridge_name` br0."""
        configurations = configurations or {"interface_mappings": {"physnet0": "br0"}}
        self._as_agent("state", host=host, agent_type=agent_type, configurations=configurations)

    def report_device(self, host, device, up=True):
        """By a port's ID, tap or MAC address. Neutron then posts its own event."""
        self._as_agent("device", host=host, device=device, up=up)

    @contextlib.contextmanager
    def reporting(self, host, devices):
        """Report each of `devices()` as it comes and goes, as the host's agent would."""
        ended = threading.Event()

        def watch():
            known = set()
            while not ended.wait(0.5):
                found = set(devices())
                for device in found ^ known:
                    self.report_device(host, device, up=device in found)
                known = found

        with ThreadPoolExecutor(1) as pool:
            watching = pool.submit(watch)
            try:
                yield
            finally:
                ended.set()
            watching.result()

    def _as_agent(self, call, **arguments):
        checked(self.neutron.post(f"{self.services.neutron_url}/agent/{call}", json=arguments))


def start(services):
    services.start_keystone()
    with contextlib.closing(Cloud(services)) as cloud, ThreadPoolExecutor() as pool:
        urls = {"image": services.glance_url, "block-storage": f"{services.cinder_url}/v3"}
        urls |= {"compute": f"{services.nova_url}/compute/v2.1", "placement": services.nova_url}
        cloud.fill_catalog(urls)
        cloud.add_user("other", "member")
        starting = [pool.submit(services.start_glance), pool.submit(services.start_cinder)]
        services.start_neutron(hosts=(), events=True)
        for each in starting:
            each.result()
        for name in BACK_ENDS:
            kind = {"name": name, "extra_specs": {"volume_backend_name": name}}
            checked(cloud.cinder.post("/types", json={"volume_type": kind}))


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    (directory := Path(sys.argv[1]).resolve()).mkdir()
    with Services(directory) as running:
        start(running)
        print("ready", flush=True)
        signal.pause()
