"""The request fields for structured output, under the names that each server gives them."""

from __future__ import annotations

from typing import Any, Literal

from pydantic import Field

from backends.contract.errors import RequestError
from backends.contract.request import Constraint
from gateway.http.fields import WireModel

_KIND_OF_FIELD = {
    "guided_json": "json",
    "json_schema": "json",
    "guided_regex": "regex",
    "regex": "regex",
    "guided_choice": "choice",
    "guided_grammar": "grammar",
    "grammar": "grammar",
    "ebnf": "grammar",
}
_ANY_OBJECT = Constraint("json", {"type": "object"}, "response_format")


class JsonSchema(WireModel):
    # The model is not shown the schema.
    reported_unless = {"description": ("",)}

    name: str | None = None
    description: str | None = None
    schema_: dict[str, Any] = Field(alias="schema")
    strict: bool | None = None


class ResponseFormat(WireModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None
    # Where llama.cpp takes it.
    schema_: dict[str, Any] | None = Field(None, alias="schema")

    def constraints(self) -> list[Constraint]:
        if self.type == "text":
            return []
        schemas = [self.json_schema.schema_] if self.json_schema else []
        if self.schema_ is not None and self.schema_ not in schemas:
            schemas.append(self.schema_)
        if schemas:
            return [Constraint("json", schema, "response_format") for schema in schemas]
        if self.type == "json_schema":
            raise RequestError("response_format lacks its json_schema", param="response_format")
        return [_ANY_OBJECT]

    def unknown_fields(self) -> list[str]:
        names = list(super().unknown_fields())
        # Beside the type "text", a schema has no effect.
        if self.type == "text" and self.json_schema:
            names.append("json_schema")
        if self.type == "text" and self.schema_:
            names.append("schema")
        return names


class StructuredOutputs(WireModel):
    refused_unless = {
        "structural_tag": (),
        "whitespace_pattern": (),
        "disable_additional_properties": (False,),
        "disable_any_whitespace": (True, False),
    }

    json_: dict[str, Any] | str | None = Field(None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: list[str] | None = Field(None, min_length=1)
    grammar: str | None = None

    def constraints(self) -> list[Constraint]:
        schema = {"type": "object"} if self.json_object and self.json_ is None else self.json_
        given = {
            "json": schema,
            "regex": self.regex,
            "choice": self.choice,
            "grammar": self.grammar,
        }
        constraints = Constraint.all_in(given, "structured_outputs")
        if not constraints:
            message = "structured_outputs needs one of json, json_object, regex, choice and grammar"
            raise RequestError(message, param="structured_outputs")
        return constraints


class ConstraintFields(WireModel):
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: dict[str, Any] | str | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = Field(None, min_length=1)
    guided_grammar: str | None = None
    json_schema: dict[str, Any] | str | None = None
    regex: str | None = None
    grammar: str | None = None
    ebnf: str | None = None

    def constraint(self) -> Constraint | None:
        """Return the one constraint that these fields ask for, if any."""
        constraints = []
        if self.response_format:
            constraints += self.response_format.constraints()
        if self.structured_outputs:
            constraints += self.structured_outputs.constraints()
        for name, kind in _KIND_OF_FIELD.items():
            value = getattr(self, name)
            if value != "":
                constraints += Constraint.all_in({kind: value}, name)
        # Asking for an object adds nothing to a schema that comes beside it.
        if (
            len(constraints) == 2
            and constraints[0] == _ANY_OBJECT
            and constraints[1].kind == "json"
        ):
            return constraints[1]
        return Constraint.only(constraints)
