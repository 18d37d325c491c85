"""What a model writes is what its client gets."""

import pytest

from tests.support.scripted import xml_call
from tests.support.server import ASK, CHAT
from tests.support.templates import closed, tool

TEXT = {"type": "string"}
GAMES = [tool("roll_die", closed()), tool("flip_coin", closed())]


def choice_of(scripted, model, reply, **fields):
    server = scripted(model)
    server.script.says(reply)
    return server.post(CHAT, **{"messages": ASK, "max_tokens": 200} | fields)["choices"][0]


def names_in(choice):
    assert choice["finish_reason"] == "tool_calls"
    return [each["function"]["name"] for each in choice["message"]["tool_calls"]]


def test_required_calls_may_repeat(scripted):
    names = ["roll_die", "roll_die", "flip_coin"]
    reply = "\n".join(map(xml_call, names))
    assert (
        names_in(choice_of(scripted, "coder", reply, tools=GAMES, tool_choice="required")) == names
    )


def test_a_reply_may_end_with_a_call_in_its_thought(scripted):
    choice = choice_of(scripted, "qwen3.5", f"I need luck.\n\n{xml_call('roll_die')}", tools=GAMES)
    assert (choice["message"]["reasoning"], names_in(choice)) == ("I need luck.", ["roll_die"])


@pytest.mark.parametrize("tools", [None, GAMES])
def test_control_tokens_stay_out_of_the_text(scripted, tools):
    reply = "<|channel>thought\nHm<tool_call|> so<channel|>At nine<|tool_call> sharp<channel|>"
    message = choice_of(scripted, "gemma4", reply, tools=tools, think=True)["message"]
    assert (message["reasoning"], message["content"]) == ("Hm so", "At nine sharp")
    kept = choice_of(scripted, "gemma4", "Nine<channel|>", tools=tools, skip_special_tokens=False)
    assert kept["message"]["content"] == "Nine<channel|>"


def test_a_constrained_answer_keeps_every_byte(scripted):
    wanted = {"choice": ["a<channel|><|channel>thought"]}
    choice = choice_of(scripted, "gemma4", wanted["choice"][0], structured_outputs=wanted)
    assert [choice["message"]["content"]] == wanted["choice"]


def test_a_call_that_we_cut_off_can_come_back(scripted):
    tools = [tool("save", closed(body=TEXT))]
    cut = choice_of(
        scripted, "coder", xml_call("save", body="one two " * 30), tools=tools, max_tokens=60
    )
    [call] = cut["message"]["tool_calls"]
    assert cut["finish_reason"] == "length"
    result = {"role": "tool", "tool_call_id": call["id"], "content": "Cut off."}
    script = scripted("coder").script
    choice_of(scripted, "coder", "Sorry.", tools=tools, messages=[*ASK, cut["message"], result])
    assert "<parameter=body>\none two" in script.prompt
