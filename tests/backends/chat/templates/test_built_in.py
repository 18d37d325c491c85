"""Our templates for Ollama's renderers write what the publishers' templates do."""

import functools

import pytest

from backends.chat.templates.built_in import built_in_template
from backends.contract.request import Chat, Tools
from tests.support.templates import Model, call, closed, says, tool
from tests.support.third_party import third_party_file

PUBLISHERS = {
    "gemma4": "google-gemma-4-31B-it",
    "lfm2": "LFM2.5-8B-A1B",
    "qwen3.5": "Qwen3.5-4B",
}
PLACE = closed(name={"type": "string"}, depth={"type": "number", "description": "In metres."})
TIDE = tool(
    "tide",
    closed(
        unit={"type": "string", "enum": ["m", "ft"], "description": "Of the height."},
        days={"type": "array", "items": {"type": "integer"}},
        place=PLACE,
        others={"type": "array", "items": PLACE},
    ),
)
TOOLS = Tools([TIDE, tool("moon", closed(full={"type": "boolean"}))])
ARGUMENTS = {"unit": "m", "days": [1, 2], "place": {"name": "Brest", "depth": 2.5}}
CALLS = [call("tide", ARGUMENTS), call("moon", {"full": True}, 1)]
ASKED = [says("system", "Be brief."), says("user", "Tide?")]
CALLED = [
    *ASKED,
    says("assistant", "", tool_calls=CALLS, reasoning_content="I should look."),
    says("tool", "16:20", tool_call_id="abcDEF000"),
    says("tool", "Full.", tool_call_id="abcDEF001"),
]
ANSWERED = [says("assistant", "At four.", reasoning_content="So."), says("user", "And then?")]
CHATS = [
    Chat(ASKED[1:]),
    Chat(ASKED, thinking=True),
    Chat(ASKED + ANSWERED, thinking=False),
    Chat(ASKED[1:], tools=TOOLS),
    Chat(CALLED, tools=TOOLS, thinking=True),
    Chat(CALLED + ANSWERED, tools=TOOLS),
    Chat([*ASKED, says("assistant", "At")], {}, False, continue_final_message=True),
]


@functools.cache
def models(renderer):
    theirs = third_party_file(f"chat-templates/{PUBLISHERS[renderer]}.jinja").read_text()
    return Model(built_in_template(renderer, is_large=True)), Model(theirs)


@pytest.mark.parametrize("renderer", PUBLISHERS)
@pytest.mark.parametrize("chat", CHATS)
def test_the_prompt_and_the_formats_are_the_publishers(renderer, chat):
    ours, theirs = models(renderer)
    assert ours.prompt(chat) == theirs.prompt(chat)
    assert ours.template.formats == theirs.template.formats


@pytest.mark.parametrize("chat", [CHATS[0], *CHATS[3:6]])
def test_qwen3_vl_writes_what_qwen3_does_and_opens_its_thought(chat):
    qwen3 = Model(third_party_file("chat-templates/Qwen-Qwen3-0.6B.jinja").read_text())
    thinking = Model(built_in_template("qwen3-vl-thinking"))
    assert thinking.prompt(chat) == qwen3.prompt(chat) + "<think>\n"
    assert thinking.template.formats == qwen3.template.formats
    if not chat.thinking:
        assert Model(built_in_template("qwen3-vl-instruct")).prompt(chat) == qwen3.prompt(chat)


def test_a_small_gemma_gets_no_empty_thought():
    small = Model(built_in_template("gemma4-small", is_large=False))
    assert small.prompt(CHATS[0]).endswith("Tide?<turn|>\n<|turn>model\n")
