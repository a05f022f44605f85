"""Reconcilers on one database, with TLS, behind HAProxy as the manual sets it up."""

import contextlib
import re
import ssl
from pathlib import Path

import httpx
import trustme

from tests.support.haproxy import haproxy
from tests.support.links import Link
from tests.support.server import Server
from tests.support.waiting import free_port, until

MANUAL = Path(__file__).parents[2] / "docs/deployment.md"


class Cluster:
    """Each reconciler has a link `to_database`, and one `from_peers`."""

    def __init__(self, directory, database, **options):
        self.servers = []
        self._directory, self._database, self._options = directory, database, options
        self._stack = contextlib.ExitStack()

    def __enter__(self):
        self._ca = trustme.CA()
        self._ca.cert_pem.write_to_path(self._directory / "ca.pem")
        self._trust = ssl.create_default_context(cafile=self._directory / "ca.pem")
        name = self._database.new_database().rpartition("/")[2]
        with self._stack as stack:
            for each in "abc":
                self._start(self._directory / each, name)
            self.port = free_port()  # Only now, or a connection may have taken it meanwhile.
            self.log = stack.enter_context(haproxy(self._directory, self._recipe(), self.port))
            self.all_serve()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def client(self, server=None):
        """Of the balancer, or of one reconciler."""
        return httpx.Client(
            base_url=f"https://127.0.0.1:{(server or self).port}",
            headers={"X-Auth-Token": "admin", "OpenStack-API-Version": "placement 1.39"},
            verify=self._trust,
            trust_env=False,
            timeout=20,
        )

    def active(self):
        def find():
            return next((each for each in self.servers if answers(each, "/readyz")), None)

        return until(find, "an active reconciler")

    def standbys(self):
        active = self.active()
        return [each for each in self.servers if each is not active]

    def all_serve(self):
        """In their own view and in the balancer's."""

        def up(number):
            said = re.findall(rf"moorage/control{number} is (UP|DOWN|stop)", self.log.read_text())
            return said[-1:] in ([], ["UP"])

        until(lambda: all(answers(each, "/servingz") for each in self.servers), "all to serve")
        until(lambda: all(map(up, (1, 2, 3))), "HAProxy to use all three")

    def issue_certificate(self, server):
        pem = server.directory / "server.pem"
        self._ca.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
        return pem

    def _start(self, directory, name):
        server = Server(directory, **self._options)
        pem = self.issue_certificate(server)
        server.arguments += ["--tls-cert", pem, "--tls-key", pem]
        server.to_database = self._stack.enter_context(Link(self._database.port))
        server.from_peers = self._stack.enter_context(Link(server.port))
        server.arguments += ["--database", self._database.url(name, server.to_database.port)]
        server.arguments += ["--advertise", f"127.0.0.1:{server.from_peers.port}"]
        server.http = self._stack.enter_context(self.client(server))
        self._stack.callback(lambda: server.process and server.kill())
        self.servers.append(server.start())

    def _recipe(self):
        (recipe,) = re.findall(r"```haproxy\n(.*?)```", MANUAL.read_text(), re.DOTALL)
        for number, ours in enumerate([self, *self.servers], 10):
            recipe = recipe.replace(f"192.0.2.{number}:8778", f"127.0.0.1:{ours.port}")
        assert "192.0.2." not in recipe
        return recipe.replace("/etc/moorage", str(self._directory))


def answers(server, path):
    with contextlib.suppress(httpx.TransportError):
        return server.http.get(path, timeout=2).is_success
    return False
