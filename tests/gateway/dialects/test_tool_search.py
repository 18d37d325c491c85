"""Hosted tools, which we cannot run, and deferred ones, which a client's search loads."""

import pytest
from openai.types.responses import Response

from tests.support.dialects import FUNCTION, SCHEMA, ignored, named_events
from tests.support.scripted import xml_call
from tests.support.server import ASK

RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
QUERY = {"type": "object", "properties": {"query": {"type": "string"}}}
ABOUT = FUNCTION["description"]
OPEN_IT = xml_call("set_sluice", position="open")
# In the Messages API.
FINDER = {"name": "find_tools", "input_schema": QUERY}
DEFERRED = {
    "name": "set_sluice",
    "description": ABOUT,
    "input_schema": SCHEMA,
    "defer_loading": True,
}
# In the Responses API.
SEARCH = {"type": "tool_search", "execution": "client", "parameters": QUERY}
SLUICE = {"type": "function", **FUNCTION, "defer_loading": True}


def assert_found_behind_the_first_prompt(model):
    first, second = model.script.prompts
    assert ABOUT not in first["text"]
    assert second["text"].startswith(first["text"])
    assert second["text"].count(ABOUT) == 1
    assert second["cached"] > first["tokens"] - 16


@pytest.mark.parametrize("at_first", [[], [DEFERRED]])
def test_a_tool_reference_loads_a_tool_and_keeps_the_prefix(scripted, at_first):
    model = scripted("coder")
    model.script.says(xml_call("find_tools", query="sluice"), when={ABOUT: OPEN_IT})
    first = model.post(MESSAGES, messages=ASK, tools=[FINDER, *at_first], max_tokens=99)
    [call] = first["content"]
    found = [{"type": "tool_reference", "tool_name": "set_sluice"}] * 2
    result = {"type": "tool_result", "tool_use_id": call["id"], "content": found}
    turns = [*ASK, {"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
    second = model.send(MESSAGES, messages=turns, tools=[DEFERRED, FINDER], max_tokens=99)
    assert not ignored(second)
    assert second.json()["content"][0]["input"] == {"position": "open"}
    assert_found_behind_the_first_prompt(model)


@pytest.mark.parametrize("declared", [[], [SLUICE]])
@pytest.mark.parametrize("is_stored", [False, True])
def test_a_tool_search_output_loads_a_tool_and_keeps_the_prefix(scripted, declared, is_stored):
    model = scripted("coder")
    model.script.says(xml_call("tool_search", query="sluice"), when={ABOUT: OPEN_IT})
    tools = [*declared, SEARCH]
    events = named_events(model.send(RESPONSES, input=ASK, tools=tools, stream=True))
    first = events[-1]["response"]
    [call] = Response.model_validate(first).output
    assert (call.type, call.arguments) == ("tool_search_call", {"query": "sluice"})
    assert events[-2]["item"] == first["output"][0]
    result = {
        "type": "tool_search_output",
        "execution": "client",
        "call_id": call.call_id,
        "tools": [SLUICE],
    }
    if is_stored:
        history = {"input": [result], "previous_response_id": first["id"]}
    else:
        history = {"input": [*ASK, *first["output"], result]}
    [call] = model.post(RESPONSES, **history, tools=tools)["output"]
    assert (call["name"], call["arguments"]) == ("set_sluice", '{"position": "open"}')
    assert_found_behind_the_first_prompt(model)


def test_a_deferred_tool_that_no_search_could_find_is_listed(scripted):
    model = scripted("coder")
    hosted = {"type": "tool_search_tool_regex_20251119", "name": "tool_search_tool_regex"}
    for path, request in [
        (MESSAGES, {"messages": ASK, "max_tokens": 9, "tools": [hosted, FINDER, DEFERRED]}),
        (MESSAGES, {"messages": ASK, "max_tokens": 9, "tools": [DEFERRED]}),
        (RESPONSES, {"input": ASK, "tools": [{"type": "tool_search"}, SLUICE]}),
    ]:
        assert "tools.defer_loading" in ignored(model.send(path, **request))
        assert ABOUT in model.script.prompt


def test_a_deferred_tool_that_is_forced_is_listed(scripted):
    model = scripted("coder")
    model.script.says(OPEN_IT)
    forced = {"type": "tool", "name": "set_sluice"}
    model.post(MESSAGES, messages=ASK, max_tokens=99, tools=[FINDER, DEFERRED], tool_choice=forced)
    assert ABOUT in model.script.prompt


def test_a_request_whose_only_tools_are_hosted_is_refused(scripted):
    model = scripted("coder")
    search = {"type": "web_search_20250305", "name": "web_search"}
    messages = {"messages": ASK, "max_tokens": 9, "tools": [search]}
    responses = {"input": ASK, "tools": [{"type": "web_search"}]}
    only_search = {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "web_search"}]}
    narrowed = {"input": ASK, "tools": [{"type": "web_search"}, SLUICE], "tool_choice": only_search}
    for path, request in [(MESSAGES, messages), (RESPONSES, responses), (RESPONSES, narrowed)]:
        assert "hosted tools such as 'web_search" in model.refusal(path, **request)["message"]
    model.post(MESSAGES, **messages, tool_choice={"type": "none"})
    model.post(RESPONSES, **responses, tool_choice="none")


@pytest.mark.parametrize(
    "choice",
    [{"type": "tool_search"}, {"type": "allowed_tools", "tools": [{"type": "tool_search"}]}],
)
def test_a_search_that_the_client_runs_can_be_chosen(scripted, choice):
    model = scripted("coder")
    model.script.says(xml_call("tool_search", query="sluice"))
    reply = model.post(RESPONSES, input="Open it.", tools=[SEARCH, SLUICE], tool_choice=choice)
    assert [item["type"] for item in reply["output"]] == ["tool_search_call"]


def test_a_namespace_is_described_once_though_its_first_tool_is_deferred(scripted):
    listed = [{"type": "function", "name": name, "parameters": QUERY} for name in ("ebb", "flow")]
    mill = {"type": "namespace", "name": "mill", "description": "The gear of the mill."}
    model = scripted("coder")
    model.post(RESPONSES, input="Hello.", tools=[SEARCH, mill | {"tools": [SLUICE, *listed]}])
    assert model.script.prompt.count("The gear of the mill.") == 1
