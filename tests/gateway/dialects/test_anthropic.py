import anthropic
import pydantic
import pytest
from anthropic.types import Message, RawMessageStreamEvent

from tests.support.dialects import (
    POSITIONS,
    ROUND_TRIP,
    SCHEMA,
    SYSTEM,
    TOOL,
    Sluice,
    by_chat,
    ignored,
    named_events,
)
from tests.support.models import QUICK
from tests.support.server import ASK

PATH = "/v1/messages"
GREEDY = {"extra_body": {"temperature": 0, "seed": 1}}
PROMPT = {"model": QUICK, "system": SYSTEM, "messages": ASK}
SLUICE = {"name": "set_sluice", "description": "Moves the gate.", "input_schema": SCHEMA}
EVENT = pydantic.TypeAdapter(RawMessageStreamEvent)


def client_of(server):
    return anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0, timeout=300)


@pytest.fixture(scope="module")
def messages(quick):
    with client_of(quick) as client:
        yield client.messages


def both_ways(messages, /, **request):
    whole = Message.model_validate(messages.with_raw_response.create(**request).json())
    with messages.stream(**request) as stream:
        streamed = stream.get_final_message()
    said = {"content", "stop_reason", "stop_sequence"}
    assert streamed.model_dump(include=said, exclude_none=True) == whole.model_dump(
        include=said, exclude_none=True
    )
    assert prompt_tokens(streamed) == prompt_tokens(whole)
    return whole


def prompt_tokens(message):
    return message.usage.input_tokens + message.usage.cache_read_input_tokens


def test_it_says_what_chat_says(quick, messages):
    text, length = by_chat(quick)
    reply = both_ways(messages, **PROMPT, **GREEDY, max_tokens=12)
    assert (reply.content[0].text, reply.stop_reason, reply.usage.output_tokens) == (
        text,
        "max_tokens",
        12,
    )
    assert messages.count_tokens(**PROMPT).input_tokens == prompt_tokens(reply) == length
    assert reply.usage.cache_read_input_tokens == (length - 1) // 16 * 16
    events = named_events(quick.send(PATH, **PROMPT, max_tokens=2, stream=True))
    assert [EVENT.validate_python(each).type for each in events] == [
        *("message_start", "content_block_start", "content_block_delta", "content_block_delta"),
        *("content_block_stop", "message_delta", "message_stop"),
    ]


def test_a_stop_sequence_is_named(messages):
    reply = both_ways(messages, **PROMPT, **GREEDY, max_tokens=32000, stop_sequences=["zz", "e"])
    assert (reply.stop_reason, reply.stop_sequence) == ("stop_sequence", "e")


def test_a_forced_call_and_its_result(quick, messages):
    request = {"model": QUICK, "tools": [SLUICE], "max_tokens": 60, **GREEDY}
    first = both_ways(
        messages, **request, messages=ASK, tool_choice={"type": "tool", "name": "set_sluice"}
    )
    assert (first.stop_reason, first.content[0].input in POSITIONS) == ("tool_use", True)
    call = {"type": "tool_use", "id": "c1", "name": "set_sluice", "input": POSITIONS[0]}
    result = {
        "type": "tool_result",
        "tool_use_id": "c1",
        "content": [{"type": "text", "text": "It is open."}],
    }
    turns = [
        *ASK,
        {"role": "assistant", "content": [{"type": "text", "text": "One moment."}, call]},
        {"role": "user", "content": [result]},
    ]
    counted = messages.count_tokens(model=QUICK, tools=[SLUICE], messages=turns).input_tokens
    assert counted == by_chat(quick, ROUND_TRIP, tools=[TOOL])[1]
    result["is_error"] = True
    assert messages.count_tokens(model=QUICK, tools=[SLUICE], messages=turns).input_tokens > counted


def test_structured_output(messages):
    reply = messages.parse(**PROMPT, **GREEDY, max_tokens=40, output_format=Sluice)
    assert reply.parsed_output.model_dump() in POSITIONS


