"""A JSON list of calls after one marker."""

import hashlib
import re

from backends.chat.tool_format import ToolFormat


def _call_id(given: str) -> str:
    """Mistral's templates insist on nine letters or digits."""
    if re.fullmatch(r"[A-Za-z0-9]{9}", given):
        return given
    return hashlib.sha256(given.encode()).hexdigest()[:9]


FORMAT = ToolFormat(
    "mistral", marker="[TOOL_CALLS]", before="[", between=", ", after="]", call_id=_call_id
)
