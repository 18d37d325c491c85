"""Whatever a client sends, the fault is never the server's."""

import json
import random
from collections import Counter

import pytest

from tests.support.fuzzing import JSON, Fuzzer, random_grammar, random_regex, random_schema
from tests.support.hostile import constrained
from tests.support.server import ASK, CHAT, TEXT

OTHER_APIS = "/v1/responses", "/v1/messages", "/api/chat", "/v1/embeddings", "/v1/rerank"
FAULTS = {"server_error", "api_error"}


@pytest.fixture(scope="module")
def target(tiny_server):
    """Its replies are short."""
    server = tiny_server("capped")
    server.complete(max_tokens=1)
    yield server
    server.post("/api/generate", keep_alive=-1, stream=False)


def assert_no_fault(response, sent):
    is_stream = "event-stream" in response.headers.get("content-type", "")
    lines = response.text.split("\n") if is_stream else []
    events = [json.loads(line[6:]) for line in lines if line.startswith("data: {")]
    errors = [each.get("response", each).get("error") or {} for each in events]
    faults = [each for each in errors if {each.get("type"), each.get("code")} & FAULTS]
    assert (response.status_code < 500, faults) == (True, []), f"{response.text:.300} {sent!s:.900}"


@pytest.mark.parametrize("rounds", [60, pytest.param(1500, marks=pytest.mark.slow)])
def test_no_request_of_any_route_gets_a_5xx(target, retriever, rounds):
    document, statuses = target.http.get("/openapi.json").json(), Counter()
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            is_generating = operation["tags"] != ["Retrieval"]
            server = target if is_generating else retriever(None)
            body = operation.get("requestBody")
            if body and (fields := body["content"].get(JSON)):
                name = fields["schema"]["$ref"].rpartition("/")[2]
                if (
                    is_generating
                    and "model" in document["components"]["schemas"][name]["properties"]
                ):
                    fields["example"]["model"] = "capped"
            fuzzer = Fuzzer(document, f"{rounds} {path}")
            for _ in range(rounds if body and "ocr" not in path else rounds // 6):
                response = server.http.request(**(sent := fuzzer.request(path, method, operation)))
                assert_no_fault(response, sent)
                statuses[path, response.status_code] += 1
    for path in (CHAT, TEXT, "/generate", "/tokenize", *OTHER_APIS):
        assert min(statuses[path, 200], statuses[path, 400]) > rounds / 10, statuses
    assert "Traceback" not in target.log + retriever(None).log


@pytest.mark.parametrize("rounds", [10, pytest.param(250, marks=pytest.mark.slow)])
def test_no_schema_or_grammar_gets_a_5xx(target, rounds):
    draw, statuses = random.Random(rounds), Counter()
    for _ in range(rounds):
        schema = {"allOf": [random_schema(draw)], "$defs": {"a": random_schema(draw, 2)}}
        function = {"name": "tide", "parameters": {"properties": {"a": schema}}, "strict": True}
        tools = {"tools": [{"type": "function", "function": function}], "tool_choice": "required"}
        for path, body in [
            (TEXT, constrained(json=schema)),
            (TEXT, constrained(regex=random_regex(draw))),
            (TEXT, constrained(grammar=random_grammar(draw))),
            (CHAT, {"messages": ASK, "seed": 1} | tools),
        ]:
            body |= {"max_tokens": 16, "stream": draw.random() < 0.5}
            assert_no_fault(response := target.send(path, **body), body)
            statuses[response.status_code] += 1
    assert min(statuses[200], statuses[400]) > rounds / 4, statuses
    assert "Traceback" not in target.log
