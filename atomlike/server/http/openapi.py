"""The OpenAPI schema of routes whose types are msgspec types, which FastAPI cannot describe by itself."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
from starlette.routing import compile_path

from atomlike.server.http.auth import OPEN_PATHS
from atomlike.server.http.errors import ErrorResponse
from atomlike.server.http.responses import EVENT_STREAM, JSON

_SECURITY_SCHEMES = {
    "bearer": {"type": "http", "scheme": "bearer"},
    "x-api-key": {"type": "apiKey", "in": "header", "name": "x-api-key"},
}


@dataclass(frozen=True)
class Operation:
    """A route's address and documentation. The types may be any that msgspec supports, including unions.

    The types only describe the route. Its handler parses the body and encodes the reply.

    The path may have parameters in Starlette's syntax, such as `{id}`, or `{id:path}` if the value can have
    slashes. The handler finds them in `request.path_params`.
    """

    method: str
    path: str
    summary: str
    request: Any = None  # The type of the JSON body, or None if the route takes no body.
    response: Any = Any  # The type of a successful reply that is not streamed.
    event: Any = None  # The type of each server-sent event's data, or None if the route never streams.
    media_type: str = JSON  # The media type of `response`.
    needs_key: bool = True  # If False, a caller without a valid key is let in, with "" as its name.
    # Any method but GET is taken to change the service's state, and is refused to another site's page.
    # A route that only computes an answer sets this instead.
    any_origin: bool = False


def add_operations(document: dict[str, Any], operations: Sequence[Operation], needs_key: bool) -> None:
    """Add `operations`, their types and the ways to send an API key to an OpenAPI document."""
    used = (each for op in operations for each in (op.request, op.response, op.event) if each is not None)
    types = [ErrorResponse, *used]
    schemas, components = msgspec.json.schema_components(types, ref_template="#/components/schemas/{name}")
    content_of = {each: {"schema": schema} for each, schema in zip(types, schemas, strict=True)}
    for operation in operations:
        _, path, parameters = compile_path(operation.path)
        methods = document.setdefault("paths", {}).setdefault(path, {})
        description = methods[operation.method.lower()] = _describe(operation, content_of)
        for name in parameters:
            parameter = {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
            description.setdefault("parameters", []).append(parameter)
    document.setdefault("components", {}).setdefault("schemas", {}).update(components)
    document["components"].setdefault("securitySchemes", {}).update(_SECURITY_SCHEMES)
    # The empty entry makes the key optional. A router without keys still forwards one to its workers.
    document["security"] = [{name: []} for name in _SECURITY_SCHEMES] + ([] if needs_key else [{}])


def _describe(operation: Operation, content_of: dict[Any, dict[str, Any]]) -> dict[str, Any]:
    success = {"description": "The reply", "content": {operation.media_type: content_of[operation.response]}}
    if operation.event is not None:
        # A stream that fails ends with an error event. msgspec cannot describe a union of untagged types.
        events = {
            "schema": {"anyOf": [content_of[each]["schema"] for each in (operation.event, ErrorResponse)]}
        }
        success = {
            "description": "The reply. With `stream`, it is server-sent events whose `data` has this schema.",
            "content": {JSON: content_of[operation.response], EVENT_STREAM: events},
        }
    failure = {"description": "An error", "content": {JSON: content_of[ErrorResponse]}}
    description: dict[str, Any] = {
        "operationId": re.sub(r"\W+", "_", operation.method.lower() + operation.path),
        "summary": operation.summary,
        "responses": {"200": success, "default": failure},
    }
    if operation.request is not None:
        description["requestBody"] = {"required": True, "content": {JSON: content_of[operation.request]}}
    if operation.path in OPEN_PATHS or not operation.needs_key:
        description["security"] = []
    return description
