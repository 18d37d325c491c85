"""Which tokens a Responses message is scored by, whatever backend its deltas come from."""

import pytest

from backends.contract.output import Delta, TokenInfo, ToolCall
from gateway.dialects.responses.message_tokens import MessageTokens

CALL = [ToolCall(0, "call_1", "read")]


def delta(spelling, **output):
    return Delta(tokens=[TokenInfo(1, spelling, logprob=-1.0)], **output)


END = delta(b"</s>", finish_reason="stop")
THOUGHT = [delta(b"<think>"), delta(b"Hm", reasoning="Hm"), delta(b"</think>"), delta(b"\n\n")]


@pytest.mark.parametrize(
    ("deltas", "expected"),
    [
        ([END], [b"</s>"]),
        ([*THOUGHT, END], []),
        ([*THOUGHT, delta(b"Yes", text="Yes"), END], [b"Yes", b"</s>"]),
        ([delta(b"<think>"), delta(b"</think>"), delta(b"Yes", text="Yes")], [b"Yes"]),
        ([*THOUGHT, delta(b"\xc3"), delta(b"\xa9", text="é")], [b"\xc3", b"\xa9"]),
        ([delta(b"<"), delta(b"x<", text="<x"), delta(b"y", text="<y")], [b"<", b"x<", b"y"]),
        ([delta(b"\xff"), delta(b"a", text="\ufffda")], [b"\xff", b"a"]),
        ([delta(b"A", text="A"), delta(b"\n"), delta(b"B", text="\nB")], [b"A", b"\n", b"B"]),
        (
            [delta(b"A", text="A"), delta(b"<call>"), delta(b"read", tool_calls=CALL), END],
            [b"A"],
        ),
    ],
)
def test_held_tokens_go_with_what_comes_out_next(deltas, expected):
    picker = MessageTokens()
    assert [token.bytes for each in deltas for token in picker.take(each)] == expected
