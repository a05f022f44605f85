"""The routes of Nova's that Neutron and Cinder call, with the version documents that lead there."""

import asyncio
import re
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from moorage_reconciler.access.auth import Authenticator, Headers
from moorage_reconciler.api.asgi import (
    read_body,
    refusal_headers,
    refusal_status,
    refuse_other_sites,
)
from moorage_reconciler.instances.linker import Linker
from moorage_reconciler.ledger.bulk import slices
from moorage_reconciler.ledger.ledger import Ledger
from moorage_reconciler.model.errors import Forbidden, Invalid, NotFound, Refused
from moorage_reconciler.model.link import LINKS

PREFIX = "/compute"

_ROOT = f"{PREFIX}/v2.1"
_EVENTS = re.compile(f"{_ROOT}(/[0-9a-f-]+)?/os-server-external-events")
"""A catalog may have the project's ID at the end of the endpoint."""
_ATTACHMENT = re.compile(f"{_ROOT}(?:/[0-9a-f-]+)?/servers/([^/]+)/os-volume_attachments/([^/]+)")
_LARGEST_BODY = 4 * 1024**2
_VERSION = {"id": "v2.1", "status": "CURRENT", "min_version": "2.1", "version": "2.1"}
_FAULTS = {400: "badRequest", 401: "unauthorized", 403: "forbidden", 404: "itemNotFound"}


class _Event(Struct, omit_defaults=True):
    server_uuid: Annotated[str, Meta(max_length=255)]
    name: Annotated[str, Meta(max_length=255)]
    tag: Annotated[str, Meta(max_length=255)] | None = None
    status: Literal["completed", "failed", "in-progress"] | None = None
    code: int | None = None


class _Events(Struct):
    events: Annotated[list[_Event], Meta(min_length=1, max_length=10_000)]


class NovaEvents:
    def __init__(self, ledger: Ledger, linker: Linker, authenticator: Authenticator) -> None:
        self._ledger, self._linker, self._authenticator = ledger, linker, authenticator

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            response = await self._answer(scope, receive)
        except Refused as error:
            status = refusal_status(error)
            body = {_FAULTS.get(status, "computeFault"): {"code": status, "message": str(error)}}
            response = _json(body, status, refusal_headers(error))
        await response(scope, receive, send)

    async def _answer(self, scope: Scope, receive: Receive) -> Response:
        method, path = scope["method"], scope["path"].rstrip("/")
        if method == "GET" and path in (PREFIX, _ROOT):
            version = {**_VERSION, "links": [{"rel": "self", "href": f"{_ROOT}/"}]}
            return _json({"version": version} if path == _ROOT else {"versions": [version]})
        headers: Headers = dict(scope["headers"])
        caller = await self._authenticator.authenticate(headers, (method, path))
        if method == "GET" and (found := _ATTACHMENT.fullmatch(path)):
            return _json({"volumeAttachment": self._attachment(found[1], found[2])})
        if method != "POST" or not _EVENTS.fullmatch(path):
            raise NotFound("of Nova's API, Moorage has only what Neutron and Cinder call")
        if not (caller.is_admin or "service" in caller.roles):
            raise Forbidden("this needs the role service or admin")
        refuse_other_sites(headers)
        content = await read_body(scope, receive, headers, _LARGEST_BODY)
        try:
            events = msgspec.json.decode(content, type=_Events).events
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise Invalid(f"the events cannot be read: {error}") from None
        answers = [
            e for some in slices(events) for e in await asyncio.gather(*map(self._take, some))
        ]
        return _json(_Events(answers), 200 if all(each.code == 200 for each in answers) else 207)

    def _attachment(self, instance: str, volume: str) -> dict[str, str]:
        """Cinder asks with a user's own token, and on a 404 lets the user cut the guest off."""
        self._ledger.check_available()
        link = self._ledger.fleet.get(LINKS, f"{instance}/{volume}".lower())
        if not (link and link.volume and link.connections):
            raise NotFound("that instance does not have that volume")
        at = link.on(link.active_on) or link.connections[0]
        return {"id": volume, "volumeId": volume, "serverId": instance, "attachment_id": at.handle}

    async def _take(self, event: _Event) -> _Event:
        status = event.status or "completed"
        if not event.name.startswith("network-"):
            return replace(event, status="failed", code=422)
        if await self._linker.hear(event.server_uuid.lower(), event.tag or "", event.name, status):
            return replace(event, status=status, code=200)
        return replace(event, status="failed", code=404)


def _json(body: object, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    sent = {"OpenStack-API-Version": "compute 2.1", **(headers or {})}
    return Response(msgspec.json.encode(body), status, sent, "application/json")
