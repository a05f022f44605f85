"""Two libvirtds, each with its agent, a reconciler and the counting guest.

    with Pair(tmp_path, storage="nfs") as pair:
        guest = pair.launch()
        source, destination = pair.home_of(guest), pair.other_than(guest)
        pair.moorage("instance", "migrate", guest, "--wait")
        pair.assert_settled(guest, destination)

`storage` is `local`, `nfs` (one directory, which libvirt takes for NFS) or `folder` (one directory,
which it does not). A host is a `Builder`, with its `libvirtd`.
"""

import contextlib
import os
import shutil
import subprocess
import tempfile
from pathlib import Path
from uuid import uuid4
from xml.etree.ElementTree import fromstring

from moorage_agent.virt import marks
from tests.support.builders import Builder, domains
from tests.support.counting import assert_no_write_is_lost, counting_image, printed
from tests.support.images import ImageServer
from tests.support.libvirtd import Libvirtd
from tests.support.server import Server
from tests.support.tenant import Tenant
from tests.support.waiting import free_port, until

_PATIENCE = 120


def as_nfs(directory):
    """The environment in which a libvirtd takes it for an NFS mount."""
    source, library = Path(__file__).with_name("as_nfs.c"), directory / "as_nfs.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source], check=True)
    return {"LD_PRELOAD": str(library), "AS_NFS": str(directory)}


@contextlib.contextmanager
def migrating_libvirtds(storage="local", count=2):
    """Gives them, and the directory that they share. They look for certificates in that."""
    with contextlib.ExitStack() as stack:
        shared = Path(tempfile.mkdtemp(prefix="shared", dir="/tmp"))
        stack.callback(shutil.rmtree, shared, ignore_errors=True)
        environment = as_nfs(shared) if storage == "nfs" else {}
        shared.chmod(0o755)
        daemons, tls = [], f'migrate_tls_x509_cert_dir = "{shared}"\n'
        for _ in range(count):
            port = min(free_port(), 65500)
            ports = f"migration_port_min = {port}\nmigration_port_max = {port + 20}\n"
            # libvirt refuses to migrate to a host with its own UUID.
            daemon = Libvirtd(f'host_uuid = "{uuid4()}"\n', ports + tls, environment)
            daemons.append(stack.enter_context(daemon))
        daemons[0].give(shared)
        yield daemons, None if storage == "local" else shared


def migrating_agent(libvirtd, env, number, shared=None, migration="", config="", **more):
    """Not started yet. Each has a CPU of its own if the machine has enough, so that pins differ."""
    cpus = sorted(os.sched_getaffinity(0))
    config = (
        f'layout = "flat"\n{config}\n[cpu]\nshared = "{cpus[number % len(cpus)]}"\n'
        f'[migration]\nuri = "{libvirtd.uri}"\naddress = "127.0.0.1"\n{migration}'
    )
    return Builder(libvirtd, env, f"hv{number + 1}", config, shared=shared, **more)


class Pair:
    def __init__(self, directory, storage="local", *, count=2, reconciler=None, **agents):
        """`reconciler` is its configuration. `migration`, `launch` and `config` are for agents."""
        self._setup = directory, storage, count, reconciler, agents

    def __enter__(self):
        directory, storage, count, config, agents = self._setup
        with contextlib.ExitStack() as stack:
            self.images = stack.enter_context(ImageServer())
            self.server = stack.enter_context(Server(directory / "reconciler", config=config))
            daemons, shared = stack.enter_context(migrating_libvirtds(storage, count))
            self.hosts = [
                stack.enter_context(
                    migrating_agent(e, self.server.env, n, shared, **agents)
                ).start()
                for n, e in enumerate(daemons)
            ]
            self.tenant = Tenant(self.server, _PATIENCE)
            self.tenant.add("flavors", name="tiny", vcpus=1, ramMb=32, diskGb=1)
            self.add_images()
            for host in self.hosts:
                self.tenant.wait_until_launching(host.log)
            self._stack = stack.pop_all()
        return self

    def add_images(self):
        self.tenant.add("images", name="counter", **self.images.add(counting_image()))
        self.tenant.add("images", name="busy", **self.images.add(counting_image(busy=True)))

    def __exit__(self, *error):
        print(self.server.log.read_text())
        self._stack.__exit__(*error)

    def moorage(self, *arguments):
        return self.server.moorage(*arguments, "--project", "demo")

    def launch(self, name="web", image="counter", **body):
        """Its ID, once it counts and has been reported."""
        guest = self.tenant.create(name, flavor="tiny", image=image, **body)
        self.tenant.wait_for(guest, "ACTIVE")
        self.count_of(guest)
        return guest

    def home_of(self, guest):
        name = self.tenant.show(guest)["host"]
        return next(each for each in self.hosts if each.name == name)

    def other_than(self, guest):
        home = self.home_of(guest)
        return next(each for each in self.hosts if each is not home)

    def states(self, guest):
        """By the name of each host that has its domain. At most one may be `running`."""
        found = {each.name: domains(each.libvirtd).get(guest) for each in self.hosts}
        return {name: state for name, state in found.items() if state}

    def directory_of(self, guest, host=None):
        return attempt_directory(host or self.home_of(guest), guest)

    def count_of(self, guest, beyond=0):
        return wait_for_count(self.directory_of(guest), beyond)

    def assert_settled(self, guest, host, state="running"):
        """One copy, one directory and one claim, on that host. For a fleet of this one guest."""
        until(lambda: "action" not in self.tenant.show(guest), "the move to end", _PATIENCE)
        assert (self.home_of(guest), self.states(guest)) == (host, {host.name: state})
        left = {path for each in self.hosts for path in each.leftovers()}
        assert left == {self.directory_of(guest)}
        usages = self.server.http.get("/usages", params={"project_id": "demo"}).json()["usages"]
        assert usages == {
            "INSTANCE": {"consumer_count": 1, "VCPU": 1, "MEMORY_MB": 32, "DISK_GB": 1}
        }
        assert host.name in self.tenant.show(guest)["allocations"]

    def assert_no_write_is_lost(self, guest):
        """For a guest that has booted only once."""
        assert_counts_on(self.home_of(guest), guest)


def attempt_directory(host, guest):
    with host.libvirtd.connect() as connection:
        xml = connection.lookupByUUIDString(guest).XMLDesc(0)
    return host.guests / marks.read(fromstring(xml))["attempt"]


def wait_for_count(directory, beyond=0):
    def latest():
        counts = printed(directory / "console.log")
        return counts[-1] if counts and counts[-1] > beyond else None

    return until(latest, "the guest to count", _PATIENCE)


def assert_counts_on(host, guest):
    directory = attempt_directory(host, guest)
    count = wait_for_count(directory, wait_for_count(directory))
    with host.libvirtd.connect() as connection:
        domain = connection.lookupByUUIDString(guest)
        domain.suspend()  # Which flushes its disk.
        try:
            assert_no_write_is_lost(directory / "disk.qcow2", count)
        finally:
            domain.resume()
