"""Fetches OpenAI's API description (MIT) and saves its schemas as JSON Schema.

python -m tests.support.fetch_openai_schemas OUT.json
"""

import hashlib
import json
import sys
from pathlib import Path
from urllib.request import urlopen

COMMIT = "f85dbe223d40e1a31cba812ab2d755c7e98a92a3"
URL = f"https://raw.githubusercontent.com/openai/openai-openapi/{COMMIT}/openapi.json"
SHA256 = "bbfd19abcde0e7412da99378deb2a959ccdd3a812f97c9e35901921e8e973f9a"


def to_json_schema(node):
    """Rewrite references, and OpenAPI's `nullable`, which JSON Schema lacks."""
    if isinstance(node, list):
        return [to_json_schema(item) for item in node]
    if not isinstance(node, dict):
        return node
    schema = {key: to_json_schema(value) for key, value in node.items()}
    if isinstance(schema.get("$ref"), str):
        schema["$ref"] = schema["$ref"].replace("#/components/schemas/", "#/$defs/")
    if schema.get("nullable") is True:
        del schema["nullable"]
        return {"anyOf": [schema, {"type": "null"}]}
    return schema


def main(out, url=URL):
    try:
        with urlopen(url, timeout=30) as response:
            content = response.read()
    except OSError as error:
        sys.exit(f"cannot fetch {url}: {error}")
    if hashlib.sha256(content).hexdigest() != SHA256:
        sys.exit(f"{url} does not have the expected checksum")
    schemas = json.loads(content)["components"]["schemas"]
    out.parent.mkdir(parents=True, exist_ok=True)
    out.write_text(json.dumps({"$defs": to_json_schema(schemas)}))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
