"""A cloud on loopback: stand-ins for its services, in front of a real Placement."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, NamedTuple
from urllib.parse import parse_qsl

from tests.support.keystone import PASSWORD, KeystoneStandIn
from tests.support.ledgers import uuid_of
from tests.support.neutron import NeutronStandIn
from tests.support.nova import NEEDS, NovaStandIn

HOST = {"VCPU": 16, "MEMORY_MB": 65536, "DISK_GB": 1000}
_MOUNTS = {"keystone": "/identity/v3", "nova": "/compute/v2.1", "placement": "/placement"}
_MOUNTS |= {"neutron": "/networking/v2.0", "glance": "/image/v2", "cinder": "/volume/v3"}
_MOUNTS |= {"cinder-versions": "/volume"}


class Request(NamedTuple):
    service: str
    method: str
    path: str
    query: dict
    headers: Any
    body: Any

    @property
    def is_write(self):
        return self.service != "keystone" and self.method != "GET"


class Cloud:
    """Use as a context manager. `placement` is an admin's client of a Placement without Keystone.

    `intercept(request, answer)` may stand in for any answer; `answer()` gives the true one.
    """

    def __init__(self, placement, tls=None):
        self.placement = placement
        self.requests = []
        self.intercept = lambda request, answer: answer()
        self.nova = NovaStandIn()
        self.neutron = NeutronStandIn()
        self.documents = {}
        """What Glance and Cinder have, by path."""
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _handler(self), False)
        self._server.request_queue_size = 128
        self._server.handle_error = lambda *_: None  # Some tests kill the client.
        self._server.server_bind()
        self._server.server_activate()
        if tls:
            self._server.socket = tls.wrap_socket(self._server.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self._server.server_port}"
        kinds = {"compute": "nova", "placement": "placement", "network": "neutron"}
        kinds |= {"image": "glance", "volumev3": "cinder"}
        self.keystone = KeystoneStandIn([self._entry(*each) for each in kinds.items()])

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    def _entry(self, kind, service):
        url = self.url + _MOUNTS[service].removesuffix("/v2.0").removesuffix("/v2")
        return {
            "type": kind,
            "endpoints": [{"interface": "public", "region_id": "One", "url": url}],
        }

    def auth(self, user="admin"):
        url = f"{self.url}/identity"
        return {"auth_url": url, "username": user, "password": PASSWORD, "project_name": user}

    def write_clouds(self, path):
        """The clouds `test`, as its administrator, `tenant` and `operator`."""
        clouds = {"test": {"auth": self.auth()}}
        clouds |= {user: {"auth": self.auth(user)} for user in ("tenant", "operator")}
        path.write_text(json.dumps({"clouds": clouds}))
        return str(path)

    def answer(self, request):
        if request.service == "keystone":
            return self.keystone.answer(request)
        token = self.keystone.known(request.headers.get("X-Auth-Token"))
        if request.service == "nova":
            return self.nova.answer(request, token)
        if token is None:
            return 401, {"error": {"message": "The request you have made requires authentication."}}
        if request.service == "neutron":
            return self.neutron.answer(request, token)
        if request.service != "placement":
            found = self.documents.get(request.path)
            return 404 if found is None else 200, found
        version = request.headers.get("OpenStack-API-Version", "placement 1.0")
        roles = ",".join({"admin"} | {role["name"] for role in token["roles"]})
        response = self.placement.request(
            request.method,
            request.path or "/",
            params=request.query,
            json=request.body,
            headers={"OpenStack-API-Version": version, "X-Roles": roles},
        )
        return response.status_code, response.json() if response.content else None

    def call(self, method, path, body=None, version="1.28"):
        headers = {"OpenStack-API-Version": f"placement {version}"}
        response = self.placement.request(method, path, json=body, headers=headers)
        assert response.is_success, response.text
        return response.json() if response.content else None

    def add_provider(self, name, parent=None, traits=(), aggregates=(), **totals):
        parentage = {"parent_provider_uuid": uuid_of(parent)} if parent else {}
        self.call("POST", "/resource_providers", {"uuid": uuid_of(name), "name": name} | parentage)
        for kind, names in (("resource_classes", totals), ("traits", traits)):
            for custom in (each for each in names if each.startswith("CUSTOM_")):
                self.call("PUT", f"/{kind}/{custom}")
        self.put(name, inventories={each: {"total": total} for each, total in totals.items()})
        self.put(name, traits=list(traits), aggregates=list(map(uuid_of, aggregates)))

    def add_host(self, name, **totals):
        self.add_provider(name, **HOST | totals)
        self.nova.hypervisors[name] = uuid_of(name)

    def put(self, provider, **parts):
        path = f"/resource_providers/{uuid_of(provider)}"
        for part, contents in parts.items():
            if contents:
                body = {"resource_provider_generation": self.call("GET", path)["generation"]}
                self.call("PUT", f"{path}/{part}", body | {part: contents})

    def hold(self, consumer, held, kind=None):
        """`hold("vm", {"h1": {"VCPU": 2}})`, whatever it held before."""
        path = f"/allocations/{uuid_of(consumer)}"
        body = {
            "allocations": {uuid_of(name): {"resources": each} for name, each in held.items()},
            "consumer_generation": self.call("GET", path).get("consumer_generation"),
            "project_id": "project",
            "user_id": "user",
        }
        self.call("PUT", path, *((body | {"consumer_type": kind}, "1.38") if kind else (body,)))

    def held(self, consumer):
        found = self.call("GET", f"/allocations/{uuid_of(consumer)}")["allocations"]
        names = {each["uuid"]: each["name"] for each in self._providers()}
        return {names[uuid]: each["resources"] for uuid, each in found.items()}

    def boot(self, name, node="h1", **state):
        self.hold(name, {node: NEEDS})
        return self.nova.add_server(name, node, **state)

    def clear(self):
        """Leave the Placement empty for the next test."""
        providers = self._providers()
        for provider in providers:
            path = f"/resource_providers/{provider['uuid']}"
            for consumer in self.call("GET", f"{path}/allocations")["allocations"]:
                self.call("DELETE", f"/allocations/{consumer}")
        while providers := self._providers():
            parents = {each["parent_provider_uuid"] for each in providers}
            for leaf in {each["uuid"] for each in providers} - parents:
                self.call("DELETE", f"/resource_providers/{leaf}")

    def _providers(self):
        return self.call("GET", "/resource_providers")["resource_providers"]


def _handler(cloud):
    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def handle_request(self):
            path, _, query = self.path.partition("?")
            service = next(name for name, mount in _MOUNTS.items() if path.startswith(mount))
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"] or 0)) or "null")
            path = path.removeprefix(_MOUNTS[service])
            request = Request(
                service, self.command, path, dict(parse_qsl(query)), self.headers, body
            )
            cloud.requests.append(request)
            status, answer, *headers = cloud.intercept(request, lambda: cloud.answer(request))
            is_raw = answer is None or isinstance(answer, bytes)
            content = (answer or b"") if is_raw else json.dumps(answer).encode()
            self.send_response(status)
            for name, value in ({"Content-Length": len(content)} | dict(*headers)).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(content)

        do_GET = do_PUT = do_POST = do_DELETE = handle_request  # noqa: N815

        def log_message(self, *_):
            pass

    return Handler
