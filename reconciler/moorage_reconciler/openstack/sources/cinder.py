"""Cinder's volumes, and their attachments.

A link has an attachment for each host that it is connected to, and an empty one that keeps the
volume reserved while no other is complete. Cinder shows nobody an attachment's connector, so every
step begins by listing the instance's attachments. The volume's metadata says that they are ours.
"""

import json
from collections.abc import Sequence
from http import HTTPStatus
from typing import Any

from msgspec import Struct, field
from msgspec.structs import replace

from moorage_common.typed import as_uuid
from moorage_common.wire.builds import VolumeSpec
from moorage_common.wire.volumes import volume_ability
from moorage_reconciler.instances.sources import Asker, Held, StepFailed
from moorage_reconciler.model.catalogue import Image, Volume
from moorage_reconciler.model.errors import Invalid
from moorage_reconciler.model.host import Host
from moorage_reconciler.model.link import LinkOnHost, OutsideLink
from moorage_reconciler.openstack.clients.service import Service, connect_to_cinder, each_of
from moorage_reconciler.openstack.clients.session import CloudError, CloudFailed, unless
from moorage_reconciler.openstack.sources.cloud import Cloud, at_request, in_step
from moorage_reconciler.openstack.sources.connection_info import (
    PROTOCOLS,
    connector_of,
    remote_volume,
)
from moorage_reconciler.openstack.sources.image_needs import Unusable, with_needs
from moorage_reconciler.openstack.sources.naming import all_named, only_one

_VERSION = (3, 67)
"""The first whose paths need no project, so that one URL serves every caller's token."""
_SITE, _INSTANCE = "moorage_site", "moorage_instance"
_GONE = HTTPStatus.NOT_FOUND
_PAGE = 1000


class _Complete(Struct):
    attachment_id: str
    host_name: str | None = None


class _Volume(Struct):
    id: str
    status: str
    name: str | None = None
    bootable: str = "false"
    encrypted: bool = False
    metadata: dict[str, Any] = {}
    volume_image_metadata: dict[str, Any] = {}
    attachments: list[_Complete] = []
    project: str | None = field(default=None, name="os-vol-tenant-attr:tenant_id")
    pool: str | None = field(default=None, name="os-vol-host-attr:host")


class _Attachment(Struct):
    id: str
    status: str
    instance: str | None = None
    connection_info: dict[str, Any] | None = None

    @property
    def is_complete(self) -> bool:
        return self.status == "attached"

    @property
    def is_empty(self) -> bool:
        return self.status == "reserved" and not self.connection_info


class _Made(Struct):
    attachment: _Attachment


class _Capabilities(Struct):
    storage_protocol: str | list[str] = ""


class _Pool(Struct):
    name: str
    capabilities: _Capabilities


