"""A JSON list of calls after one marker; in later models, a marker and `[ARGS]` for each call."""

import hashlib
import re

from backends.chat.formats.reasoning_format import ReasoningFormat
from backends.chat.formats.tool_format import ToolFormat


def _call_id(given: str) -> str:
    """Return an id of nine letters or digits, on which Mistral's templates insist."""
    if re.fullmatch(r"[A-Za-z0-9]{9}", given):
        return given
    return hashlib.sha256(given.encode()).hexdigest()[:9]


FORMAT = ToolFormat(
    "mistral",
    marker="[TOOL_CALLS]",
    before="[",
    heads=('{"name": "$name", "arguments": ',),
    tails=("}", ', "id": "$id"}'),
    between=", ",
    after="]",
    call_id=_call_id,
)
VARIANTS = (
    ToolFormat(
        "mistral-args",
        marker="[TOOL_CALLS]",
        heads=("$name[ARGS]", "$name[CALL_ID]$id[ARGS]"),
        between="[TOOL_CALLS]",
        call_id=_call_id,
    ),
)
REASONING = ReasoningFormat("mistral", "[THINK]", "[/THINK]")
