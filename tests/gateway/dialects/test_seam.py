"""A new dialect needs no change to access, errors, streams or the OpenAPI document."""

import json
from unittest import mock

import openapi_spec_validator
import pytest

from gateway.dialects.served import served_dialects
from tests.support import toy_dialect
from tests.support.server import TEXT

SAY, KEY, BEARER = "/toy/say", {"x-toy-key": "k"}, {"authorization": "Bearer k"}


@pytest.fixture(scope="module")
def start(in_process):
    def with_settings(settings=""):
        backend = '[[backends]]\nkind = "parrot"\nmodel = "polly"'
        return in_process(f'[server]\napi_key = ["k"]\n{settings}\n{backend}')

    dialects = [*served_dialects(), toy_dialect.DIALECT]
    with mock.patch("gateway.server.gateway.served_dialects", return_value=dialects):
        yield with_settings


@pytest.fixture(scope="module")
def toy(start):
    with start() as running:
        yield running


def lines(response):
    assert response.headers["content-type"].startswith("application/x-ndjson")
    return [json.loads(line) for line in response.text.splitlines()]


def test_each_dialect_has_its_own_credential(toy):
    assert toy.post(SAY, KEY, words="low tide") == {"said": "low tide "}
    assert toy.http.get("/toy/greet/you", headers=KEY).json() == {"hello": "you"}
    refusal = toy.send(SAY, BEARER, words="a")
    assert (refusal.status_code, "www-authenticate" in refusal.headers) == (401, False)
    assert refusal.json()["oops"].endswith("X-Toy-Key: KEY")
    assert toy.refusal(TEXT, 401, KEY, prompt="a")["code"] == "invalid_api_key"


def test_every_kind_of_error_has_the_dialects_shape(toy):
    for status, response in [
        (400, toy.send(SAY, KEY, words=1)),
        (401, toy.http.get("/toy/greet/you")),
        (405, toy.http.get(SAY, headers=KEY)),
        (500, toy.send(SAY, KEY, words="crash")),
    ]:
        assert (response.status_code, list(response.json())) == (status, ["oops"])
    *said, last = lines(toy.send(SAY, KEY, words="a crash", flowing=True))
    assert (said, list(last)) == ([{"said": "a "}], ["oops"])


def test_a_stream_without_an_end_mark_is_stored_as_finished(start, tmp_path):
    session = KEY | {"x-session-id": "s"}
    settings = f'session_db = "{tmp_path / "streams.db"}"'
    with start(settings) as first:
        events = lines(first.send(SAY, session, words="a b", flowing=True))
    assert [(each["id"], each["said"]) for each in events[:2]] == [("s:0", "a "), ("s:1", "b ")]
    with start(settings) as second:
        replay = second.http.get("/v1/streams/s?last_event_id=0", headers=BEARER)
    assert lines(replay) == events[1:]


def test_the_document_describes_it(toy):
    document = toy.http.get("/openapi.json", headers=BEARER).json()
    openapi_spec_validator.validate(document)
    operation = document["paths"][SAY]["post"]
    assert operation["security"] == [{}, {"toyKey": []}]
    assert "application/x-ndjson" in operation["responses"]["200"]["content"]
    assert json.dumps(operation["responses"]["default"]).count("schemas/Oops") == 1
    assert document["components"]["securitySchemes"]["toyKey"]["name"] == "X-Toy-Key"
