"""Keep-alives that reach a client's own code, and change nothing that it assembles."""

import json

import ollama
import pytest

from tests.support.dialects import named_events
from tests.support.server import CHAT, TEXT
from tests.support.third_party import validate_openai

WORDS = "ebb and flood"
SAID = f"{WORDS} "
ASK = [{"role": "user", "content": WORDS}]
CONFIG = """
[server]
ping_seconds = 0.02

[[backends]]
kind = "parrot"
model = "slow"
pause = 0.3

[[backends]]
kind = "parrot"
model = "pair"
pause = 0.5

[[backends]]
kind = "parrot"
model = "pair"
pause = 0.5
"""


@pytest.fixture(scope="module")
def slow(in_process):
    with in_process(CONFIG) as running:
        yield running


def test_responses_repeat_in_progress_with_the_output_so_far(slow):
    with slow.client.responses.stream(model="slow", input=WORDS) as stream:
        events = list(stream)
        assert stream.get_final_response().output_text == SAID
    assert [each.sequence_number for each in events] == list(range(len(events)))
    assert [each.type for each in events[1:4]] == ["response.in_progress"] * 3
    so_far = ""
    shown = set()
    for event in events:
        if event.type == "response.output_text.delta":
            so_far += event.delta
        elif event.type == "response.in_progress":
            assert event.response.output_text == so_far
            shown.add(so_far)
    assert shown >= {"", "ebb ", "ebb and "}


def test_a_resumable_stream_has_the_same_pings_and_keeps_none(slow):
    live = named_events(slow.send("/v1/responses", {"X-Session-Id": "s"}, input=WORDS, stream=True))
    kept = named_events(slow.http.get("/v1/streams/s"))
    assert [each["sequence_number"] for each in kept] == list(range(len(kept)))
    pings = [each for each in live[2:] if each["type"] == "response.in_progress"]
    assert any(each["response"]["output"] for each in pings)
    assert live[:2] + [each for each in live[2:] if each not in pings] == kept


def test_chat_sends_chunks_with_an_empty_delta(slow):
    chunks = slow.stream(CHAT, messages=ASK)
    assert [each["choices"][0]["delta"] for each in chunks[:2]] == [{}, {}]
    validate_openai(chunks[0], "CreateChatCompletionStreamResponse")
    assert chunks[-1]["choices"][0]["finish_reason"] == "stop"
    with slow.client.chat.completions.stream(model="slow", messages=ASK) as stream:
        message = stream.get_final_completion().choices[0].message
    assert (message.role, message.content) == ("assistant", SAID)


def test_a_model_with_several_backends_pings_before_its_first_token(slow):
    deltas = [each["choices"][0]["delta"] for each in slow.stream(CHAT, model="pair", messages=ASK)]
    assert (deltas[0], "".join(each.get("content", "") for each in deltas)) == ({}, SAID)


def test_completions_send_chunks_with_no_text(slow):
    pieces = [each["choices"][0]["text"] for each in slow.stream(TEXT, prompt=WORDS)]
    assert (pieces[:2], "".join(pieces)) == (["", ""], SAID)


def test_messages_send_anthropics_ping(slow):
    events = named_events(slow.send("/v1/messages", messages=ASK, max_tokens=9, stream=True))
    assert [each["type"] for each in events[:2]] == ["ping", "ping"]


def test_ollama_sends_lines_with_no_text(slow):
    with ollama.Client(slow.url) as client:
        chat = [each.message.content for each in client.chat("slow", ASK, stream=True)]
        generate = [each.response for each in client.generate("slow", WORDS, stream=True)]
    for pieces in (chat, generate):
        assert (pieces[:2], "".join(pieces)) == (["", ""], SAID)
    lines = slow.send("/api/chat", messages=ASK).text.splitlines()
    assert [json.loads(line)["done"] for line in lines].index(True) == len(lines) - 1
