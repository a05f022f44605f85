"""A stand-in for Cinder. tests/services holds it to the real one."""

import json
from urllib.parse import urlencode
from uuid import uuid4

PROJECT, POOL = "os-vol-tenant-attr:tenant_id", "os-vol-host-attr:host"
CHAP_PASSWORD = "a-chap-password"

_PAGE = 3
_PROTOCOLS = {"nfs": "NFS", "iscsi": "iSCSI", "rbd": "ceph", "fc": "FC"}
_STATUSES = {"attached": "in-use", "attaching": "attaching", "reserved": "reserved"}


def refusal(status, message):
    return status, {"refusal": {"code": status, "message": message}}


class CinderStandIn:
    def __init__(self):
        self.volumes, self.attachments = {}, {}
        self.version = "3.71"
        self.connection_info = {}
        """Replaces parts of what each back end says."""

    def add(self, name, back_end, project, **fields):
        volume = {"id": str(uuid4()), "name": name, PROJECT: project, POOL: back_end}
        self.volumes[volume["id"]] = volume | {"metadata": {}} | fields
        return volume["id"]

    def attachments_of(self, volume):
        return [each for each in self.attachments.values() if each["volume_id"] == volume]

    def shown(self, id):
        own = self.attachments_of(id)
        statuses = (_STATUSES[e] for e in _STATUSES if any(a["status"] == e for a in own))
        complete = [
            {"attachment_id": each["id"], "host_name": each["host"]}
            for each in own
            if each["status"] == "attached"
        ]
        return {"status": next(statuses, "available"), "attachments": complete} | self.volumes[id]

    def answer(self, request, project):
        """`project` is None for an administrator."""
        if request.headers["OpenStack-API-Version"] != "volume 3.67":
            return refusal(400, "Malformed request URL")
        kind, *path = request.path.split("/")[1:]
        if kind == "volumes":
            return self._volumes(request, path, project)
        if project:
            return refusal(403, "Policy doesn't allow it")
        if kind == "attachments":
            return self._attachments(request, path)
        pools = [
            {"name": k, "capabilities": {"storage_protocol": v}} for k, v in _PROTOCOLS.items()
        ]
        return 200, {"pools": pools}

    def _volumes(self, request, path, project):
        visible = {id: e for id, e in self.volumes.items() if project in (None, e[PROJECT])}
        if path == ["detail"]:
            query = request.query
            marks = json.loads(query.get("metadata", "{}")).items()
            found = [
                self.shown(id)
                for id, each in visible.items()
                if query.get("name") in (None, each["name"]) and marks <= each["metadata"].items()
                if query.get("project_id") in (None, each[PROJECT])
            ]
            body = {"volumes": (page := _page(found, query))}
            if len(page) == _PAGE:
                href = f"http://cinder.invalid/?{urlencode(query | {'marker': page[-1]['id']})}"
                body["volumes_links"] = [{"rel": "next", "href": href}]
            return 200, body
        if (volume := visible.get(path[0])) is None:
            return refusal(404, "Volume could not be found.")
        if request.method == "POST":
            volume["metadata"] |= request.body["metadata"]
        elif request.method == "DELETE" and not volume["metadata"].pop(path[2], None):
            return refusal(404, "Metadata item was not found")
        return 200, {"volume": self.shown(path[0])}

    def _attachments(self, request, path):
        if path == ["detail"]:
            own = self.attachments_of(request.query["volume_id"])
            own = [each for each in own if each["instance"] == request.query["instance_id"]]
            return 200, {"attachments": _page(own, request.query)}
        if not path:
            return self.attach(**request.body["attachment"])
        if path[0] not in self.attachments:
            return refusal(404, "Volume attachment could not be found.")
        if request.method == "POST":
            self.attachments[path[0]]["status"] = "attached"
            return 204, None
        if self.attachments[path[0]]["connection_info"] and not request.headers["X-Service-Token"]:
            return refusal(409, "Detach volume from instance using the Compute API")
        del self.attachments[path[0]]
        return 200, {"attachments": []}

    def attach(self, volume_uuid, instance_uuid, connector=None):
        status = self.shown(volume_uuid)["status"]
        is_own = any(e["instance"] == instance_uuid for e in self.attachments_of(volume_uuid))
        if not (status == "available" or (is_own and status in ("in-use", "reserved"))):
            return refusal(400, f"Invalid volume: status must be available, but is {status}.")
        made = {"id": str(uuid4()), "volume_id": volume_uuid, "instance": instance_uuid}
        made |= {"status": "reserved", "connection_info": {}}
        self.attachments[made["id"]] = made
        if connector and connector["host"] == "unzoned":
            return refusal(500, "Unable to create attachment for volume.")
        if connector:
            info = self._connection(volume_uuid) | self.connection_info
            made |= {"status": "attaching", "host": connector["host"], "connection_info": info}
        return 200, {"attachment": made}

    def _connection(self, id):
        if self.volumes[id][POOL] == "nfs":
            return {"driver_volume_type": "nfs", "export": "nas:/volumes", "name": f"volume-{id}"}
        target = {"target_portal": "192.0.2.1:3260", "target_iqn": f"iqn.x:{id}", "target_lun": 1}
        chap = {"auth_method": "CHAP", "auth_username": "me", "auth_password": CHAP_PASSWORD}
        return {"driver_volume_type": "iscsi"} | target | chap


def _page(items, query):
    later = (each for each in items if each["id"] > query.get("marker", ""))
    return sorted(later, key=lambda each: each["id"])[:_PAGE]
