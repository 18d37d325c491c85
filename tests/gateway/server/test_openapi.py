import jsonschema
import openapi_spec_validator
import pytest
import yaml
from starlette.routing import Route

from gateway.config.loading import load_config
from gateway.dialects.openai.chat import ChatBody
from gateway.server.gateway import Gateway
from gateway.server.openapi.document import describe
from gateway.server.openapi.meanings import MEANINGS
from tests.support.models import SMOL
from tests.support.server import ASK, CHAT

PAGES = {"/", "/docs", "/static/{name}", "/openapi.json", "/openapi.yaml"}
APP = Gateway(load_config({"model": SMOL}, {})).app
REFUSING = {f"/api/{each}" for each in ("push", "create", "copy", "delete", "blobs/{digest}")}
# What their examples need, and the test server lacks.
NEEDING_MORE = {
    "/infill": "fill-in-the-middle",
    "/api/pull": "--allow-pull",
    "/v1/batches": "no file has the id",
}
ROUTES = [each for each in APP.routes if each.path_format not in PAGES | REFUSING]
OPERATIONS = {each.path_format: each.operation for each in ROUTES}
# Where a path also lists, the operation that has a body.
OPERATIONS |= {each.path_format: each.operation for each in ROUTES if each.operation.body}


@pytest.fixture(scope="module")
def spec(quick):
    return quick.http.get("/openapi.json").json()


def is_valid(spec, name, document):
    schema = {"components": spec["components"], "$ref": f"#/components/schemas/{name}"}
    return jsonschema.Draft202012Validator(schema).is_valid(document)


def test_it_is_valid_openapi_in_both_formats(quick, spec):
    openapi_spec_validator.validate(spec)
    assert yaml.safe_load(quick.http.get("/openapi.yaml").text) == spec


def test_every_api_route_is_described(spec):
    assert spec["paths"].keys() == OPERATIONS.keys()
    for route in ROUTES:
        for method in route.methods - {"HEAD"}:
            operation = spec["paths"][route.path_format][method.lower()]
            assert operation["summary"], f"{route.name} needs a docstring"
            assert all(each["description"] for each in operation.get("parameters", ()))
            assert ("requestBody" in operation) == (method == "POST" and not route.param_convertors)


def test_a_new_route_describes_itself():
    async def ebb(request):
        """Let the water out.

        Slowly."""

    operation = describe([Route("/gates/{gate:int}", ebb, methods=["PUT"])], APP.state.dialects)[
        "paths"
    ]
    [described] = operation["/gates/{gate}"].values()
    assert (described["summary"], described["description"]) == ("Let the water out.", "Slowly.")
    assert [(each["name"], each["in"]) for each in described["parameters"]] == [("gate", "path")]


def test_schemas_follow_the_request_models(spec):
    schemas = spec["components"]["schemas"]
    assert schemas["ChatBody"]["properties"].keys() == ChatBody.model_fields.keys()
    assert schemas["ChatBody"]["x-refused-fields"].keys() == ChatBody.refused_unless.keys()
    fields = {name for schema in schemas.values() for name in schema.get("properties", ())}
    assert MEANINGS.keys() <= fields


@pytest.mark.parametrize(
    "path", [path for path, known in OPERATIONS.items() if known.body and not known.is_form]
)
def test_the_examples_work(server, retriever, spec, path):
    example = spec["paths"][path]["post"]["requestBody"]["content"]["application/json"]["example"]
    assert is_valid(spec, OPERATIONS[path].body.__name__, example)
    asked = retriever(None) if OPERATIONS[path].tag == "Retrieval" else server
    if path in NEEDING_MORE:
        assert NEEDING_MORE[path] in asked.send(path, **example).text
    else:
        asked.post(path, **example)


@pytest.mark.parametrize(
    "body", [{}, {"messages": []}, {"messages": ASK, "n": "1"}, {"messages": [{"role": "king"}]}]
)
def test_what_the_schema_rejects_the_server_refuses(server, spec, body):
    assert not is_valid(spec, "ChatBody", body)
    assert is_valid(spec, "Error", {"error": server.refusal(CHAT, **body)})


def test_every_field_is_described_and_so_is_sending_a_picture(spec):
    schemas = spec["components"]["schemas"]
    bare = [
        f"{name}.{field}"
        for name, schema in schemas.items()
        for field, described in schema.get("properties", {}).items()
        if not described.get("description") and not name.endswith("Error")
    ]
    assert bare == []
    assert '"image_url"' in schemas["ChatBody"]["properties"]["messages"]["description"]