class CinderVolumes:
    def __init__(self, cloud: Cloud) -> None:
        self._cloud = cloud
        self._service: Service | None = None

    async def find(self, asker: Asker, ref: str, *, boots: bool = False) -> Volume:
        project = await self._cloud.project_id(asker)
        with at_request("Cinder", f"volume {ref!r}"):
            api = await self._api()
            pools, id = await _pools(api), as_uuid(ref)
            volume = await _volume(api, id) if id else None
            if volume is None or volume.project != project:
                volume = await _named(api, project, ref)
            if asker.token and not await _volume(api.acting_as(asker.token), volume.id):
                raise Invalid(f"there is no volume {ref!r}")
            try:
                _check_attachable(volume)
                protocol = _protocol(pools, volume)
                needs = _boot_needs(volume) if boots else None
            except Unusable as error:
                raise Invalid(f"volume {ref!r} {error}") from None
        name = volume.name or volume.id
        entry = Volume(name, asker.project, protocol, volume.id)
        return replace(entry, id=volume.id, image=needs, project_id=project)

    async def reserve(self, link: OutsideLink) -> OutsideLink:
        with in_step("Cinder"):
            api = await self._api()
            volume, ours = await _existing(api, link), await _attachments(api, link)
            if not ours and link.volume and volume.project != link.volume.project_id:
                raise StepFailed("it is another project's by now", refused=True)
            if not ours and volume.status != "available":
                raise StepFailed(f"it is {volume.status}, not available", refused=True)
            marks = {"metadata": {_SITE: link.site, _INSTANCE: link.instance}}
            await api.call("POST", f"/volumes/{link.name}/metadata", object, marks)
            if not ours:
                await _create(api, link)
        return replace(link, handle=link.name)

    async def connect(self, link: OutsideLink, at: LinkOnHost, host: Host) -> LinkOnHost:
        with in_step("Cinder"):
            api = await self._api()
            volume, ours = await _existing(api, link), await _attachments(api, link)
            there = _on_host(volume, ours, link, at)
            attachment = next((e for e in there if e.is_complete or e.id == at.handle), None)
            if attachment is None:
                await self._drop(there, ours, link)
                attachment = await _connected(api, link, host)
        try:
            remote = remote_volume(attachment.connection_info or {}, host)
        except Unusable as error:
            raise StepFailed(f"it {error}", refused=True) from None
        spec, needed = (
            VolumeSpec(remote.protocol, link.name, remote),
            volume_ability(remote.protocol),
        )
        return replace(at, handle=attachment.id, volume=spec, abilities=(needed,))

    async def activate(self, link: OutsideLink, at: LinkOnHost) -> None:
        with in_step("Cinder"):
            api = await self._api()
            await api.call(
                "POST", f"/attachments/{at.handle}/action", object, {"os-complete": None}
            )
            for each in await _attachments(api, link):
                if each.is_empty:
                    await self._delete(each)

    async def disconnect(self, link: OutsideLink, at: LinkOnHost) -> None:
        with in_step("Cinder"):
            api = await self._api()
            if volume := await _unless_gone(api, link):
                ours = await _attachments(api, link)
                await self._drop(_on_host(volume, ours, link, at), ours, link)

    async def release(self, link: OutsideLink) -> None:
        with in_step("Cinder"):
            api = await self._api()
            if (volume := await _unless_gone(api, link)) is None:
                return
            ours, known = await _attachments(api, link), {e.handle for e in link.connections}
            # Only a step whose answer was lost explains one that is made for a host, and unknown.
            is_in_doubt = not all(each.is_usable for each in link.connections)
            unknown = (each for each in ours if each.id not in known and not each.is_empty)
            if any(each.is_complete or not is_in_doubt for each in unknown):
                return  # A restore has forgotten it, and the guest may be using it. Heal lists it.
            for each in ours:
                await self._delete(each)
            if volume.metadata.get(_INSTANCE) == link.instance:
                for key in (_SITE, _INSTANCE):
                    path = f"/volumes/{volume.id}/metadata/{key}"
                    await unless(_GONE, api.call("DELETE", path, object))

    async def is_plugged(self, link: OutsideLink, at: LinkOnHost) -> bool:
        return True

    async def held(self, site: str) -> list[Held]:
        async def held_of(volume: _Volume) -> list[Held]:
            link = OutsideLink(str(volume.metadata.get(_INSTANCE)), volume.id)
            return [
                Held("volume", e.id, link.instance, f"attachment {e.id} of volume {volume.id}")
                for e in await _attachments(api, link)
            ]

        with in_step("Cinder"):
            api = await self._api()
            await _pools(api)
            query = {"all_tenants": 1, "limit": _PAGE, "metadata": json.dumps({_SITE: site})}
            volumes = await api.all_pages("/volumes/detail", query, list[_Volume])
            marked = (each for each in volumes if each.metadata.get(_SITE) == site)
            return [each for some in await each_of(marked, held_of) for each in some]

    async def _api(self) -> Service:
        if self._service is None:
            self._service = await connect_to_cinder(self._cloud.session, _VERSION)
        return self._service

    async def _drop(
        self, doomed: Sequence[_Attachment], ours: Sequence[_Attachment], link: OutsideLink
    ) -> None:
        """The volume stays reserved. Cinder adds an attachment only beside a complete one."""
        if len(doomed) == len(ours) and any(each.is_complete for each in doomed):
            await _create(await self._api(), link)
        for each in doomed:
            await self._delete(each)

    async def _delete(self, attachment: _Attachment) -> None:
        """Without a service's token, Cinder would first ask Nova whether a guest has it."""
        api, token = await self._api(), (await self._cloud.session.sign_in()).get("X-Auth-Token")
        api = api.with_headers({"X-Service-Token": token} if token else {})
        await unless(_GONE, api.call("DELETE", f"/attachments/{attachment.id}", object))


