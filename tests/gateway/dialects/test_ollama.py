import json

import ollama
import pytest

from gateway.dialects.ollama.messages import OllamaMessage, messages_of
from tests.support.dialects import (
    POSITIONS,
    QUESTION,
    ROUND_TRIP,
    SCHEMA,
    SYSTEM,
    by_chat,
    ignored,
)
from tests.support.models import QUICK
from tests.support.server import ASK, STORY, wait_until

BRIEF = {"temperature": 0, "num_predict": 12}
TURNS = [{"role": "system", "content": SYSTEM}, *ASK]
BELL = {"type": "function", "function": {"name": "ring"}}


@pytest.fixture(scope="module")
def client(quick):
    with ollama.Client(quick.url) as opened:
        yield opened


def test_it_says_what_chat_says(quick, client):
    text, length = by_chat(quick)
    *pieces, last = client.chat(f"{QUICK}:latest", TURNS, options=BRIEF, stream=True)
    assert ("".join(each.message.content for each in pieces), len(pieces)) == (text, 12)
    assert (last.done_reason, last.prompt_eval_count, last.eval_count) == ("length", length, 12)
    assert last.total_duration >= last.prompt_eval_duration + last.eval_duration
    assert client.chat(QUICK, TURNS, options=BRIEF).message.content == text
    generated = client.generate(QUICK, QUESTION, system=SYSTEM, options=BRIEF, logprobs=True)
    assert generated.response == "".join(each.token for each in generated.logprobs) == text
    raw = client.generate(QUICK, STORY, raw=True, options=BRIEF, stream=True)
    assert "".join(each.response for each in raw) == quick.complete(max_tokens=12)["text"]


def test_a_format_is_enforced(client):
    reply = client.chat(QUICK, ASK, format=SCHEMA, options={"num_predict": 32000})
    assert (json.loads(reply.message.content) in POSITIONS, reply.done_reason) == (True, "stop")


def test_a_result_without_an_id_makes_the_same_prompt(quick, client):
    call = {"function": {"name": "set_sluice", "arguments": POSITIONS[0]}}
    turns = [
        *ASK,
        {"role": "assistant", "content": "One moment.", "tool_calls": [call]},
        {"role": "tool", "content": "It is open."},
    ]
    reply = client.chat(QUICK, turns, tools=[BELL], options=BRIEF)
    assert reply.prompt_eval_count == by_chat(quick, ROUND_TRIP, tools=[BELL])[1]


def test_results_find_their_calls_by_id_by_name_or_in_order():
    calls = [{"function": {"name": name}} for name in "aba"] + [
        {"id": "x", "function": {"name": "c"}}
    ]
    results = [{"tool_name": "b"}, {"tool_call_id": "x"}, {}, {"tool_name": "a"}, {}]
    turns = [
        {"role": "Assistant", "tool_calls": calls},
        *({"role": "tool"} | each for each in results),
    ]
    _, *answers = messages_of([OllamaMessage(**each) for each in turns])
    assert [each["tool_call_id"] for each in answers] == [
        "call_0_1",
        "x",
        "call_0_0",
        "call_0_2",
        "call_5",
    ]


def test_options_are_honoured_refused_or_reported(quick, client):
    stopped = client.chat(QUICK, TURNS, options=BRIEF | {"stop": ["e"], "repeat_penalty": 1.2})
    assert stopped.message.content == by_chat(quick, stop="e", repeat_penalty=1.2)[0]
    hints = {"options": BRIEF | {"num_ctx": 2048}, "think": True, "keep_alive": "5m"}
    reply = quick.send("/api/chat", messages=ASK, **hints)
    assert ignored(reply) == {"options.num_ctx", "think", "keep_alive"}
    for fields, words in [
        ({"options": {"mirostat": 2}}, "use top_p"),
        ({"context": [1, 2]}, "use /api/chat"),
        ({"suffix": "end"}, "fill-in-the-middle"),
        ({"keep_alive": "soon"}, "5m"),
    ]:
        with pytest.raises(ollama.ResponseError, match=words):
            client.generate(QUICK, QUESTION, **fields)


def test_thinking_and_a_suffix(thinker):
    with ollama.Client(thinker.url) as client:
        [model] = [each.model for each in client.list().models]
        on, off = (
            client.chat(model, ASK, think=think, options=BRIEF).message for think in (True, False)
        )
        assert (bool(on.thinking), on.content, off.thinking, bool(off.content)) == (
            True,
            "",
            None,
            True,
        )
        filled = client.generate(model, "def f(", suffix="): pass", options=BRIEF)
        assert (
            filled.response == thinker.complete("def f(", suffix="): pass", max_tokens=12)["text"]
        )
        assert client.show(model).capabilities == ["completion", "tools", "thinking"]


def test_models_are_listed_and_described_but_not_changed(quick, client):
    assert [each.model for each in client.list().models] == [QUICK]
    assert [(each.model, each.context_length) for each in client.ps().models] == [(QUICK, 8192)]
    assert client.show(QUICK).modelinfo["llama.context_length"] == 8192
    assert quick.http.get("/api/version").json()["version"] == "0.24.0"
    assert client.pull(QUICK).status == "success"
    with pytest.raises(ollama.ResponseError, match="--allow-pull"):
        client.pull("qwen3.5:4b")
    for change in (client.push, client.create, lambda name: client.copy(name, "b")):
        with pytest.raises(ollama.ResponseError, match="tidemill pull MODEL"):
            change(QUICK)
    with pytest.raises(ollama.ResponseError, match="tidemill pull MODEL"):
        client.delete(QUICK)
    with pytest.raises(ollama.ResponseError, match="404"):
        client.show("llama3")


@pytest.mark.slow
def test_a_lazy_model_stays_for_as_long_as_it_is_asked_to(variants):
    with ollama.Client(variants("fleeting").url) as client:

        def is_loaded():
            return "fleeting" in [each.model for each in client.ps().models]

        def answer(**fields):
            return client.chat("fleeting", ASK, options=BRIEF, **fields).message.content

        assert (client.generate("fleeting").done_reason, is_loaded()) == ("load", True)
        first = answer(keep_alive="1h30m")
        assert is_loaded()
        assert client.chat("fleeting", [], keep_alive=0).done_reason == "unload"
        wait_until(lambda: not is_loaded())
        assert answer(keep_alive="50ms") == first
        wait_until(lambda: not is_loaded())
        running = client.chat(
            "fleeting", ASK, options={"num_predict": 300, "ignore_eos": True}, stream=True
        )
        next(running)
        client.generate("fleeting", keep_alive=0)
        assert list(running)[-1].eval_count == 300
        wait_until(lambda: not is_loaded())


def test_field_names_may_have_any_case_as_in_go(quick):
    def turns(spell):
        call = {spell("function"): {spell("name"): "ring", spell("arguments"): {"Loud": 1}}}
        return [
            {spell("role"): "user", spell("content"): QUESTION},
            {spell("role"): "assistant", spell("tool_calls"): [call]},
            {spell("role"): "tool", spell("content"): "Rung."},
        ]

    plain = quick.post("/api/chat", messages=turns(str), options=BRIEF, stream=False)
    response = quick.send("/api/chat", Messages=turns(str.title), OPTIONS=BRIEF, Stream=False)
    assert not ignored(response)
    for key in ("message", "prompt_eval_count"):
        assert response.json()[key] == plain[key]
    for path in ("/api/chat", "/api/generate", "/api/embed", "/api/show"):
        assert "does not exist" in quick.refusal(path, 404, Model="other")
    assert "limits.messages" in quick.refusal("/api/chat", Messages=ASK * 5000)
