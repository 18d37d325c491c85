"""JSON Schemas of the request models."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue, models_json_schema
from pydantic_core import core_schema

from gateway.http.fields import WireModel
from gateway.server.openapi.meanings import MEANINGS
from gateway.server.openapi.part_meanings import OF_PARTS, UNDECLARED


def reference(name: str) -> str:
    return f"#/components/schemas/{name}"


class _WireSchema(GenerateJsonSchema):
    """Adds the meanings of fields, and lists the refused and ignored ones."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def model_schema(self, schema: core_schema.ModelSchema) -> JsonSchemaValue:
        described = super().model_schema(schema)
        model = schema["cls"]
        if model.__name__ in UNDECLARED:
            described["properties"] |= UNDECLARED[model.__name__]
        meanings = MEANINGS | OF_PARTS.get(model.__name__, {})
        for name, field in described.get("properties", {}).items():
            if name in meanings:
                field.setdefault("description", meanings[name])
        if issubclass(model, WireModel) and model.refused_unless:
            described["x-refused-fields"] = {
                name: list(idle) for name, idle in model.refused_unless.items()
            }
        if issubclass(model, WireModel) and model.reported_unless:
            described["x-ignored-fields"] = {
                name: list(idle) for name, idle in model.reported_unless.items()
            }
        return described


def component_schemas(models: Iterable[type[WireModel]]) -> dict[str, Any]:
    _, document = models_json_schema(
        [(model, "validation") for model in models],
        ref_template=reference("{model}"),
        schema_generator=_WireSchema,
    )
    return dict(document.get("$defs", {}))
