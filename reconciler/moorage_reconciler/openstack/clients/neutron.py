"""Neutron's ports: what they ask of Placement, and which providers their bindings name."""

from http import HTTPStatus
from typing import Any
from urllib.parse import quote

import msgspec
from msgspec import UNSET, Struct, UnsetType, field

from moorage_reconciler.model.errors import Stale
from moorage_reconciler.model.plan import Binding, PortEdit
from moorage_reconciler.openstack.clients.service import OnProgress, Service, unversioned, unwatched
from moorage_reconciler.openstack.clients.session import CloudError, CloudRefused, Session, unless
from moorage_reconciler.openstack.records import Port, PortGroup

PORTS_PER_PAGE = 5000

_FIELDS = [
    *("id", "device_id", "resource_request", "device_profile"),
    *("binding:profile", "binding:host_id"),
]


class _PortRequest(Struct):
    """One group, or since Xena a list of them."""

    id: str = ""
    resources: dict[str, int] = {}
    required: frozenset[str] = frozenset()
    request_groups: list["_PortRequest"] | None = None
    same_subtree: tuple[str, ...] = ()


class ListedPort(Struct):
    id: str
    device_id: str | None = None
    revision_number: int | None = None
    device_profile: str | None = None
    resource_request: _PortRequest | UnsetType | None = UNSET
    profile: dict[str, Any] | UnsetType | None = field(name="binding:profile", default=UNSET)
    host: str | None = field(name="binding:host_id", default=None)


class _Extension(Struct):
    alias: str


class Neutron:
    """It sends nothing until it is asked to. A cloud without Neutron has no ports."""

    def __init__(self, session: Session) -> None:
        self._session = session

    async def ports(
        self, server: str | None = None, progress: OnProgress = unwatched
    ) -> dict[str, tuple[Port, ...]]:
        """By server, those that ask for something."""
        if (api := await self._find()) is None:
            return {}
        query = {"fields": _FIELDS, "limit": PORTS_PER_PAGE}
        query |= {"device_id": server} if server else {}
        listed = await api.all_pages("/ports", query, list[ListedPort], progress=progress)
        if any(each.resource_request is UNSET for each in listed):
            await check_requests_shown(api)
        found: dict[str, tuple[Port, ...]] = {}
        for each in sorted(listed, key=lambda each: each.id):
            if each.device_id and (port := port_of(each)):
                found[each.device_id] = (*found.get(each.device_id, ()), port)
        return found

    async def has(self, port: str, binding: Binding) -> bool:
        shown = await self._show(port)
        return shown is not None and _binding(shown) == binding

    async def rebind(self, edit: PortEdit) -> None:
        """Raises Stale unless the port is as the edit expects. The rest of its profile stays."""
        shown = await self._show(edit.uuid)
        if shown is None or (shown.device_id, _binding(shown)) != (edit.server, edit.before):
            raise Stale(f"its port {edit.uuid} has changed")
        profile = {key: value for key, value in profile_of(shown).items() if key != "allocation"}
        profile |= {} if edit.after is None else {"allocation": edit.after}
        revision = shown.revision_number
        headers = {} if revision is None else {"If-Match": f"revision_number={revision}"}
        url, body = (await self._api()).url + _path(edit.uuid), {"binding:profile": profile}
        try:
            await self._session.call("Neutron", "PUT", url, object, headers, {"port": body})
        except CloudRefused as error:
            if error.status != HTTPStatus.FORBIDDEN:
                raise
            hint = "by default, only a token with the service role may write a binding profile"
            raise CloudRefused(f"{error} ({hint})", error.status) from None

    async def _show(self, port: str) -> ListedPort | None:
        api = await self._api()
        return await unless(HTTPStatus.NOT_FOUND, api.get(_path(port), "port", ListedPort))

    async def _find(self) -> Service | None:
        return await unversioned(self._session, "Neutron", "network", "/v2.0")

    async def _api(self) -> Service:
        if (api := await self._find()) is None:
            raise CloudError("the catalog no longer has Neutron")
        return api


async def check_requests_shown(api: Service) -> None:
    """For a port that came without a `resource_request`."""
    extensions = await api.get("/extensions", "extensions", list[_Extension])
    if any(each.alias.startswith("port-resource-request") for each in extensions):
        raise CloudError("Neutron hides the resource_request of ports from this token")


def _path(port: str) -> str:
    return f"/ports/{quote(port, safe='')}"


def port_of(listed: ListedPort) -> Port | None:
    if not isinstance(request := listed.resource_request, _PortRequest):
        request = _PortRequest()
    groups = tuple(
        PortGroup(each.id, resources, each.required)
        for each in request.request_groups or [request]
        if (resources := {name: amount for name, amount in each.resources.items() if amount > 0})
    )
    if not (groups or listed.device_profile):
        return None
    binding, host = _binding(listed), listed.host or None
    return Port(listed.id, groups, request.same_subtree, binding, host, listed.device_profile)


def profile_of(listed: ListedPort) -> dict[str, Any]:
    if isinstance(listed.profile, UnsetType):
        raise CloudError(f"Neutron hides the binding:profile of port {listed.id} from this token")
    return listed.profile or {}


def _binding(listed: ListedPort) -> Binding:
    kind: Any = Binding
    try:
        binding: Binding = msgspec.convert(profile_of(listed).get("allocation"), kind)
    except msgspec.ValidationError as error:
        raise CloudError(f"the allocation of port {listed.id} cannot be read: {error}") from error
    return binding
