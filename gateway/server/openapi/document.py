"""The OpenAPI 3.1 document of an application's routes."""

from __future__ import annotations

import inspect
from collections.abc import Iterable
from typing import Any

import orjson
from starlette.routing import BaseRoute, Route

from backends.contract.version import VERSION
from gateway.dialects.dialect import Credential, Dialects, ErrorShape
from gateway.http.described import JSON, DescribedRoute, Operation
from gateway.http.forms import FORM
from gateway.server.openapi.meanings import PARAMETERS
from gateway.server.openapi.schemas import component_schemas, reference

_ABOUT = (
    "An OpenAI-compatible API. A field that is null counts as absent. A known field that cannot be"
    " honoured gets a 400; hints and unknown fields are named in the reply header"
    " `X-Tidemill-Ignored`. If the server has API keys, send one as `Authorization: Bearer KEY`."
    " A model's reply has a `receipt`. Add that field to the same request, in any API, to get the"
    " same reply again, or a 409 that names what differs."
)


def describe(routes: Iterable[BaseRoute], dialects: Dialects) -> dict[str, Any]:
    """Return the OpenAPI document of these routes."""
    listed = [
        (route, route.operation if isinstance(route, DescribedRoute) else Operation())
        for route in routes
        if isinstance(route, Route) and route.include_in_schema
    ]
    paths: dict[str, Any] = {}
    for route, operation in listed:
        for method in sorted((route.methods or set()) - {"HEAD"}):
            described = _operation(route, operation, dialects)
            paths.setdefault(route.path_format, {})[method.lower()] = described
    bodies = component_schemas(operation.body for _, operation in listed if operation.body)
    errors = {dialect.errors.name: dialect.errors.schema for dialect in dialects.all}
    schemes = {dialect.credential.name: _scheme(dialect.credential) for dialect in dialects.all}
    tags = dict.fromkeys(operation.tag for _, operation in listed)
    document = {
        "openapi": "3.1.0",
        "info": {"title": "tidemill", "version": VERSION, "description": _ABOUT},
        "tags": [{"name": tag} for tag in tags],
        "security": _security(dialects.default.credential),
        "paths": paths,
        "components": {"securitySchemes": schemes, "schemas": bodies | errors},
    }
    # A copy with no shared parts, which YAML would write as aliases.
    plain: dict[str, Any] = orjson.loads(orjson.dumps(document))
    return plain


def _security(credential: Credential) -> list[dict[str, list[str]]]:
    """Allow a key or none: whether one is needed depends on how the server was started."""
    return [{}, {credential.name: []}]


def _scheme(credential: Credential) -> dict[str, str]:
    if credential.scheme:
        return {"type": "http", "scheme": credential.scheme.lower()}
    return {"type": "apiKey", "in": "header", "name": credential.header}


def _operation(route: Route, operation: Operation, dialects: Dialects) -> dict[str, Any]:
    text = operation.summary or inspect.getdoc(route.endpoint) or ""
    summary, _, details = text.partition("\n\n")
    dialect = dialects.at(route.path_format)
    has_own_key = dialect.credential != dialects.default.credential
    fields = {
        "operationId": route.name,
        "tags": [operation.tag],
        "summary": " ".join(summary.split()),
        "description": details,
        "parameters": [
            *(_parameter(name, in_path=True) for name in route.param_convertors),
            *(_parameter(name, in_path=False) for name in operation.parameters),
        ],
        "requestBody": _request_body(operation),
        "responses": _responses(operation, dialect.errors),
        "security": _security(dialect.credential) if has_own_key else None,
    }
    return {name: value for name, value in fields.items() if value}


def _parameter(name: str, *, in_path: bool) -> dict[str, Any]:
    place, meaning = PARAMETERS.get(name, ("query", ""))
    return {
        "name": name,
        "in": "path" if in_path else place,
        "required": in_path,
        "description": meaning,
        "schema": {"type": "string"},
    }


def _request_body(operation: Operation) -> dict[str, Any] | None:
    if operation.body is None:
        return None
    schema = {"$ref": reference(operation.body.__name__)}
    media_type = FORM if operation.is_form else JSON
    content: dict[str, Any] = {media_type: {"schema": schema, "example": operation.example}}
    if operation.upload:
        fields = {operation.upload: {"type": "string", "format": "binary"}}
        form = {"type": "object", "properties": fields, "required": [operation.upload]}
        content[FORM] = {"schema": form}
    return {"required": True, "content": content}


def _responses(operation: Operation, errors: ErrorShape) -> dict[str, Any]:
    error = {JSON: {"schema": {"$ref": reference(errors.name)}}}
    replies = {"200": operation.returns, **operation.other_replies}
    content: dict[str, Any] = {kind: {} for kind in operation.media_types}
    return {
        **{status: {"description": text, "content": content} for status, text in replies.items()},
        "default": {"description": errors.description, "content": error},
    }