async def _volume(api: Service, id: str) -> _Volume | None:
    return await unless(_GONE, api.get(f"/volumes/{id}", "volume", _Volume))


async def _unless_gone(api: Service, link: OutsideLink) -> _Volume | None:
    if (volume := await _volume(api, link.name)) is None:
        await _pools(api)
    return volume


async def _existing(api: Service, link: OutsideLink) -> _Volume:
    if volume := await _unless_gone(api, link):
        return volume
    raise StepFailed("it no longer exists", refused=True)


async def _pools(api: Service) -> list[_Pool]:
    """Only an administrator may ask. Any other account would find nothing, and no error."""
    return await api.get("/scheduler-stats/get_pools?detail=true", "pools", list[_Pool])


async def _named(api: Service, project: str, typed: str) -> _Volume:
    async def listed(**query: str) -> list[_Volume]:
        whose = {"all_tenants": 1, "project_id": project, "limit": _PAGE}
        found = await api.all_pages("/volumes/detail", whose | query, list[_Volume])
        return [each for each in found if each.project == project]

    volumes = await listed(name=typed.strip()) or await listed()
    return only_one("volume", typed, all_named("volume", typed, volumes))


def _check_attachable(volume: _Volume) -> None:
    if volume.status != "available":
        raise Unusable(f"is {volume.status}, not available")
    if volume.encrypted:
        raise Unusable("is encrypted, and Moorage has no key for it")


def _protocol(pools: Sequence[_Pool], volume: _Volume) -> str:
    """A volume does not say it, and a tenant does not even see its pool."""
    if (pool := next((each for each in pools if each.name == volume.pool), None)) is None:
        raise CloudError(
            f"Cinder's scheduler does not list {volume.pool}, the pool of volume {volume.id}"
        )
    said = pool.capabilities.storage_protocol
    kind = said if isinstance(said, str) else "".join(said[:1])
    if kind.lower() not in PROTOCOLS:
        raise Unusable(f"is served by {kind}, and Moorage attaches only Ceph, iSCSI and NFS")
    return PROTOCOLS[kind.lower()]


def _boot_needs(volume: _Volume) -> Image | None:
    if volume.bootable.lower() != "true":
        return None
    bare = Image(volume.name or volume.id, "", "raw", "")
    return with_needs(bare, volume.volume_image_metadata | {"min_disk": 0})


async def _attachments(api: Service, link: OutsideLink) -> list[_Attachment]:
    """Their pages have no link to the next."""
    query = {"all_tenants": 1, "volume_id": link.name, "instance_id": link.instance}
    found = await api.all_pages("/attachments/detail", query, list[_Attachment], marker="id")
    return [each for each in found if each.instance == link.instance]


async def _create(api: Service, link: OutsideLink, connector: object = None) -> _Attachment:
    wanted = {"volume_uuid": link.name, "instance_uuid": link.instance, "connector": connector}
    return (await api.call("POST", "/attachments", _Made, {"attachment": wanted})).attachment


async def _connected(api: Service, link: OutsideLink, host: Host) -> _Attachment:
    """A new one, since Cinder connects no empty one while the volume has another."""
    try:
        return await _create(api, link, connector_of(host))
    except CloudFailed as error:  # That is how a back end says no.
        why = "its storage does not let the host in"
        raise StepFailed(why, str(error), refused=True, elsewhere=True) from None


def _on_host(
    volume: _Volume, ours: Sequence[_Attachment], link: OutsideLink, at: LinkOnHost
) -> list[_Attachment]:
    """Only a complete one says its host. Any other that no host was told of is from a lost answer,
    or a connection that failed. One empty one is the reservation, unless another host has that.
    """
    hosts = {each.attachment_id: each.host_name for each in volume.attachments}
    kept = {each.handle for each in link.connections if each.host != at.host}
    if not kept.intersection(hosts):
        kept.update([each.id for each in ours if each.is_empty][:1])
    return [
        each
        for each in ours
        if each.id not in kept
        and (each.id == at.handle or not each.is_complete or hosts.get(each.id) == at.host_name)
    ]
