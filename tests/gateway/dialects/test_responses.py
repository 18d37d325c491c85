import base64
import json
import re

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from tests.support.dialects import (
    FUNCTION,
    POSITIONS,
    QUESTION,
    ROUND_TRIP,
    SYSTEM,
    TOOL,
    Sluice,
    by_chat,
    ignored,
    named_events,
)
from tests.support.models import QUICK
from tests.support.scripted import xml_call
from tests.support.server import ASK

PATH = "/v1/responses"
BRIEF = {"temperature": 0, "max_output_tokens": 12}
STORY = {"model": QUICK, "instructions": SYSTEM, "input": QUESTION, **BRIEF}
SLUICE = {"type": "function", **FUNCTION}
HOUSE = {"type": "namespace", "name": "mill", "description": "The mill.", "tools": [SLUICE]}
LINES = 'start: "*** Begin" LF ("+" /[a-z"\\\\]{1,3}/ LF)~2 "*** End"\n%import common.LF'
PATCH = {
    "type": "custom",
    "name": "patch",
    "format": {"type": "grammar", "syntax": "lark", "definition": LINES},
}
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


def both_ways(server, **body):
    """The whole response, after a check of it and its stream against the SDK's types."""
    body.setdefault("seed", 1)
    whole = server.post(PATH, **body)
    events = named_events(server.send(PATH, stream=True, **body))
    Response.model_validate(whole)
    assert [EVENT.validate_python(each).sequence_number for each in events] == [*range(len(events))]
    done = [each["item"] for each in events if each["type"] == "response.output_item.done"]
    assert done == events[-1]["response"]["output"]
    assert [each | {"id": ""} for each in done] == [each | {"id": ""} for each in whole["output"]]
    for item in done:
        deltas = (each.get("delta", "") for each in events if each.get("item_id") == item["id"])
        text = item.get("arguments") or item.get("input") or item["content"][0]["text"]
        assert "".join(deltas) == text
    return whole


def scored_text(message):
    return "".join(token["token"] for token in message["content"][0]["logprobs"])


def test_it_says_what_chat_says(quick):
    text, prompt_tokens = by_chat(quick)
    response = quick.client.responses.create(**STORY)
    assert (response.output_text, response.usage.input_tokens) == (text, prompt_tokens)
    assert (response.status, response.incomplete_details.reason) == (
        "incomplete",
        "max_output_tokens",
    )
    assert both_ways(quick, **STORY)["output"][0]["content"][0]["text"] == text


def test_the_stream_helper_parses_structured_output(quick):
    request = STORY | {"text_format": Sluice, "max_output_tokens": 32000}
    with quick.client.responses.stream(**request) as stream:
        streamed = stream.get_final_response().output_parsed
    assert streamed == quick.client.responses.parse(**request).output_parsed
    assert streamed.model_dump() in POSITIONS


def test_items_make_the_prompt_that_messages_make(quick):
    arguments = json.dumps(POSITIONS[0])
    items = [
        *ASK,
        {"role": "assistant", "content": [{"type": "output_text", "text": "One moment."}]},
        {"type": "function_call", "call_id": "c1", "name": "set_sluice", "arguments": arguments},
        {"type": "function_call_output", "call_id": "c1", "output": "It is open."},
    ]
    response = quick.client.responses.create(model=QUICK, input=items, tools=[SLUICE], **BRIEF)
    assert response.usage.input_tokens == by_chat(quick, ROUND_TRIP, tools=[TOOL])[1]


@pytest.mark.parametrize(("tool", "namespace"), [(SLUICE, None), (HOUSE, "mill")])
def test_a_tool_loop_resent_chained_or_by_reference(quick, tool, namespace):
    request = {"tools": [tool], "temperature": 0, "max_output_tokens": 60}
    forced = {"type": "function", "name": "set_sluice"}
    first = both_ways(quick, input=QUESTION, tool_choice=forced, **request)
    [call] = first["output"]
    assert (call["name"], call.get("namespace")) == ("set_sluice", namespace)
    assert json.loads(call["arguments"]) in POSITIONS
    result = {"type": "function_call_output", "call_id": call["call_id"], "output": "done"}
    resent, *others = (
        quick.post(PATH, **request, **way)
        for way in (
            {"input": [*ASK, call, result]},
            {"input": [result], "previous_response_id": first["id"]},
            {"input": [*ASK, {"type": "item_reference", "id": call["id"]}, result]},
        )
    )
    assert {each["usage"]["total_tokens"] for each in others} == {resent["usage"]["total_tokens"]}
    assert resent["usage"]["input_tokens"] > first["usage"]["total_tokens"]


