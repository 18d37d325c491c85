"""Third-party test data: real chat templates, tokenizer vectors and OpenAI's schemas."""

import functools
import json
import os
import sys
from pathlib import Path

import jsonschema
import pytest

# A copy beside the checkout, if there is one, and the one that `make test` fetches.
_FOLDERS = (Path(__file__).parents[3] / "shared" / "data", Path(sys.prefix) / "test-data")


def third_party_file(relative):
    """Return a file's path. If it is missing, skip the test, or fail it in CI."""
    for folder in _FOLDERS:
        if (folder / relative).exists():
            return folder / relative
    reason = f"{relative} is missing; `make test-data` fetches it"
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason)


@functools.cache
def _openai_schemas():
    return json.loads(third_party_file("openai/schemas.json").read_text())


def validate_openai(document, name):
    schema = _openai_schemas() | {"$ref": f"#/$defs/{name}"}
    jsonschema.Draft202012Validator(schema).validate(document)
