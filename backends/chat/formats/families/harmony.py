"""gpt-oss: a reply is several messages, each in a channel. A call is the last of them."""

from backends.chat.formats.reasoning_format import ReasoningFormat
from backends.chat.formats.tool_format import ToolFormat

_NEXT_MESSAGE = "<|end|><|start|>assistant"
_RECIPIENT = " to=functions.$name"
_TYPES = (" json", " <|constrain|>json", "")

FORMAT = ToolFormat(
    "harmony",
    marker="",
    bare=True,
    # The template names the recipient before the channel; the model mostly does so after it.
    heads=tuple(
        f"{address}{kind}<|message|>"
        for channel in ("<|channel|>commentary", "<|channel|>analysis")
        for address in (_RECIPIENT + channel, channel + _RECIPIENT)
        for kind in _TYPES
    ),
)
REASONING = ReasoningFormat(
    "harmony",
    "<|channel|>analysis<|message|>",
    _NEXT_MESSAGE,
    answer_opens=(
        "<|channel|>final<|message|>",
        "<|channel|>final <|constrain|>json<|message|>",
        "<|channel|>final <|constrain|>JSON<|message|>",
        "<|channel|>commentary<|message|>",
    ),
    answer_close=_NEXT_MESSAGE,
    framing="always",
)