def test_a_custom_tools_grammar_is_enforced(quick):
    request = {"input": QUESTION, "tools": [SLUICE, PATCH], "seed": 1, "max_output_tokens": 90}
    [call] = both_ways(quick, **request, tool_choice={"type": "custom", "name": "patch"})["output"]
    assert call["type"] == "custom_tool_call"
    assert re.fullmatch(r'\*\*\* Begin\n(\+[a-z"\\]{1,3}\n){2}\*\*\* End', call["input"])
    result = {"type": "custom_tool_call_output", "call_id": call["call_id"], "output": "done"}
    assert quick.post(PATH, **request | {"input": [*ASK, call, result]} | BRIEF)["output"]


def test_allowed_tools_narrow_the_choice(quick):
    allowed = {
        "type": "allowed_tools",
        "mode": "required",
        "tools": [{"type": "function", "name": "set_sluice"}],
    }
    response = both_ways(
        quick,
        **STORY | {"max_output_tokens": 60},
        tools=[PATCH, SLUICE],
        tool_choice=allowed,
        parallel_tool_calls=False,
    )
    assert [each["name"] for each in response["output"]] == ["set_sluice"]


def test_a_hosted_tool_is_reported_if_offered_and_refused_if_forced(quick):
    request = STORY | {"tools": [{"type": "web_search", "search_context_size": "low"}, SLUICE]}
    hints = {
        "reasoning": {"effort": "high", "summary": "auto"},
        "include": ["file_search_call.results"],
    }
    assert ignored(quick.send(PATH, **request, **hints)) == {
        *("tools.web_search", "reasoning.effort", "reasoning.summary"),
        "include.file_search_call.results",
    }
    forced = {"type": "web_search"}
    assert quick.refusal(PATH, **request, tool_choice=forced)["param"] == "tool_choice"


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"background": True}, "background", "use stream"),
        ({"conversation": "conv_1"}, "conversation", "use previous_response_id"),
        ({"input": [*ASK, {"type": "compaction_trigger"}]}, "input", "compaction_trigger"),
        ({"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, "input", "no data"),
        ({"input": "sea " * 9000}, "input", "maximum context length"),
        ({"input": [], "instructions": None}, "input", "at least one"),
    ],
)
def test_refusals_name_this_apis_field(quick, fields, param, words):
    error = quick.refusal(PATH, **STORY | fields)
    assert (error["param"], words in error["message"]) == (param, True), error


def test_a_response_is_kept_until_it_is_deleted(quick):
    responses = quick.client.responses
    first = responses.create(**STORY)
    second = responses.create(model=QUICK, input="Go on.", previous_response_id=first.id, **BRIEF)
    assert responses.retrieve(first.id) == first
    responses.delete(first.id)
    third = responses.create(model=QUICK, input="And?", previous_response_id=second.id, **BRIEF)
    turns = [QUESTION, first.output_text, "Go on.", second.output_text, "And?"]
    messages = [{"role": ("user", "assistant")[at % 2], "content": t} for at, t in enumerate(turns)]
    assert third.output_text == by_chat(quick, messages)[0]
    for gone in (first.id, responses.create(**STORY, store=False).id):
        with pytest.raises(openai.NotFoundError):
            responses.retrieve(gone)
        with pytest.raises(openai.NotFoundError) as raised:
            responses.create(**STORY, previous_response_id=gone)
        assert raised.value.code == "previous_response_not_found"


@pytest.mark.parametrize("session", [{}, {"X-Session-Id": "overflow"}])
def test_only_codex_learns_of_an_overflow_from_a_failed_stream(quick, session):
    request = {"input": "7" * 20000, "stream": True}
    assert quick.refusal(PATH, **request)["code"] == "context_length_exceeded"
    [event] = named_events(quick.send(PATH, {"originator": "codex_cli_rs"} | session, **request))
    assert event["type"] == "response.failed"
    assert event["response"]["error"]["code"] == "context_length_exceeded"


@pytest.mark.parametrize("shown", [True, False])
def test_a_messages_logprobs_leave_the_reasoning_out(scripted, shown):
    model = scripted("qwen3")
    model.script.says("<think>\nA secret.\n</think>\n\nFine.")
    reply = both_ways(model, input="Well?", top_logprobs=1, include_reasoning=shown)
    assert scored_text(reply["output"][-1]) == "Fine.</s>"


def test_a_messages_logprobs_leave_the_tool_calls_out(scripted):
    model = scripted("coder")
    model.script.says("Fine.\n" + xml_call("read", path="secret"))
    tool = {"type": "function", "name": "read", "parameters": {"type": "object"}}
    message, call = both_ways(model, input="Well?", top_logprobs=1, tools=[tool])["output"]
    assert call["name"] == "read"
    assert scored_text(message) == "Fine."


