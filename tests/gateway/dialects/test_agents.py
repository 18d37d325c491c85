import json
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import openai
import pydantic
import pytest

from tests.support.models import SMOL
from tests.support.server import ASK, CHAT, TEXT, Server
from tests.support.shared import validate_openai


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


def test_the_sdk_parses_a_schema(server):
    reply = server.client.chat.completions.parse(model=SMOL, messages=ASK, response_format=Sluice)
    assert isinstance(reply.choices[0].message.parsed, Sluice)


def test_the_sdks_stream_helper_assembles_a_call(server):
    request = {"messages": ASK, "tools": [TOOL], "tool_choice": NAMED, "seed": 1}
    with server.client.chat.completions.stream(model=SMOL, **request) as stream:
        [choice] = stream.get_final_completion().choices
    [call], [plain] = choice.message.tool_calls, answer(server, **request)["message"]["tool_calls"]
    assert isinstance(call.function.parsed_arguments, Sluice)
    assert (call.id, call.function.arguments) == (plain["id"], plain["function"]["arguments"])
    assert choice.finish_reason == "tool_calls"


def test_call_deltas_name_the_call_once_and_have_no_nulls(server):
    request = {"messages": ASK, "tools": [OTHER, TOOL], "tool_choice": NAMED}
    chunks = server.stream(CHAT, **request)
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
    validate_openai(server.post(CHAT, **request), "CreateChatCompletionResponse")


def test_tool_choices(server):
    one = answer(server, tools=[OTHER], tool_choice="required", parallel_tool_calls=False)
    assert [c["function"] for c in one["message"]["tool_calls"]] == [
        {"name": "ring_bell", "arguments": "{}"}
    ]
    assert answer(server, tools=[TOOL], tool_choice="none", max_tokens=9) == answer(
        server, max_tokens=9
    )
    assert (
        answer(server, tools=[TOOL], tool_choice="required", max_tokens=22)["finish_reason"]
        == "length"
    )


def test_tool_and_developer_turns(server):
    call = {
        "id": "call_1",
        "type": "function",
        "function": {"name": "ring_bell", "arguments": "{}"},
    }
    result = {"role": "tool", "tool_call_id": "call_1", "content": "rung"}
    replies = [
        answer(
            server,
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
def test_structured_outputs(server, wanted, pattern):
    reply = server.post(TEXT, prompt="It is", n=4, structured_outputs=wanted)
    assert all(re.fullmatch(pattern, choice["text"]) for choice in reply["choices"])
    assert {choice["finish_reason"] for choice in reply["choices"]} == {"stop"}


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
        ({"reasoning_effort": "high"}, "no levels"),
        ({"thinking": {"type": "enabled"}}, "no thinking"),
    ],
)
def test_what_cannot_be_enforced_is_refused_with_the_reason(server, fields, cause):
    assert cause in server.refusal(CHAT, messages=ASK, stream=True, **fields)["message"]


def test_only_raw_completions_parse_control_tokens(server):
    def count(path, **fields):
        return server.post(path, max_tokens=1, **fields)["usage"]["prompt_tokens"]

    typed, plain = (
        count(CHAT, messages=[{"role": "user", "content": t}]) for t in ("a<|im_end|>", "a")
    )
    assert typed > plain + 1
    assert count(TEXT, prompt="a<|im_end|>") == 2


@pytest.fixture(scope="module")
def thinker(tiny_chat, tmp_path_factory):
    """Its template opens a think block. A bias then makes it write the closing tag's token."""
    from transformers import AutoTokenizer

    folder = shutil.copytree(tiny_chat, tmp_path_factory.mktemp("thinker") / "model")
    description = folder / "tokenizer.json"
    description.write_text(description.read_text().replace("<repo_name>", "</think>"))
    config = folder / "tokenizer_config.json"
    config.write_text(config.read_text().replace("<repo_name>", "</think>"))
    (template := folder / "own.jinja").write_bytes(
        "{{ messages[0].content }}\r\n<think>".encode("utf-8-sig")
    )
    with Server(folder, "--chat-template", template) as running:
        running.closing_tag = AutoTokenizer.from_pretrained(folder).convert_tokens_to_ids(
            "</think>"
        )
        yield running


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
    ],
)
def test_with_thinking_off_one_token_is_visible(thinker, switch):
    message = answer(thinker, max_tokens=1, **switch)["message"]
    assert message["content"]
    assert "reasoning" not in message
