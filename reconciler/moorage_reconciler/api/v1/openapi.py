"""The OpenAPI document, made from the types that the routes themselves decode and encode."""

import inspect
import re
from collections.abc import Callable, Sequence
from importlib.metadata import version
from typing import Any, get_args

import msgspec

from moorage_common.wire.base import ErrorBody
from moorage_common.wire.instances import IDEMPOTENCY_KEY
from moorage_reconciler.api.v1.downloads import MEDIA_TYPE, Download
from moorage_reconciler.api.v1.routing import (
    PREFIX,
    Operation,
    Routes,
    anyone,
    get,
)

_JsonObject = dict[str, Any]

_NOTHING = type(None)
_REFERENCE = "#/components/schemas/{name}"
_IDEMPOTENCY_KEY = {
    "name": IDEMPOTENCY_KEY,
    "in": "header",
    "required": False,
    "description": "A retry with the same key does nothing a second time.",
    "schema": {"type": "string", "pattern": "^[ -~]{1,255}$"},
}


class OpenApiRoutes(Routes):
    operations: Callable[[], Sequence[Operation]]
    document: _JsonObject | None = None

    @get("/openapi.json", anyone)
    async def openapi(self) -> dict[str, Any]:
        """This document."""
        self.document = self.document or document_of(self.operations())
        return self.document


def document_of(operations: Sequence[Operation]) -> _JsonObject:
    kinds: list[Any] = [ErrorBody]
    for each in operations:
        kinds += [each.answer, *(each.parameters.get(part, _NOTHING) for part in ("body", "query"))]
    kinds = [each for each in kinds if each is not Download]
    found, components = msgspec.json.schema_components(kinds, ref_template=_REFERENCE)
    schemas = dict(zip(kinds, found, strict=True))
    paths: dict[str, _JsonObject] = {}
    for each in operations:
        path = PREFIX + each.route.path
        described = _describe(each, path, schemas, components)
        paths.setdefault(path, {})[each.route.method.lower()] = described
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


def _describe(
    operation: Operation, path: str, schemas: dict[Any, _JsonObject], components: _JsonObject
) -> _JsonObject:
    refusal = _content("Refused; `code` says why.", schemas[ErrorBody])
    responses: _JsonObject = {"4XX": refusal, "503": refusal}
    if operation.answer is Download:
        responses["200"] = {"description": "Its bytes.", "content": {MEDIA_TYPE: {}}}
    elif operation.answer is not _NOTHING:
        responses[str(operation.route.status)] = _content("Done.", schemas[operation.answer])
    if _NOTHING in (operation.answer, *get_args(operation.answer)):
        responses["204"] = {"description": "Done."}
    text = {"type": "string", "minLength": 1}
    parameters = [
        {"name": name, "in": "path", "required": True, "schema": text}
        for name in re.findall(r"{(\w+)}", path)
    ]
    if query := operation.parameters.get("query"):
        fields = components[schemas[query]["$ref"].rpartition("/")[2]]
        parameters += [
            {"name": name, "in": "query", "required": name in fields["required"], "schema": schema}
            for name, schema in fields["properties"].items()
        ]
    if "headers" in operation.parameters:
        parameters.append(_IDEMPOTENCY_KEY)
    name = operation.handler.__qualname__.replace("Routes.", ".")
    described = {"operationId": name, "parameters": parameters, "responses": responses}
    if description := inspect.getdoc(operation.handler):
        described["description"] = description
    if body := operation.parameters.get("body"):
        # No body is read as an empty object.
        needed = components.get(schemas[body].get("$ref", "").rpartition("/")[2], {}).get(
            "required"
        )
        described["requestBody"] = _content("", schemas[body]) | {"required": needed != []}
    return described


def _content(description: str, schema: _JsonObject) -> _JsonObject:
    return {"description": description, "content": {"application/json": {"schema": schema}}}
