"""A stand-in for the Neutron that launches use. tests/services runs its cases on the real one."""

import ipaddress
import itertools
from urllib.parse import urlencode
from uuid import uuid4

from tests.support.neutron import EGRESS, PORT_TRAITS, refusal

_ONE = {"networks": "network", "subnets": "subnet", "ports": "port", "rbac-policies": "rbac_policy"}
_PAGE = 3
_VLAN = "provider:segmentation_id"
_UNBOUND = {"binding:vif_type": "unbound", "binding:vif_details": {}, "status": "DOWN"}


class BindingNeutron:
    """`switches` has the `vif_type` and the `vif_details` of each host that has an agent."""

    def __init__(self):
        self.things = {kind: {} for kind in _ONE}
        self.switches = {}
        self._inactive, self._kbps = {}, {}

    def answer(self, request, token):
        kind, id, *rest = [*request.path.strip("/").split("/"), None]
        if kind == "qos":
            return self._policy(request, rest[0])
        project, roles = token["project"]["id"], {each["name"] for each in token["roles"]}
        seen = {k: v for k, v in self.things[kind].items() if self._sees(project, roles, v)}
        if id is None and request.method == "GET":
            return self._page(kind, seen, request)
        if id is None:
            return self._create(kind, {"project_id": project} | request.body[_ONE[kind]])
        if (thing := seen.get(id)) is None:
            return refusal(404, "NotFound")
        if rest[0] == "bindings":
            return self._binding(request, thing, *rest[1:])
        if request.method == "DELETE":
            del self.things[kind][id]
            return 204, None
        if request.method == "PUT":
            current = f"revision_number={thing['revision_number']}"
            if request.headers.get("If-Match", current) != current:
                return refusal(412, "RevisionNumberConstraintFailed")
            self._update(thing, request.body[_ONE[kind]])
        return 200, {_ONE[kind]: thing}

    def _policy(self, request, id):
        if id and request.method == "POST":
            self._kbps[id] = request.body["minimum_bandwidth_rule"]["min_kbps"]
        return 201, {"policy": {"id": str(uuid4())}}

    def _sees(self, project, roles, thing):
        rules = self.things["rbac-policies"].values()
        targets = {each["target_tenant"] for each in rules if each["object_id"] == thing["id"]}
        return "admin" in roles or project == thing["project_id"] or {"*", project} & targets

    def _page(self, kind, seen, request):
        def matches(thing):
            skipped = ("limit", "marker", "fields")
            filters = {k: v for k, v in request.query.items() if k not in skipped}
            return all(str(thing.get(key)) == value for key, value in filters.items())

        marker, key = request.query.get("marker", ""), kind.replace("-", "_")
        found = [each for id, each in sorted(seen.items()) if id > marker and matches(each)][:_PAGE]
        body = {key: found}
        if len(found) == _PAGE:
            href = (
                f"http://neutron.invalid/?{urlencode(request.query | {'marker': found[-1]['id']})}"
            )
            body[f"{key}_links"] = [{"rel": "next", "href": href}]
        return 200, body

    def _create(self, kind, given):
        thing = {"id": str(uuid4()), "name": "", "revision_number": 1} | given
        if kind == "networks":
            thing = {"subnets": [], "mtu": 1500, "shared": False, _VLAN: 7} | thing
            if thing["shared"]:
                rule = {
                    "object_id": thing["id"],
                    "action": "access_as_shared",
                    "target_tenant": "*",
                }
                self._create("rbac-policies", rule | {"project_id": thing["project_id"]})
        elif kind == "subnets":
            thing.setdefault("gateway_ip", str(ipaddress.ip_network(thing["cidr"])[1]))
            self.things["networks"][thing["network_id"]]["subnets"].append(thing["id"])
        elif kind == "ports":
            thing = {"mac_address": f"fa:16:3e:{uuid4().bytes[:3].hex(':')}"} | _UNBOUND | thing
            thing = {"device_id": "", "device_owner": "", "binding:host_id": ""} | thing
            thing = {"binding:profile": {}, "resource_request": None} | thing
            if kbps := self._kbps.get(thing.get("qos_policy_id")):
                group = {"id": str(uuid4()), "required": PORT_TRAITS, "resources": {EGRESS: kbps}}
                thing["resource_request"] = {"request_groups": [group]}
            if error := self._give_addresses(thing):
                return refusal(409, error)
        self.things[kind][thing["id"]] = thing
        return 201, {_ONE[kind]: thing}

    def _give_addresses(self, port):
        others = [e for e in self.things["ports"].values() if e["network_id"] == port["network_id"]]
        if any(each["mac_address"] == port["mac_address"] for each in others):
            return "MacAddressInUse"
        taken = {fixed["ip_address"] for each in others for fixed in each["fixed_ips"]}
        port["fixed_ips"] = []
        for id in self.things["networks"][port["network_id"]]["subnets"]:
            hosts = ipaddress.ip_network(self.things["subnets"][id]["cidr"]).hosts()
            free = (ip for ip in map(str, itertools.islice(hosts, 1, None)) if ip not in taken)
            if (ip := next(free, None)) is None:
                return "IpAddressGenerationFailure"
            port["fixed_ips"].append({"subnet_id": id, "ip_address": ip})
        return None

    def _update(self, thing, change):
        thing |= change | {"revision_number": thing["revision_number"] + 1}
        if "binding:host_id" in change:
            thing |= _UNBOUND
            if host := change["binding:host_id"]:
                kind, details = self.switches.get(host, ("binding_failed", {}))
                if thing.get("binding:vnic_type") == "direct":
                    vlan = self.things["networks"][thing["network_id"]][_VLAN]
                    kind, details = "hw_veb", {"vlan": str(vlan)}
                thing |= {"binding:vif_type": kind, "binding:vif_details": details}

    def _binding(self, request, port, host=None, action=None, *_):
        inactive = self._inactive.setdefault(port["id"], {})
        if request.method == "GET":
            hosts = [*filter(None, [port["binding:host_id"]]), *inactive]
            return 200, {"bindings": [{"host": each} for each in hosts]}
        if request.method == "POST":
            host = request.body["binding"]["host"]
            if host in (*inactive, port["binding:host_id"]):
                return refusal(409, "PortBindingAlreadyExists")
            if host not in self.switches:
                return refusal(500, "PortBindingError")
            inactive[host] = request.body["binding"]["profile"]
            kind, details = self.switches[host]
            return 201, {"binding": {"host": host, "vif_type": kind, "vif_details": details}}
        if host not in inactive:
            return refusal(404, "PortBindingNotFound")
        profile = inactive.pop(host)
        if action != "activate":
            return 204, None
        inactive[port["binding:host_id"]] = port["binding:profile"]
        self._update(port, {"binding:host_id": host, "binding:profile": profile})
        return 200, {"host": host}
