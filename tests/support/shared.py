"""Third-party test data that lies beside the checkout, where it is present."""

import functools
import json
from pathlib import Path

import jsonschema
import pytest

_DATA = Path(__file__).parents[3] / "shared" / "data"


def shared_data(relative):
    if not (path := _DATA / relative).exists():
        pytest.skip(f"the third-party data {relative} is not beside the checkout")
    return path


@functools.cache
def _openai_schemas():
    return json.loads(shared_data("openai/schemas.json").read_text())


def validate_openai(document, name):
    schema = _openai_schemas() | {"$ref": f"#/$defs/{name}"}
    jsonschema.Draft202012Validator(schema).validate(document)
