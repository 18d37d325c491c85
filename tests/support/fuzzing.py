"""Seeded requests from an OpenAPI document: mostly right, with wrong types and extreme sizes."""

import json
import random
from urllib.parse import quote

JSON = "application/json"
FORM = "multipart/form-data"
NUMBERS = (0, 1, -1, 2, 20, 21, 128, 129, 2**31, 2**63, 2**64 - 1, -(2**63), 0.5, 1e-300, 1e308)
TEXTS = (
    *("", "a", " ", "\0", "\n", "🌊水", "<|im_end|>", "{{ 1 }}", "-1", "5", "9" * 5000, "/", "%"),
    *("auto", "none", "text", "image_url", "user", "function", "object", "m", "[a-c]+", "(", "{}"),
    *('"\\ud800"', '{"a": "\\ud800"}', '{"a": NaN}', '{"enum": [1e999]}', "[" * 900 + "]" * 900),
    *('start: "a"', 'root ::= "a"', "data:image/png;base64,AAAA", "data:,", "AAAA"),
)
# The keys of objects that the document leaves open.
KEYS = (
    *("type", "text", "image_url", "url", "data", "detail", "role", "content", "name", "5", "-1"),
    *("max_new_tokens", "min_new_tokens", "temperature", "top_k", "n", "stop", "stop_token_ids"),
    *("logit_bias", "json_schema", "regex", "ebnf", "sampling_seed", "ignore_eos", "min_tokens"),
    *("properties", "required", "enum", "items", "$ref", "enable_thinking", "messages", ""),
)
TYPES = ("string", "integer", "number", "boolean", "null", "array", "object")


