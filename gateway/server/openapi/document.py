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
from gateway.server.openapi.meanings import PARAMETERS
from gateway.server.openapi.schemas import component_schemas, reference

_ABOUT = (
    "An OpenAI-compatible API. A field that is null counts as absent. A known field that cannot be"
    " honoured gets a 400; hints and unknown fields are named in the reply header"
    " `X-Tidemill-Ignored`. If the server has API keys, send one as `Authorization: Bearer KEY`."
)


def describe(routes: Iterable[BaseRoute], dialects: Dialects) -> dict[str, Any]:
    listed = [
        (route, route.operation if isinstance(route, DescribedRoute) else Operation())
        for route in routes
        if isinstance(route, Route) and route.include_in_schema
    ]
    paths: dict[str, Any] = {}
    for route, known in listed:
        for method in sorted((route.methods or set()) - {"HEAD"}):
            described = _operation(route, known, dialects)
            paths.setdefault(route.path_format, {})[method.lower()] = described
    bodies = component_schemas(known.body for _, known in listed if known.body)
    document = {
        "openapi": "3.1.0",
        "info": {"title": "tidemill", "version": VERSION, "description": _ABOUT},
        "tags": [{"name": tag} for tag in dict.fromkeys(known.tag for _, known in listed)],
        "security": _security(dialects.default.credential),
        "paths": paths,
        "components": {
            "securitySchemes": {
                each.credential.name: _scheme(each.credential) for each in dialects.all
            },
            "schemas": bodies | {each.errors.name: each.errors.schema for each in dialects.all},
        },
    }
    # A copy with no shared parts, which YAML would write as aliases.
    plain: dict[str, Any] = orjson.loads(orjson.dumps(document))
    return plain


def _security(credential: Credential) -> list[dict[str, list[str]]]:
    """Either: whether a key is needed depends on how the server was started."""
    return [{}, {credential.name: []}]


def _scheme(credential: Credential) -> dict[str, str]:
    if credential.scheme:
        return {"type": "http", "scheme": credential.scheme.lower()}
    return {"type": "apiKey", "in": "header", "name": credential.header}


def _operation(route: Route, known: Operation, dialects: Dialects) -> dict[str, Any]:
    summary, _, details = (known.summary or inspect.getdoc(route.endpoint) or "").partition("\n\n")
    dialect = dialects.at(route.path_format)
    has_own_key = dialect.credential != dialects.default.credential
    operation = {
        "operationId": route.name,
        "tags": [known.tag],
        "summary": " ".join(summary.split()),
        "description": details,
        "parameters": [
            *(_parameter(name, in_path=True) for name in route.param_convertors),
            *(_parameter(name, in_path=False) for name in known.parameters),
        ],
        "requestBody": _request_body(known),
        "responses": _responses(known, dialect.errors),
        "security": _security(dialect.credential) if has_own_key else None,
    }
    return {name: value for name, value in operation.items() if value}


def _parameter(name: str, *, in_path: bool) -> dict[str, Any]:
    place, meaning = PARAMETERS.get(name, ("query", ""))
    return {
        "name": name,
        "in": "path" if in_path else place,
        "required": in_path,
        "description": meaning,
        "schema": {"type": "string"},
    }


def _request_body(known: Operation) -> dict[str, Any] | None:
    if known.body is None:
        return None
    schema = {"$ref": reference(known.body.__name__)}
    content: dict[str, Any] = {JSON: {"schema": schema, "example": known.example}}
    if known.upload:
        fields = {known.upload: {"type": "string", "format": "binary"}}
        form = {"type": "object", "properties": fields, "required": [known.upload]}
        content["multipart/form-data"] = {"schema": form}
    return {"required": True, "content": content}


def _responses(known: Operation, errors: ErrorShape) -> dict[str, Any]:
    error = {JSON: {"schema": {"$ref": reference(errors.name)}}}
    replies = {"200": known.returns, **known.other_replies}
    content: dict[str, Any] = {kind: {} for kind in known.media_types}
    return {
        **{status: {"description": text, "content": content} for status, text in replies.items()},
        "default": {"description": errors.description, "content": error},
    }
