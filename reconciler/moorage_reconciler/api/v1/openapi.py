"""The OpenAPI document, made from the types that the routes themselves decode and encode."""

import inspect
import re
from collections.abc import Callable, Sequence
from importlib.metadata import version
from typing import Any

import msgspec

from moorage_common.wire.base import ErrorBody
from moorage_common.wire.instances import IDEMPOTENCY_KEY, NewInstance
from moorage_reconciler.api.v1.access import anyone
from moorage_reconciler.api.v1.routing import PREFIX, Endpoint, route

Json = dict[str, Any]

_NOTHING = type(None)
_REFERENCE = "#/components/schemas/{name}"
_IDEMPOTENCY_KEY = {
    "name": IDEMPOTENCY_KEY,
    "in": "header",
    "required": False,
    "description": "A retry with the same key gives the same instance.",
    "schema": {"type": "string", "pattern": "^[ -~]{1,255}$"},
}


class OpenApiRoutes:
    def __init__(self, endpoints: Callable[[], Sequence[Endpoint]]) -> None:
        self._endpoints = endpoints
        self._document: Json | None = None

    @route("GET", "/openapi.json", access=anyone)
    async def openapi(self) -> dict[str, Any]:
        """This document."""
        self._document = self._document or document_of(self._endpoints())
        return self._document


def document_of(endpoints: Sequence[Endpoint]) -> Json:
    kinds: list[Any] = [ErrorBody]
    for each in endpoints:
        kinds += [each.answer, *(each.parameters.get(part, _NOTHING) for part in ("body", "query"))]
    found, components = msgspec.json.schema_components(kinds, ref_template=_REFERENCE)
    schemas = dict(zip(kinds, found, strict=True))
    paths: dict[str, Json] = {}
    for each in endpoints:
        path = PREFIX + re.sub(r":\w+}", "}", each.declared.path)
        operation = _operation(each, path, schemas, components)
        paths.setdefault(path, {})[each.declared.method.lower()] = operation
    return {
        "openapi": "3.1.0",
        "info": {"title": "Moorage", "version": version("moorage")},
        "security": [{"token": []}],
        "paths": paths,
        "components": {
            "schemas": components,
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
    }


def _operation(endpoint: Endpoint, path: str, schemas: dict[Any, Json], components: Json) -> Json:
    refusal = _content("Refused; `code` says why.", schemas[ErrorBody])
    responses: Json = {"4XX": refusal, "503": refusal}
    if endpoint.answer is _NOTHING:
        responses["204"] = {"description": "Done."}
    else:
        responses[str(endpoint.declared.status)] = _content("Done.", schemas[endpoint.answer])
        if _NOTHING in getattr(endpoint.answer, "__args__", ()):
            responses["204"] = {"description": "Done."}
    text = {"type": "string", "minLength": 1}
    parameters = [
        {"name": name, "in": "path", "required": True, "schema": text}
        for name in re.findall(r"{(\w+)}", path)
    ]
    if query := endpoint.parameters.get("query"):
        fields = components[schemas[query]["$ref"].rpartition("/")[2]]
        parameters += [
            {"name": name, "in": "query", "required": name in fields["required"], "schema": schema}
            for name, schema in fields["properties"].items()
        ]
    if endpoint.parameters.get("body") is NewInstance:
        parameters.append(_IDEMPOTENCY_KEY)
    name = endpoint.handler.__qualname__.replace("Routes.", ".")
    operation = {"operationId": name, "parameters": parameters, "responses": responses}
    if description := inspect.getdoc(endpoint.handler):
        operation["description"] = description
    if body := endpoint.parameters.get("body"):
        operation["requestBody"] = _content("", schemas[body]) | {"required": True}
    return operation


def _content(description: str, schema: Json) -> Json:
    return {"description": description, "content": {"application/json": {"schema": schema}}}
