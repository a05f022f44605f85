"""Glance's images. Hosts have no account there, so they get the bytes by way of the reconciler."""

import re
from http import HTTPStatus
from typing import Any

import msgspec
from msgspec import Struct

from moorage_common.typed import as_uuid
from moorage_common.wire.builds import IMAGES_PATH, NO_SUCH_IMAGE
from moorage_reconciler.instances.sources import Asker, Content
from moorage_reconciler.model.catalogue import Image
from moorage_reconciler.model.errors import Invalid, NotFound
from moorage_reconciler.openstack.clients.service import Service, unversioned
from moorage_reconciler.openstack.clients.session import CloudError, unless
from moorage_reconciler.openstack.sources.cloud import Cloud, at_request
from moorage_reconciler.openstack.sources.image_needs import Unusable, with_needs
from moorage_reconciler.openstack.sources.naming import all_named, only_one

_PAGE = 1000
_GB = 1024**3
_DIGITS = {"sha256": 64, "sha512": 128}
_ENCRYPTED = ("cinder_encryption_key_id", "os_encrypt_key_id")

_Document = dict[str, Any]


class _Listed(Struct):
    id: str
    status: str
    visibility: str
    name: str | None = None
    owner: str | None = None
    disk_format: str | None = None
    container_format: str | None = None
    virtual_size: int | None = None
    os_hash_algo: str | None = None
    os_hash_value: str | None = None


class _Member(Struct):
    status: str


class GlanceImages:
    def __init__(self, cloud: Cloud) -> None:
        self._cloud = cloud

    async def find(self, asker: Asker, ref: str) -> Image:
        project = await self._cloud.project_id(asker)
        with at_request("Glance", f"image {ref!r}"):
            api = (await self._api()).acting_as(asker.token)
            id = as_uuid(ref)
            found = await _by_id(api, project, id) if id else None
            found = found or await _by_id(api, project, await _id_of(api, project, ref))
        if found is None:
            raise Invalid(f"there is no image {ref!r}")
        try:
            return _usable(*found)
        except Unusable as error:
            raise Invalid(f"image {ref!r} {error}") from None

    async def content(self, image: Image) -> Content:
        with at_request("Glance"):
            url = f"{(await self._api()).url}/images/{image.id}/file"
            found = await unless(HTTPStatus.NOT_FOUND, self._cloud.session.download("Glance", url))
        if found is None or found.size == 0:
            if found:
                found.close()
            raise NotFound(f"Glance no longer has the data of image {image.id}", code=NO_SUCH_IMAGE)
        return found

    async def _api(self) -> Service:
        if api := await unversioned(self._cloud.session, "Glance", "image", "/v2"):
            return api
        raise CloudError("the cloud's catalog has no image service")


async def _by_id(api: Service, project: str, id: str) -> tuple[_Listed, _Document] | None:
    """An administrator's token sees every image, so Glance's showing one proves nothing."""
    document = await unless(HTTPStatus.NOT_FOUND, api.call("GET", f"/images/{id}", _Document))
    if document is None:
        return None
    try:
        image = msgspec.convert(document, _Listed)
    except msgspec.ValidationError as error:
        raise CloudError(f"Glance's image {id} cannot be read: {error}") from None
    is_open = image.owner == project or image.visibility in ("public", "community")
    return (image, document) if is_open or await _membership(api, project, image) else None


async def _membership(api: Service, project: str, image: _Listed) -> str | None:
    if image.visibility != "shared":
        return None
    asked = api.call("GET", f"/images/{image.id}/members/{project}", _Member)
    return member.status if (member := await unless(HTTPStatus.NOT_FOUND, asked)) else None


async def _id_of(api: Service, project: str, typed: str) -> str:
    """A stranger can name an image anything, so a name never means one that was not accepted."""

    async def listed(**query: str) -> list[_Listed]:
        return await api.all_pages("/images", {"limit": _PAGE, **query}, list[_Listed])

    images = await listed(name=f"eq:{typed.strip()}")
    own = [each for each in images if each.owner == project]
    public = [each for each in images if each.visibility == "public"]
    found = own or public or [e for e in images if await _membership(api, project, e) == "accepted"]
    if not found:
        own, public = await listed(owner=project), await listed(visibility="public")
        named = all_named("image", typed, own + [e for e in public if e.owner != project])
        found = [each for each in named if each.owner == project] or named
    active = [each for each in found if each.status == "active"]
    return only_one("image", typed, active or found[:1]).id


def _usable(image: _Listed, document: _Document) -> Image:
    if image.status != "active":
        raise Unusable(f"is {image.status}, not active")
    if image.disk_format not in ("qcow2", "raw"):
        raise Unusable(f"is {image.disk_format}, and only qcow2 and raw can be checked; convert it")
    if image.container_format != "bare":
        raise Unusable(f"has the container format {image.container_format}, not bare")
    if any(map(document.get, _ENCRYPTED)):
        raise Unusable("is encrypted")
    algorithm, digest = image.os_hash_algo or "", (image.os_hash_value or "").lower()
    if algorithm not in _DIGITS or not re.fullmatch(f"[0-9a-f]{{{_DIGITS[algorithm]}}}", digest):
        raise Unusable("has no SHA-512 or SHA-256 in Glance to check it by; upload it again")
    bare = Image(
        image.name or image.id,
        f"{IMAGES_PATH}/{image.id}",
        "qcow2" if image.disk_format == "qcow2" else "raw",
        sha256=digest if algorithm == "sha256" else "",
        sha512=digest if algorithm == "sha512" else "",
        id=image.id,
    )
    disk_gb = max(document.get("min_disk") or 0, -(-(image.virtual_size or 0) // _GB))
    return with_needs(bare, document | {"min_disk": disk_gb})
