"""The ASGI application: authenticate, negotiate, route, authorise, call, answer."""

import functools
import random
from email.utils import formatdate
from typing import TYPE_CHECKING
from urllib.parse import quote

import structlog
from starlette.types import Receive, Scope, Send

from moorage_reconciler.access.auth import Authenticator, Headers
from moorage_reconciler.api.asgi import read_body, refusal_headers, refusal_status
from moorage_reconciler.api.placement import (
    allocations,
    candidates,
    claims,
    fault_pages,
    inventories,
    labels,
    media,
    names,
    providers,
    versions,
)
from moorage_reconciler.api.placement.exchange import HttpRequest, Reply, encode
from moorage_reconciler.api.placement.faults import CONCURRENT_UPDATE, UNDEFINED, HttpFault
from moorage_reconciler.api.placement.forwarded import as_forwarded
from moorage_reconciler.api.placement.routing import Route, Router, wrong_method
from moorage_reconciler.api.placement.settings import PlacementSettings
from moorage_reconciler.api.placement.validation import MAX_BODY_BYTES
from moorage_reconciler.ledger.ids import uuid_from
from moorage_reconciler.ledger.ledger import Ledger
from moorage_reconciler.model.errors import Refused, Stale

if TYPE_CHECKING:
    from moorage_reconciler.api.placement.policy import PolicyFiles

MOUNT = "/placement"
HOMES = frozenset(["/", MOUNT, f"{MOUNT}/"])
ROUTER = Router(providers, inventories, labels, names, allocations, claims, candidates)

_HeaderList = list[tuple[bytes, bytes]]

_VERSION_HEADER = b"openstack-api-version"
_VERSION_HEADERS = [
    [(_VERSION_HEADER, b"placement 1.%d" % version), (b"vary", _VERSION_HEADER)]
    for version in range(versions.LATEST + 1)
]
_LINKS = [{"rel": "self", "href": ""}]
_HOME = encode(
    {"versions": [{"id": "v1.0", **versions.RANGE, "status": "CURRENT", "links": _LINKS}]}
)

log = structlog.get_logger()


class PlacementApi:
    def __init__(
        self,
        ledger: Ledger,
        authenticator: Authenticator,
        settings: PlacementSettings | None = None,
        policy: "PolicyFiles | None" = None,
    ) -> None:
        self._ledger = ledger
        self._authenticator = authenticator
        self._settings = settings or PlacementSettings()
        self._policy = policy

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers: Headers = dict(scope["headers"])
        request_id = _new_request_id()
        prefix, path = _unmount(scope["path"])
        asked_version = _version_header(scope, headers)
        if self._settings.behind_proxy:
            headers, outer = as_forwarded(headers)
            prefix = outer + prefix
        method, query, version = scope["method"], scope["query_string"], None
        try:
            caller = None
            if path != "/":
                # Any caller can forge a forwarded prefix, so access rules do not see it.
                caller = await self._authenticator.authenticate(headers, (method, scope["path"]))
            else:
                self._ledger.check_available()  # A load balancer's health check asks here.
            version = versions.negotiate(asked_version)
            request = HttpRequest(self._ledger, version, prefix, query, b"", self._settings)
            if caller is not None:
                route, parameters = _admit(method, path, headers, version)
                # A policy file speaks of Keystone's roles, and not of the tokens that we issued.
                if not (self._policy and self._policy.overrides) or caller.token_id:
                    route.authorize(caller, query)
                elif not await self._policy.allows(route, caller, query):
                    raise route.forbidden()
                if route.takes_json:
                    request.body = await read_body(scope, receive, headers, MAX_BODY_BYTES)
                reply = await route.answer(request, parameters)
            elif method == "GET":
                reply = Reply(_HOME, modified=self._ledger.clock())
            else:
                raise wrong_method(["GET"])
            sent = _headers_of(reply, request, scope, headers)
        except Exception as error:
            reply, sent = _fault_page(error, scope, headers, version, request_id)
        if version is not None:
            sent += _VERSION_HEADERS[version]
        sent.append((b"x-openstack-request-id", request_id.encode()))
        await _send(send, reply, sent)


