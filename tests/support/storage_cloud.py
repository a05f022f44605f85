"""The stand-ins for Glance and Cinder, driven as tests/openstack/peer drives the real ones."""

from tests.support.cinder import CinderStandIn
from tests.support.cloud import Cloud
from tests.support.glance import GlanceStandIn

_USERS = {"service": "operator", "other": "nova"}
"""Keystone's stand-in has them under these names."""


class StorageCloud(Cloud):
    def __init__(self):
        super().__init__(placement=None)
        self.glance, self.cinder = GlanceStandIn(), CinderStandIn()

    def answer(self, request):
        if request.service == "cinder-versions":
            return 300, {"versions": [{"version": self.cinder.version}]}
        if request.path.startswith("/projects"):
            name = request.path.rpartition("/")[2]
            return 200, {"project": {"id": "tenant" if name == "web" else name}}
        token = self.keystone.known(request.headers.get("X-Auth-Token"))
        if token is None or request.service not in ("glance", "cinder"):
            return super().answer(request)
        is_admin = any(each["name"] == "admin" for each in token["roles"])
        project = None if is_admin else token["project"]["id"]
        return getattr(self, request.service).answer(request, project)

    def project_id(self, user):
        return "tenant" if user == "web" else _USERS.get(user, user)

    def cloud_entry(self, user):
        return {"auth": self.auth(self.project_id(user))}

    def token(self, user):
        return self.keystone.issue(self.project_id(user))

    def add_image(self, name, content, user, **fields):
        return self.glance.add(name, content, self.project_id(user), **fields)

    def share_image(self, id, user, status):
        self.glance.members[id, self.project_id(user)] = status

    def remove_image(self, id):
        del self.glance.images[id]

    def add_volume(self, name, back_end="nfs", user="web", content=None):
        bootable = str(content is not None).lower()
        return self.cinder.add(name, back_end, self.project_id(user), bootable=bootable)

    def set_image_metadata(self, id, **properties):
        self.cinder.volumes[id]["volume_image_metadata"] = properties

    def volume(self, id):
        return self.cinder.shown(id)

    def attachments_of(self, id):
        return self.cinder.attachments_of(id)

    def reserve_volume(self, id, instance):
        assert self.cinder.attach(id, instance)[0] == 200