def test_a_final_assistant_turn_is_continued(quick, messages):
    turns = [*ASK, {"role": "assistant", "content": "Once upon"}]
    reply = messages.create(model=QUICK, messages=turns, max_tokens=12, **GREEDY)
    assert reply.content[0].text == by_chat(quick, turns, continue_final_message=True)[0]


def test_a_coding_agents_request(quick):
    def send(conversation):
        billing = {"type": "text", "text": f"x-anthropic-billing-header: cch={conversation};"}
        return quick.send(
            f"{PATH}?beta=true",
            {"anthropic-beta": "interleaved-thinking-2025-05-14"},
            system=[
                billing,
                {"type": "text", "text": SYSTEM * 9, "cache_control": {"type": "ephemeral"}},
            ],
            messages=[*ASK, {"role": "system", "content": "Be brief."}],
            tools=[{"type": "web_search_20250305", "name": "web_search", "max_uses": 8}, SLUICE],
            thinking={"type": "enabled", "budget_tokens": 31999},
            context_management={"edits": [{"type": "clear_thinking_20251015"}]},
            metadata={"user_id": "u"},
            max_tokens=32000,
            stop_sequences=["e", "a", "o"],
        )

    assert ignored(send("1a")) == {
        *("system.x-anthropic-billing-header", "system.cache_control", "context_management"),
        *("tools.web_search_20250305", "thinking"),
    }
    assert send("2b").json()["usage"]["input_tokens"] <= 16


def test_overflow_is_in_the_words_that_agents_look_for(variants):
    short = variants("short")
    for words, ending in ((600, r": 6\d\d tokens > 512 maximum"), (99999, "")):
        with (
            client_of(short) as client,
            pytest.raises(anthropic.BadRequestError, match=f"prompt is too long{ending}"),
        ):
            client.messages.create(
                model="short", max_tokens=9, messages=[{"role": "user", "content": "sea " * words}]
            )
    full = short.post(PATH, messages=ASK, max_tokens=32000, ignore_eos=True)
    assert full["stop_reason"] == "model_context_window_exceeded"


@pytest.mark.parametrize(
    ("fields", "status", "kind", "words"),
    [
        ({"model": "claude"}, 404, "not_found_error", "Served"),
        ({"max_tokens": None}, 400, "invalid_request_error", "max_tokens"),
        ({"mcp_servers": [{}]}, 400, "invalid_request_error", "use tools"),
        (
            {
                "tools": [{"type": "bash_20250124", "name": "bash"}],
                "tool_choice": {"type": "tool", "name": "bash"},
            },
            *(400, "invalid_request_error", "bash_20250124"),
        ),
    ],
)
def test_errors_have_its_shape(quick, fields, status, kind, words):
    error = quick.refusal(PATH, status, **PROMPT | {"max_tokens": 1} | fields)
    assert (error["type"], words in error["message"]) == (kind, True), error


def test_thinking_is_off_unless_asked_for_and_comes_back_when_omitted(thinker):
    model = thinker.client.models.list().data[0].id
    request = {"model": model, "messages": ASK, "max_tokens": 9, "extra_body": {"seed": 1}}
    call = {"type": "tool_use", "id": "c", "name": "f", "input": {}}
    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c"}]}
    with client_of(thinker) as client:
        assert [each.type for each in both_ways(client.messages, **request).content] == ["text"]
        thinking = {"type": "enabled", "budget_tokens": 4}
        shown, hidden = (
            both_ways(client.messages, **request, thinking=thinking | {"display": how}).content
            for how in ("summarized", "omitted")
        )
        assert (bool(shown[0].thinking), hidden[0].thinking, shown[1]) == (True, "", hidden[1])
        counts = [
            client.messages.count_tokens(
                model=model,
                messages=[*ASK, {"role": "assistant", "content": [*given, call]}, result],
            ).input_tokens
            for given in (shown[:1], hidden[:1], [])
        ]
    assert counts[0] == counts[1] > counts[2]
