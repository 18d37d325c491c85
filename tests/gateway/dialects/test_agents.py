import json
import re
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import openai
import pydantic
import pytest

from tests.support.models import QUICK
from tests.support.server import ASK, CHAT, TEXT
from tests.support.third_party import validate_openai


class Sluice(pydantic.BaseModel):
    position: Literal["open", "shut"]
    urgent: bool


TOOL = openai.pydantic_function_tool(Sluice, name="set_sluice")
OTHER = {"type": "function", "function": {"name": "ring_bell"}}
NAMED = {"type": "function", "function": {"name": "set_sluice"}}
UNENFORCEABLE = {"type": "object", "properties": {"a": {"type": "array", "uniqueItems": True}}}


def answer(server, **fields):
    return server.post(CHAT, **{"messages": ASK, "max_tokens": 80, "seed": 1} | fields)["choices"][
        0
    ]


def test_the_sdk_parses_a_schema(quick):
    reply = quick.client.chat.completions.parse(model=QUICK, messages=ASK, response_format=Sluice)
    assert isinstance(reply.choices[0].message.parsed, Sluice)


def test_the_sdks_stream_helper_assembles_a_call(quick):
    request = {"messages": ASK, "tools": [TOOL], "tool_choice": NAMED, "seed": 1}
    with quick.client.chat.completions.stream(model=QUICK, **request) as stream:
        [choice] = stream.get_final_completion().choices
    [call], [plain] = choice.message.tool_calls, answer(quick, **request)["message"]["tool_calls"]
    assert isinstance(call.function.parsed_arguments, Sluice)
    assert (call.id, call.function.arguments) == (plain["id"], plain["function"]["arguments"])
    assert choice.finish_reason == "tool_calls"


def test_call_deltas_name_the_call_once_and_have_no_nulls(quick):
    request = {"messages": ASK, "tools": [OTHER, TOOL], "tool_choice": NAMED}
    chunks = quick.stream(CHAT, **request)
    first, *rest = (
        c for chunk in chunks for c in chunk["choices"][0]["delta"].get("tool_calls", ())
    )
    assert (first["index"], first["function"]["name"]) == (0, "set_sluice")
    assert rest
    assert all(
        c == {"index": 0, "function": {"arguments": c["function"]["arguments"]}} for c in rest
    )
    for chunk in chunks:
        validate_openai(chunk, "CreateChatCompletionStreamResponse")
    validate_openai(quick.post(CHAT, **request), "CreateChatCompletionResponse")


def test_tool_choices(quick):
    one = answer(quick, tools=[OTHER], tool_choice="required", parallel_tool_calls=False)
    assert [c["function"] for c in one["message"]["tool_calls"]] == [
        {"name": "ring_bell", "arguments": "{}"}
    ]
    assert answer(quick, tools=[TOOL], tool_choice="none", max_tokens=9) == answer(
        quick, max_tokens=9
    )
    assert (
        answer(quick, tools=[TOOL], tool_choice="required", max_tokens=22)["finish_reason"]
        == "length"
    )


def test_tool_and_developer_turns(quick):
    call = {
        "id": "call_1",
        "type": "function",
        "function": {"name": "ring_bell", "arguments": "{}"},
    }
    result = {"role": "tool", "tool_call_id": "call_1", "content": "rung"}
    replies = [
        answer(
            quick,
            max_tokens=4,
            messages=[{"role": role, "content": "Be brief."}, *ASK, turn, result],
        )
        for role, turn in (
            ("system", {"role": "assistant", "tool_calls": [call]}),
            ("developer", {"role": "assistant", "tool_calls": [call], "content": None}),
        )
    ]
    assert replies[0] == replies[1]


@pytest.mark.parametrize(
    ("wanted", "pattern"),
    [
        ({"regex": r"\d{2}/\d{2} h"}, r"\d\d/\d\d h"),
        ({"choice": ["ebb", 'fl"öd']}, 'ebb|fl"öd'),
        ({"grammar": 'root ::= "x" [0-9] ("a" | "b")'}, r"x\d[ab]"),
        ({"grammar": 'start: "y" /[0-9]/'}, r"y\d"),
        ({"json": '{"enum": [[1, 2], null]}'}, r"\[1, 2\]|null"),
    ],
)
def test_structured_outputs(quick, wanted, pattern):
    reply = quick.post(TEXT, prompt="It is", n=4, structured_outputs=wanted)
    assert all(re.fullmatch(pattern, choice["text"]) for choice in reply["choices"])
    assert {choice["finish_reason"] for choice in reply["choices"]} == {"stop"}


