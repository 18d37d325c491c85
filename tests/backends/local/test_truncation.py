import pytest
from hypothesis import given
from hypothesis import strategies as st

from backends.local.truncation import newest_turns
from tests.support.server import CHAT

SYSTEM = {"role": "system", "content": "Answer briefly."}
LAST = {"role": "user", "content": "And now?"}


def turn(number):
    call = {"id": f"c{number}", "function": {"name": "tide", "arguments": "{}"}}
    return [
        {"role": "user", "content": f"When is high water on day {number}?"},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call["id"], "content": "noon"},
        {"role": "assistant", "content": "At noon."},
    ]


def history(turns):
    return [SYSTEM, *(message for number in turns for message in turn(number)), LAST]


@pytest.fixture(scope="module")
def short(tiny_server):
    return tiny_server("short")


def ask(server, messages, **body):
    settings = {"max_tokens": 8, "temperature": 0, "logprobs": True} | body
    return server.post(CHAT, messages=messages, **settings)


def length(server, messages):
    return server.post("/tokenize", messages=messages)["count"]


@pytest.mark.parametrize("turns", [20, 1000])
def test_just_enough_of_the_oldest_turns_are_dropped(short, turns):
    reply = ask(short, history(range(turns)), truncation="auto")
    dropped, rest = divmod(reply["context"]["dropped_messages"], 4)
    kept = history(range(dropped, turns))
    assert rest == 0
    assert length(short, kept) <= 488 < length(short, history(range(dropped - 1, turns)))
    assert reply["context"] == {
        "compressed": True,
        "prompt_tokens": length(short, kept),
        "max_context": 512,
        "budget": 512 - 8 - 16,
        "strategy": "drop_oldest_turns",
        "dropped_messages": 4 * dropped,
    }
    assert reply["usage"]["prompt_tokens"] == length(short, kept)
    assert reply["choices"] == ask(short, kept)["choices"]


def test_a_chat_that_fits_is_left_alone(short):
    context = ask(short, history([1]), truncation="auto")["context"]
    assert (context["compressed"], context["dropped_messages"]) == (False, 0)
    assert "context" not in ask(short, history([1]))


def test_a_stream_reports_it_too(short):
    chunks = short.stream(CHAT, messages=history(range(20)), truncation="auto", max_tokens=8)
    assert any(chunk.get("context", {}).get("compressed") for chunk in chunks)


def test_overflow_is_otherwise_refused(short):
    endless = [*history([1]), {"role": "user", "content": "word " * 600}]
    for body in ({"messages": history(range(20))}, {"messages": endless, "truncation": "auto"}):
        assert short.refusal(CHAT, **body)["code"] == "context_length_exceeded"


def test_the_last_turn_may_use_the_margin(short):
    last = {"role": "user", "content": "word " * 300}
    room = 512 - length(short, [SYSTEM, last])
    reply = ask(short, [SYSTEM, *turn(1), last], truncation="auto", max_tokens=room)
    assert reply["context"]["dropped_messages"] == 4


@pytest.mark.parametrize(("max_tokens", "reserved"), [(200, 200), (32000, 256)])
def test_a_reply_takes_at_most_half_of_the_context_from_the_history(
    tiny_server, max_tokens, reserved
):
    reply = ask(tiny_server("truncating"), history(range(20)), max_tokens=max_tokens)
    assert reply["context"]["budget"] == 512 - reserved - 12


def test_the_config_sets_the_default_and_the_reserve(tiny_server):
    server = tiny_server("truncating")
    assert ask(server, history(range(20)), max_tokens=None)["context"]["budget"] == 400
    server.refusal(CHAT, messages=history(range(20)), truncation="disabled")


@given(
    st.lists(st.sampled_from(["system", "developer", "user", "assistant", "tool"])),
    st.integers(0, 30),
)
def test_it_equals_dropping_turns_one_by_one(roles, room):
    messages = [{"role": role, "content": index} for index, role in enumerate(roles)]
    expected = messages
    for start in (index for index, role in enumerate(roles) if role == "user"):
        if len(expected) > room:
            system = [each for each in messages[:start] if each["role"] in ("system", "developer")]
            expected = system + messages[start:]
    assert newest_turns(messages, lambda kept: len(kept) <= room) == expected


@pytest.mark.parametrize(("room", "most"), [(10, 4200), (2000, 16 * 4096), (4095, 16 * 4096)])
def test_the_work_is_not_quadratic(room, most):
    measured = []

    def fits(kept):
        measured.append(len(kept))
        return len(kept) <= room

    assert len(newest_turns([LAST] * 4096, fits)) == room
    assert sum(measured) < most
