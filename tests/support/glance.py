"""A stand-in for Glance. tests/services holds it to the real one."""

import hashlib
from urllib.parse import urlencode
from uuid import uuid4

_PAGE = 3
_NOT_FOUND = 404, None


class GlanceStandIn:
    def __init__(self):
        self.images, self.contents, self.members = {}, {}, {}

    def add(self, name, content, owner, **fields):
        image = {"id": str(uuid4()), "name": name, "owner": owner, "status": "queued"}
        image |= {"visibility": "shared", "disk_format": "raw", "container_format": "bare"}
        image |= {"min_ram": 0, "min_disk": 0, "os_hash_algo": None, "os_hash_value": None}
        if content is not None:
            self.contents[image["id"]] = content
            image |= {"status": "active", "virtual_size": len(content), "os_hash_algo": "sha512"}
            image["os_hash_value"] = hashlib.sha512(content).hexdigest()
        self.images[image["id"]] = image | fields
        return image["id"]

    def answer(self, request, project):
        """`project` is None for an administrator."""
        visible = {id: each for id, each in self.images.items() if self._sees(project, each)}
        match request.path.split("/")[2:]:
            case []:
                return 200, _page(visible.values(), request.query)
            case [id, *_] if id not in visible:
                return _NOT_FOUND
            case [id, "file"]:
                return (200, self.contents[id]) if id in self.contents else (204, None)
            case [id, "members", member]:
                status = self.members.get((id, member))
                return (200, {"status": status}) if status else _NOT_FOUND
            case [id]:
                return 200, visible[id]

    def _sees(self, project, image):
        is_open = image["visibility"] in ("public", "community")
        return (
            is_open or project in (None, image["owner"]) or (image["id"], project) in self.members
        )


def _page(images, query):
    wanted = {key: query[key].removeprefix("eq:") for key in query.keys() - {"limit", "marker"}}
    found = sorted(
        (e for e in images if e["id"] > query.get("marker", "") and wanted.items() <= e.items()),
        key=lambda each: each["id"],
    )[:_PAGE]
    more = query | {"marker": found[-1]["id"]} if len(found) == _PAGE else None
    return {"images": found} | ({"next": f"/v2/images?{urlencode(more)}"} if more else {})