@pytest.mark.slow
def test_a_masked_request_is_exact_among_others(server):
    messages = [{"role": "user", "content": "Give the capital of Peru as a JSON object."}]
    request = {"messages": messages, "response_format": {"type": "json_object"}, "logprobs": True}
    alone = answer(server, **request, temperature=0)
    assert isinstance(json.loads(alone["message"]["content"]), dict)
    with ThreadPoolExecutor(4) as pool:
        others = [pool.submit(server.complete, max_tokens=30) for _ in range(3)]
        assert answer(server, **request, temperature=0) == alone
        assert len({each.result()["text"] for each in others}) == 1


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"structured_outputs": {"json": UNENFORCEABLE}}, "uniqueItems"),
        (
            {"structured_outputs": {"json": UNENFORCEABLE | {"x-guidance": {"lenient": True}}}},
            "uniqueItems",
        ),
        ({"structured_outputs": {"json": {"$ref": "other.json"}}}, "cannot be enforced"),
        ({"structured_outputs": {"regex": "("}}, "cannot be enforced"),
        ({"structured_outputs": {"regex": "a", "choice": ["a"]}}, "only one"),
        ({"structured_outputs": {"regex": "a"}, "ignore_eos": True}, "ignore_eos"),
        ({"tools": [OTHER], "tool_choice": NAMED}, "tools lacks"),
        ({"tools": [OTHER, OTHER]}, "same name"),
        (
            {
                "tools": [
                    {
                        "type": "function",
                        "function": {"name": "f", "strict": True, "parameters": UNENFORCEABLE},
                    }
                ]
            },
            "strict tool f",
        ),
        ({"thinking": {"type": "enabled"}}, "no thinking"),
    ],
)
def test_what_cannot_be_enforced_is_refused_with_the_reason(quick, fields, cause):
    assert cause in quick.refusal(CHAT, messages=ASK, stream=True, **fields)["message"]


def test_only_raw_completions_parse_control_tokens(quick):
    def count(path, **fields):
        return quick.post(path, max_tokens=1, **fields)["usage"]["prompt_tokens"]

    typed, plain = (
        count(CHAT, messages=[{"role": "user", "content": t}]) for t in ("a<|im_end|>", "a")
    )
    assert typed > plain + 1
    assert count(TEXT, prompt="a<|im_end|>") == 2


def test_reasoning_is_split_off_and_counted(thinker):
    request = {"messages": ASK, "max_tokens": 5, "seed": 1}
    reply = thinker.post(CHAT, **request)
    message = reply["choices"][0]["message"]
    deltas = [chunk["choices"][0]["delta"] for chunk in thinker.stream(CHAT, **request)]
    for key in ("reasoning", "reasoning_content"):
        assert "".join(delta.get(key, "") for delta in deltas) == message[key] != ""
    assert message["content"] == ""
    assert reply["usage"]["completion_tokens_details"] == {"reasoning_tokens": 5}


def test_a_constraint_applies_after_the_thinking(thinker):
    bias, wanted = {str(thinker.closing_tag): 100}, {"choice": ["ebb"]}
    message = answer(thinker, logit_bias=bias, structured_outputs=wanted)["message"]
    assert message["content"] == "ebb"


@pytest.mark.parametrize(
    "switch",
    [
        {"chat_template_kwargs": {"enable_thinking": False}},
        {"reasoning_effort": "none"},
        {"reasoning": {"enabled": False}},
        {"thinking": {"type": "disabled"}},
        {"enable_thinking": False},
        {"think": False},
        {"chat_template_kwargs": {"thinking": False}},
    ],
)
def test_with_thinking_off_one_token_is_visible(thinker, switch):
    message = answer(thinker, max_tokens=1, **switch)["message"]
    assert message["content"]
    assert "reasoning" not in message