async def send_refusal(error: Refused, scope: Scope, send: Send) -> None:
    """For a request that does not get as far as the API."""
    request_id = _new_request_id()
    reply, sent = _fault_page(error, scope, dict(scope["headers"]), None, request_id)
    await _send(send, reply, [*sent, (b"x-openstack-request-id", request_id.encode())])


def _fault_page(
    error: Exception, scope: Scope, headers: Headers, version: int | None, request_id: str
) -> tuple[Reply, _HeaderList]:
    fault = _fault_of(error, scope, request_id)
    kind, body = fault_pages.render(fault, scope["method"], headers, version, request_id)
    sent = [(name.encode(), value.encode()) for name, value in fault.headers.items()]
    return Reply(body, fault.status), [(b"content-type", kind), *sent]


def _admit(method: str, path: str, headers: Headers, version: int) -> tuple[Route, list[str]]:
    content_type = headers.get(b"content-type", b"")
    if not content_type and headers.get(b"content-length", b"").strip(b"0"):
        raise HttpFault(400, "content-type header required when content-length > 0")
    route, parameters = ROUTER.match(method, path, version)
    if route.gives_json and not media.preferred(headers.get(b"accept", b""), media.JSON):
        raise HttpFault(406, f"Only {media.JSON} is provided")
    if route.takes_json and (kind := content_type.partition(b";")[0]) != b"application/json":
        named = kind.decode("latin-1") or None
        raise HttpFault(415, f"The media type {named} is not supported, use {media.JSON}")
    return route, parameters


def _unmount(path: str) -> tuple[str, str]:
    if path == MOUNT or path.startswith(f"{MOUNT}/"):
        return MOUNT, path.removeprefix(MOUNT) or "/"
    return "", path


def _version_header(scope: Scope, headers: Headers) -> bytes:
    if len(headers) == len(scope["headers"]):
        return headers.get(_VERSION_HEADER, b"")
    # Some header came twice. A client may send this one once for each service.
    return b",".join(value for name, value in scope["headers"] if name == _VERSION_HEADER)


def _new_request_id() -> str:
    """It is no secret, and asking the kernel for one would give up the GIL."""
    return f"req-{uuid_from(random.randbytes(15))}"


def _fault_of(error: Exception, scope: Scope, request_id: str) -> HttpFault:
    if isinstance(error, HttpFault):
        return error
    if isinstance(error, Refused):
        code = CONCURRENT_UPDATE if isinstance(error, Stale) else UNDEFINED
        return HttpFault(refusal_status(error), str(error), code, headers=refusal_headers(error))
    where = {"method": scope["method"], "path": scope["path"], "request_id": request_id}
    log.error("request failed", exc_info=error, **where)
    return HttpFault(500, "See the reconciler's log.")


@functools.lru_cache(maxsize=16)
def _http_date(second: int) -> bytes:
    return formatdate(second, usegmt=True).encode()


def _headers_of(reply: Reply, request: HttpRequest, scope: Scope, headers: Headers) -> _HeaderList:
    sent = [(b"content-type", b"application/json")] if reply.body else []
    if reply.modified is not None and request.version >= versions.CACHE_HEADERS:
        sent.append((b"last-modified", _http_date(int(reply.modified))))
        sent.append((b"cache-control", b"no-cache"))
    if reply.location is not None:
        # Clients follow a Location with their token, so behind a TLS proxy it must stay https.
        scheme = "https" if headers.get(b"x-forwarded-proto") == b"https" else scope["scheme"]
        host = quote(headers.get(b"host", b""), safe=":[]")
        origin = f"{scheme}://{host}" if host else ""
        sent.append((b"location", f"{origin}{request.prefix}{quote(reply.location)}".encode()))
    return sent


async def _send(send: Send, reply: Reply, headers: _HeaderList) -> None:
    pieces = reply.body if isinstance(reply.body, list) else [reply.body]
    if reply.status != 204:
        headers.append((b"content-length", b"%d" % sum(map(len, pieces))))
    await send({"type": "http.response.start", "status": reply.status, "headers": headers})
    for piece in pieces[:-1]:
        await send({"type": "http.response.body", "body": piece, "more_body": True})
    await send({"type": "http.response.body", "body": pieces[-1]})