class Fuzzer:
    def __init__(self, document, seed, upload=b"RIFF"):
        self._schemas, self.draw = document["components"]["schemas"], random.Random(seed)
        self._upload = upload

    def request(self, path, method, operation):
        """Arguments for `httpx.Client.request`."""
        headers, query = {}, {}
        for parameter in operation.get("parameters", ()):
            text = quote(self.draw.choice([*TEXTS, "s1", "s1:0"]), safe=":") or "s1"
            if parameter["in"] == "path":
                path = path.replace(f"{{{parameter['name']}}}", text)
            elif self.draw.random() < 0.15:
                (headers if parameter["in"] == "header" else query)[parameter["name"]] = text
        arguments = {"method": method, "url": path, "headers": headers, "params": query}
        content = operation.get("requestBody", {}).get("content", {})
        if JSON in content:
            arguments["content"] = json.dumps(self._body(content[JSON]))
        elif FORM in content:
            arguments["files"] = self._form(content[FORM])
        return arguments

    def _form(self, described):
        """The upload, the example's fields and a few others."""
        body = self._body(described | {"example": described.get("example") or {}})
        parts = [] if "file" in body else [("file", ("upload", self._upload))]
        for name, value in body.items():
            for each in value[:200] if isinstance(value, list) else [value]:
                parts.append((name, (None, each if isinstance(each, str) else json.dumps(each))))
        return parts

    def _body(self, described):
        """Few changes to the example, so that most requests get past validation."""
        fields, body = self._resolved(described["schema"])["properties"], dict(described["example"])
        for name in self.draw.choices([*fields, *body, *body], k=self.draw.randint(1, 3)):
            body[name] = self._value(fields[name], 0)
        if "stream" in fields and self.draw.random() < 0.3:
            body["stream"] = True
        return body

    def _resolved(self, schema):
        return self._schemas[schema["$ref"].rpartition("/")[2]] if "$ref" in schema else schema

    def _value(self, schema, depth):
        draw = self.draw
        if draw.random() < 0.08:
            schema = {}
        schema = self._resolved(schema)
        if options := schema.get("anyOf") or schema.get("oneOf"):
            return self._value(draw.choice(options), depth)
        if "const" in schema or "enum" in schema:
            return draw.choice(schema.get("enum") or [schema["const"]])
        match schema.get("type") or draw.choice(TYPES if depth < 5 else TYPES[:5]):
            case "string":
                return draw.choice(TEXTS) * (draw.choice([1] * 30 + [50, 900]) if depth < 3 else 1)
            case "integer" | "number":
                return draw.choice([*NUMBERS, *[1, 2] * 6])
            case "boolean":
                return draw.random() < 0.5
            case "array":
                return self._array(schema.get("items", {}), depth)
            case "object":
                return self._object(schema, depth)
        return None

    def _array(self, schema, depth):
        items = [self._value(schema, depth + 1) for _ in range(self.draw.choice([0, 1, 1, 2, 3]))]
        if depth == 0 and self.draw.random() < 0.1:
            wanted = self.draw.choice([33, 129, 1025, 4097, 600_000])
            return items * min(wanted, 1 + 3_000_000 // len(json.dumps(items)))
        return items

    def _object(self, schema, depth):
        fields, required = schema.get("properties", {}), schema.get("required", ())
        names = [name for name in fields if name in required or self.draw.random() < 0.4]
        others = schema.get("additionalProperties")
        if not fields or self.draw.random() < 0.2:
            names += self.draw.sample(KEYS, self.draw.randint(0, 2))
        open_schema = others if isinstance(others, dict) else {}
        return {name: self._value(fields.get(name, open_schema), depth + 1) for name in names}


def random_schema(draw, depth=0):
    def inner():
        return random_schema(draw, depth + 1)

    number = draw.choice([0, 1, 3, 1000, 10**9, -1, 1e300, 0.001])
    leaves = [
        {"type": draw.choice(TYPES)},
        {"type": "string", "pattern": random_regex(draw)},
        {"type": "string", draw.choice(["minLength", "maxLength"]): number},
        {"type": "number", draw.choice(["minimum", "exclusiveMaximum", "multipleOf"]): number},
        {"enum": draw.sample([*TEXTS[:8], *NUMBERS], draw.randint(0, 3))},
        {"$ref": draw.choice(["#", "#/$defs/a", "#/none", "a"])},
        {"format": draw.choice(["date-time", "uuid", "tide"])},
        draw.random() < 0.5,
    ]
    if depth > 3 or draw.random() < 0.3:
        return draw.choice(leaves)
    return draw.choice(
        [
            lambda: {draw.choice(["anyOf", "allOf", "oneOf"]): [inner(), inner()]},
            lambda: {"items": inner(), draw.choice(["minItems", "maxItems"]): number},
            lambda: {"properties": {"a": inner(), "b": inner()}, "required": ["a"]},
            lambda: {"additionalProperties": inner(), "$defs": {"a": inner()}},
        ]
    )()


def random_regex(draw, depth=0):
    if depth > 3 or draw.random() < 0.3:
        return draw.choice(
            ["a", ".", "[^a]", r"\w", r"\p{L}", "水", "", r"\b", r"[^\s\S]", r"\x00"]
        )
    first, second = random_regex(draw, depth + 1), random_regex(draw, depth + 1)
    repeat = draw.choice(["*", "+", "?", "{3}", "{0,900}", "{99999}"])
    return draw.choice([first + second, f"({first}|{second})", f"({first}){repeat}"])


def random_grammar(draw):
    is_lark, names = draw.random() < 0.5, ["a", "b", "c"]

    def alternative():
        terminal = f"/{random_regex(draw, 2)}/" if is_lark else "[a-z]"
        atoms = draw.choices([*names, '"x"', '""', terminal], k=draw.randint(1, 3))
        return " ".join(atom + draw.choice(["", "", "", "*", "?", "{2,500}"]) for atom in atoms)

    first, sign = ("start", ":") if is_lark else ("root", " ::=")
    return "\n".join(f"{name}{sign} {alternative()} | {alternative()}" for name in [first, *names])