def test_logprobs_are_those_of_chat(quick):
    [message] = both_ways(quick, **STORY, top_logprobs=2)["output"]
    messages = [{"role": "system", "content": SYSTEM}, *ASK]
    scored = {"logprobs": True, "top_logprobs": 2, "temperature": 0, "max_tokens": 12}
    [choice] = quick.post("/v1/chat/completions", messages=messages, **scored)["choices"]
    assert message["content"][0]["logprobs"] == choice["logprobs"]["content"]


def test_a_thought_is_an_item_that_comes_back(thinker):
    request = {"input": QUESTION, "seed": 1, "max_output_tokens": 9, "thinking_budget": 4}
    thought, message = both_ways(thinker, **request, include=["reasoning.encrypted_content"])[
        "output"
    ]
    assert (thought["type"], message["type"]) == ("reasoning", "message")
    call = {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"}
    result = {"type": "function_call_output", "call_id": "c", "output": "done"}
    plain, sealed, without = (
        thinker.post(PATH, **request | {"input": [*ASK, *given, call, result]})["usage"][
            "input_tokens"
        ]
        for given in ([thought], [thought | {"content": None}], [])
    )
    assert plain == sealed > without
    text, seal = thought["content"][0]["text"], base64.b64decode(thought["encrypted_content"])
    assert text.encode() not in seal
    forged = thought | {"content": None, "encrypted_content": base64.b64encode(seal[1:]).decode()}
    reply = thinker.send(PATH, **request | {"input": [*ASK, forged, call, result]})
    assert (ignored(reply), reply.json()["usage"]["input_tokens"]) == ({"sealed_thought"}, without)


# As Open Responses lists them for `ResponseResource`.
NUMBERS = "created_at temperature top_p presence_penalty frequency_penalty top_logprobs"
NEVER_NULL = (
    "id object status model output tools tool_choice truncation parallel_tool_calls text store "
    "background service_tier metadata"
)
MAY_BE_NULL = (
    "completed_at incomplete_details previous_response_id instructions error reasoning usage "
    "max_output_tokens max_tool_calls safety_identifier prompt_cache_key"
)


def test_every_response_has_the_fields_that_open_responses_requires(scripted):
    model = scripted("coder")
    bell = {"type": "function", "name": "ring"}
    allowed = {"type": "allowed_tools", "tools": [bell]}
    model.script.says(xml_call("ring"))
    request = {"input": QUESTION, "tools": [bell], "tool_choice": allowed}
    events = named_events(model.send(PATH, **request, stream=True))
    responses = [each["response"] for each in events if "response" in each]
    for response in [*responses, model.post(PATH, **request)]:
        assert all(isinstance(response[name], int | float) for name in NUMBERS.split())
        assert all(response[name] is not None for name in NEVER_NULL.split())
        assert response.keys() >= set(MAY_BE_NULL.split())
        assert (response["completed_at"] is None) == (response["status"] == "in_progress")
        assert response["tools"] == [
            bell | {"description": None, "parameters": None, "strict": False}
        ]
        assert response["tool_choice"] == allowed | {"mode": "required"}


def test_a_response_tells_the_sampling_values_that_applied(variants):
    def values(response):
        names = ("temperature", "top_p", "presence_penalty", "frequency_penalty")
        return [response[name] for name in names]

    model = variants("tuned")
    request = {"input": QUESTION, "max_output_tokens": 8, "seed": 1}
    by_default = model.post(PATH, **request, presence_penalty=0.5)
    assert values(by_default) == [0.25, 0.75, 0.5, 0]
    first = named_events(model.send(PATH, **request, temperature=0, stream=True))[0]
    assert values(first["response"]) == [0, 0.75, 0, 0]


def test_input_tokens_are_those_of_the_response(quick, variants):
    responses = quick.client.responses
    earlier = responses.create(**STORY)
    request = {"model": QUICK, "input": "Go on.", "tools": [SLUICE], "instructions": SYSTEM}
    for more in ({}, {"previous_response_id": earlier.id}):
        counted = responses.input_tokens.count(**request, **more)
        made = responses.create(**request, **more, **BRIEF)
        assert counted.input_tokens == made.usage.input_tokens
        assert counted.object == "response.input_tokens"
    turns = [{"role": role, "content": "sea " * 100} for role in ("user", "assistant") * 5]
    short = variants("short")
    long = {"input": turns + ASK}
    assert short.post(f"{PATH}/input_tokens", **long)["input_tokens"] > 1000
    assert short.post(f"{PATH}/input_tokens", **long, truncation="auto")["input_tokens"] < 512