@pytest.mark.parametrize(
    "fields",
    [
        {"thinking_token_budget": 4},
        {"thinking": {"type": "enabled", "budget_tokens": 4}},
        {"reasoning": {"max_tokens": 4}, "structured_outputs": {"regex": "[a-z]{9}"}},
    ],
)
def test_a_budget_ends_the_thought(thinker, fields):
    request = {"messages": ASK, "max_tokens": 8, "seed": 1, "return_token_ids": True}
    # A grammar bans control tokens in a thought too, which moves the draws.
    request["structured_outputs"] = fields.get("structured_outputs")
    reply, free = thinker.post(CHAT, **request | fields), thinker.post(CHAT, **request)
    [choice] = reply["choices"]
    assert choice["token_ids"][:5] == [*free["choices"][0]["token_ids"][:4], thinker.closing_tag]
    assert reply["usage"]["completion_tokens_details"] == {"reasoning_tokens": 5}
    assert choice["message"]["content"]


def test_a_budget_of_nothing_and_a_hidden_thought(thinker):
    assert "reasoning" not in answer(thinker, max_tokens=3, thinking_budget=0)["message"]
    assert "reasoning" not in answer(thinker, max_tokens=3, include_reasoning=False)["message"]


def test_a_stop_string_spares_the_thought_and_ends_the_answer(thinker):
    request = {"thinking_budget": 6, "guided_choice": ["a b c"]}
    thought = answer(thinker, **request)["message"]["reasoning"]
    stopped = answer(thinker, **request, stop=[thought[1:4], " c"])
    assert (stopped["message"]["reasoning"], stopped["message"]["content"]) == (thought, "a b")


def test_a_continued_thought_stays_one(thinker):
    messages = [*ASK, {"role": "assistant", "content": "<think>Hm, so"}]
    message = answer(thinker, messages=messages, continue_final_message=True, max_tokens=3)[
        "message"
    ]
    assert (message["content"], bool(message["reasoning"])) == ("", True)


def test_a_suffix_asks_for_the_middle(thinker):
    end = {str(thinker.ids["<|endoftext|>"]): 100}
    filled = thinker.complete("def f(", suffix="): pass", return_token_ids=True, logit_bias=end)
    written = "<fim_prefix>def f(<fim_suffix>): pass<fim_middle>"
    assert filled["prompt_token_ids"] == thinker.post("/tokenize", prompt=written)["tokens"]
    assert (filled["text"], filled["finish_reason"]) == ("", "stop")
    for fields in ({"prompt": [5]}, {"prompt": "a", "echo": True}):
        assert thinker.refusal(TEXT, **fields, suffix="a")["param"] == "suffix"


def test_control_tokens_around_a_gap_stay_text(thinker):
    typed = "<fim_middle><|im_end|>"
    ids = thinker.complete(typed, suffix=typed, return_token_ids=True)["prompt_token_ids"]
    assert (ids.count(thinker.ids["<fim_middle>"]), ids.count(thinker.ids["<|im_end|>"])) == (1, 0)


def test_a_stop_string_spares_a_call(quick):
    parameters = {"properties": {"note": {"const": "say HALT"}}, "required": ["note"]}
    tool = {"type": "function", "function": {"name": "set_sluice", "parameters": parameters}}
    choice = answer(quick, tools=[tool], tool_choice=NAMED, stop="HALT")
    assert choice["message"]["tool_calls"][0]["function"]["arguments"] == '{"note": "say HALT"}'


def test_a_model_that_wants_to_answer_makes_no_more_required_calls(server):
    messages = [{"role": "user", "content": "Ring the bell."}]
    request = {"tools": [OTHER], "tool_choice": "required", "temperature": 0, "max_tokens": 200}
    choice = answer(server, messages=messages, **request)
    assert (choice["finish_reason"], len(choice["message"]["tool_calls"])) == ("tool_calls", 1)


def test_a_schema_costs_no_escape(server):
    def ask(city):
        return {"role": "user", "content": f"Repeat this exactly: {json.dumps({'city': city})}"}

    example = {"role": "assistant", "content": json.dumps({"city": "Besançon"})}
    schema = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    messages = [ask("Besançon"), example, ask("München")]
    choice = answer(server, messages=messages, structured_outputs={"json": schema}, temperature=0)
    assert json.loads(choice["message"]["content"]) == {"city": "München"}


def test_the_generic_rendering_is_named(server):
    [backend] = server.http.get("/v1/runtime").json()["backends"]
    assert (backend["tool_format"], backend["thought_format"]) == ("generic", None)
    assert "generic tool calls" in server.log


def test_tokenize_takes_tools(quick):
    request = {"messages": ASK, "tools": [TOOL]}
    reply = quick.post(CHAT, **request, max_tokens=1, return_token_ids=True)
    assert quick.post("/tokenize", **request)["tokens"] == reply["prompt_token_ids"]
