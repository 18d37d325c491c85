"""Other tests rely on the scripted model meeting the real grammar, parser and prefix cache."""

import json

from scheduler.speculation import MOST_SEQUENCES
from tests.support.dialects import TOOL
from tests.support.scripted import xml_call
from tests.support.server import ASK, CHAT


def test_a_scripted_call_is_parsed_and_its_turn_is_cached(scripted):
    model = scripted("coder")
    model.script.says(
        xml_call("set_sluice", position="open"), when={"It is open": "Sluice ouverte, à 9 h ☾"}
    )
    first = model.post(CHAT, messages=ASK, tools=[TOOL])
    message = first["choices"][0]["message"]
    [call] = message["tool_calls"]
    assert json.loads(call["function"]["arguments"]) == {"position": "open"}

    result = {"role": "tool", "tool_call_id": call["id"], "content": "It is open."}
    second = model.post(CHAT, messages=[*ASK, message, result], tools=[TOOL])
    assert second["choices"][0]["message"]["content"] == "Sluice ouverte, à 9 h ☾"
    cached = second["usage"]["prompt_tokens_details"]["cached_tokens"]
    assert cached == model.script.prompts[-1]["cached"] > first["usage"]["prompt_tokens"] - 16


def test_a_script_that_the_grammar_forbids_fails(scripted):
    model = scripted("coder")
    model.script.says(xml_call("ring_bell"))
    # A batch this large drafts nothing. At a drafted position, the script gives no cause.
    error = model.refusal(CHAT, 500, messages=ASK, tools=[TOOL], n=MOST_SEQUENCES + 1)
    assert "the grammar forbids b'ring_bell" in error["message"]
