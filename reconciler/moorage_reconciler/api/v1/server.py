"""Serving the declared routes: authenticate, authorise, decode, call, encode."""

import random
import re
from collections.abc import Iterable, Mapping
from contextvars import ContextVar
from typing import Any

import msgspec
import structlog
from starlette.datastructures import QueryParams
from starlette.responses import Response
from starlette.routing import compile_path
from starlette.types import Receive, Scope, Send

from moorage_common.wire.base import ErrorBody
from moorage_reconciler.access.auth import Authenticator, Headers
from moorage_reconciler.api.asgi import (
    read_body,
    refusal_headers,
    refusal_status,
    refuse_other_sites,
)
from moorage_reconciler.api.v1.inputs import decode_body, decode_in_steps, decode_query
from moorage_reconciler.api.v1.openapi import OpenApiRoutes
from moorage_reconciler.api.v1.routing import PREFIX, Operation, operations_of
from moorage_reconciler.ledger.ledger import Ledger
from moorage_reconciler.model import errors
from moorage_reconciler.model.fleet import Steps
from moorage_reconciler.model.lookup import project_meant

_Methods = dict[str, Operation]

_JSON_HEADERS = (b"content-type", b"application/json"), (b"cache-control", b"no-store")
_request_id = ContextVar("request_id", default="")

log = structlog.get_logger()


class V1Api:
    def __init__(
        self, routes: Iterable[object], authenticator: Authenticator, ledger: Ledger
    ) -> None:
        routes = [*routes, OpenApiRoutes(lambda: self.operations)]
        self.operations: list[Operation] = [one for each in routes for one in operations_of(each)]
        self._authenticator = authenticator
        self._ledger = ledger
        by_path: dict[str, _Methods] = {}
        for each in self.operations:
            by_path.setdefault(PREFIX + each.route.path, {})[each.route.method] = each
        # Patterns are tried one by one, which every agent's report would pay for.
        self._fixed = {path: methods for path, methods in by_path.items() if "{" not in path}
        self._patterns: dict[int, list[tuple[re.Pattern[str], _Methods]]] = {}
        """By the number of segments."""
        for path, methods in by_path.items():
            if "{" in path:
                pattern = compile_path(path)[0]
                self._patterns.setdefault(path.count("/"), []).append((pattern, methods))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # Each request runs in a task of its own, so the ID goes when it ends.
        _request_id.set(request_id := f"req-{random.getrandbits(64):016x}")
        structlog.contextvars.bind_contextvars(request=request_id)
        try:
            response = await self._answer(scope, receive)
        except errors.Refused as error:
            response = refusal(error)
        except Exception:
            log.exception("request failed", method=scope["method"], path=scope["path"])
            response = _JsonResponse(
                ErrorBody("INTERNAL", "internal error; see the reconciler's log"), 500
            )
        await response(scope, receive, send)

    def was_given(self, method: str, path: str) -> bool:
        """The OpenAPI document was not: it only describes the routes that were."""
        try:
            return method in self._match(path)[0] and path != f"{PREFIX}/openapi.json"
        except errors.NotFound:
            return False

    async def _answer(self, scope: Scope, receive: Receive) -> Response:
        headers: Headers = dict(scope["headers"])
        caller = await self._authenticator.authenticate(headers, (scope["method"], scope["path"]))
        methods, path = self._match(scope["path"])
        if (operation := methods.get(scope["method"])) is None:
            allowed = ", ".join(methods)
            body = ErrorBody("METHOD_NOT_ALLOWED", f"this path takes {allowed}")
            return _JsonResponse(body, 405, {"Allow": allowed})
        if "project" in path and path["project"] != caller.project:
            path["project"] = project_meant(self._ledger.fleet, path["project"])
        route = operation.route
        if route.method != "GET":
            refuse_other_sites(headers)
        route.admit(caller, path)
        given: dict[str, Any] = {**path, "caller": caller, "headers": headers}
        if kind := operation.parameters.get("query"):
            given["query"] = decode_query(QueryParams(scope["query_string"]), kind)
        if kind := operation.parameters.get("body"):
            content = await read_body(scope, receive, headers, route.max_body)
            if route.in_steps:
                given["body"] = await self._ledger.run(decode_in_steps(content, kind))
            else:
                given["body"] = decode_body(content, kind, route.check, route.max_body)
            del content  # It may be very large, and the handler slow.
        result = await operation.handler(**{name: given[name] for name in operation.parameters})
        if isinstance(result, Response):
            return result
        if route.in_steps and route.method == "GET":
            result = await self._ledger.run(_with_items_encoded(result))
        return Response(status_code=204) if result is None else _JsonResponse(result, route.status)

    def _match(self, path: str) -> tuple[_Methods, dict[str, str]]:
        if path in self._fixed:
            return self._fixed[path], {}
        for pattern, methods in self._patterns.get(path.count("/"), ()):
            if found := pattern.match(path):
                return methods, found.groupdict()
        raise errors.NotFound(f"there is no route {path[:200]!a}")


def _with_items_encoded(answer: Any) -> Steps[Any]:
    lists: dict[str, list[msgspec.Raw]] = {}
    for name, items in msgspec.structs.asdict(answer).items():
        for item in items if isinstance(items, tuple | list) else ():
            lists.setdefault(name, []).append(msgspec.Raw(msgspec.json.encode(item)))
            yield
    return msgspec.structs.replace(answer, **lists)


def refusal(error: errors.Refused) -> Response:
    return _JsonResponse(error.body, refusal_status(error), refusal_headers(error))


class _JsonResponse(Response):
    """Starlette's own way with headers is slow for thousands of reports a second."""

    def __init__(self, body: object, status: int, headers: Mapping[str, str] | None = None) -> None:
        self.status_code, self.body, self.background = status, msgspec.json.encode(body), None
        self.raw_headers = [(b"content-length", b"%d" % len(self.body)), *_JSON_HEADERS]
        if request_id := _request_id.get():
            self.raw_headers.append((b"x-request-id", request_id.encode()))
        for name, value in headers.items() if headers else ():
            self.raw_headers.append((name.lower().encode(), value.encode("latin-1")))
