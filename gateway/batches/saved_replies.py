"""Reads the bodies of saved replies, and finds where two of them part. Any JSON may come."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from typing import Any

from backends.contract.output import Delta
from gateway.http.documents import Json

# The keys of the texts that a model has written, in the order in which it writes them.
_TEXT_KEYS = ("reasoning", "content", "text", "name", "arguments", "input")
# These depend on the server's state and settings, or are compared apart. They are whole paths,
# since a client may give a question or an option any of these names.
_VARYING_PATHS = re.compile(
    r"""body\.(
        created | created_at | completed_at | model | timings | store | receipt
        | system_fingerprint | compute_mode | weight_version
        | usage\.(prompt|input)_tokens_details\.cached_tokens
        | output\[\d+\]\.encrypted_content
    )""",
    re.VERBOSE,
)
_SHOWN_CHARACTERS = 30


def texts_in(body: Json) -> list[list[str]]:
    """Return the reasoning, the answer and the calls of each choice."""
    choices = body.get("choices")
    if not isinstance(choices, list):
        choices = [body.get("output")]
    return [list(_texts(choice)) for choice in choices]


def _texts(node: Any) -> Iterator[str]:
    if isinstance(node, list):
        for item in node:
            yield from _texts(item)
    elif isinstance(node, dict):
        yield from (node[key] for key in _TEXT_KEYS if isinstance(node.get(key), str))
        for key, item in node.items():
            if key != "logprobs":
                yield from _texts(item)


def first_other_token(saved: Json, made: Json, deltas: Sequence[Delta]) -> str | None:
    """Describe the first token whose text a saved reply lacks, if there is one."""
    choices = zip(texts_in(saved), texts_in(made), strict=False)
    for index, (saved_texts, made_texts) in enumerate(choices):
        theirs = "".join(saved_texts)
        ours = "".join(made_texts)
        if theirs != ours:
            same = len(os.path.commonprefix([theirs, ours]))  # noqa: RUF071 - no paths
            own = [delta for delta in deltas if delta.index == index]
            number = _token_at(len(ours) - same, own)
            ahead = slice(same, same + _SHOWN_CHARACTERS)
            where = f"token {number} of choice {index}"
            return f"at {where} it has {theirs[ahead]!r}, and the model {ours[ahead]!r}"
    return None


def _token_at(characters: int, deltas: Sequence[Delta]) -> int:
    """Return the number of the token that lies so many characters before a choice's end.

    The start would not do, since an echo may come before the reply.
    """
    number = sum(len(delta.tokens) for delta in deltas)
    for delta in reversed(deltas):
        calls = (f"{call.name or ''}{call.arguments}" for call in delta.tool_calls)
        characters -= len(delta.reasoning) + len(delta.text) + sum(map(len, calls))
        if characters <= 0:
            break
        number -= len(delta.tokens)
    return max(1, number)


def first_difference(saved: Any, made: Any, path: str = "body") -> str | None:
    """Name the first field in which two replies differ, if there is one."""
    if _VARYING_PATHS.fullmatch(path):
        return None
    if isinstance(saved, dict) and isinstance(made, dict):
        pairs = [(saved.get(key), made.get(key), _path_to(key, path)) for key in saved | made]
    elif isinstance(saved, list) and isinstance(made, list) and len(saved) == len(made):
        pairs = [(item, made[index], f"{path}[{index}]") for index, item in enumerate(saved)]
    # To Python, true is 1.
    elif saved == made and isinstance(saved, bool) == isinstance(made, bool):
        return None
    else:
        return f"{path!r} is {saved!r:.60}, and the model's {made!r:.60}"
    return next(filter(None, (first_difference(*pair) for pair in pairs)), None)


def _path_to(key: str, parent: str) -> str:
    return f"{parent}.{key:.60}" if key.isidentifier() else f"{parent}[{key!r:.60}]"
