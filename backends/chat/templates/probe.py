"""Sample conversations, and the formats in which a template writes them."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Callable, Collection
from typing import Any, TypeAlias

from backends.chat.formats.families import REASONING_FORMATS, TOOL_FORMATS
from backends.chat.formats.reasoning_format import ReasoningFormat
from backends.chat.formats.tool_format import ToolFormat
from backends.chat.messages.normalising import (
    REASONING_KEYS,
    TemplateFunctionCall,
    TemplateMessage,
    TemplateToolCall,
    with_reasoning,
)
from backends.chat.parsing.parameters import TEXT, Parameters
from backends.chat.parsing.parser import ReplyParser
from backends.chat.parsing.shape import ReasoningState, ReplyShape
from backends.chat.schemas import MALFORMED
from backends.contract.messages import Role
from backends.contract.output import Delta

# From messages and the template's variables to a prompt; to nothing if the template refuses.
Render: TypeAlias = Callable[..., str]

TOOL_NAME, HARBOUR = "probe_tide", "Probeport"
_ARGUMENTS = {"harbour": HARBOUR}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": TOOL_NAME,
            "description": "The tide.",
            "parameters": {
                "type": "object",
                "properties": {"harbour": {"type": "string", "description": "Its name."}},
                "required": ["harbour"],
            },
        },
    }
]


def says(role: Role, text: str) -> TemplateMessage:
    return {"role": role, "content": text}


QUESTION, ANSWER = says("user", "When is high tide?"), says("assistant", "At four.")
RESULT = says("tool", "16:20") | {"tool_call_id": "probe0001"}
PROBING_THOUGHT = "A probing thought."


def calling(count: int = 1, *, as_text: bool = False) -> TemplateMessage:
    function: TemplateFunctionCall = {
        "name": TOOL_NAME,
        "arguments": json.dumps(_ARGUMENTS) if as_text else _ARGUMENTS,
    }
    calls: list[TemplateToolCall] = [
        {"id": f"probe000{number}", "type": "function", "function": function}
        for number in range(1, count + 1)
    ]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def find_tool_format(
    render: Render, tokens: Collection[str], *, as_text: bool = False
) -> ToolFormat | None:
    """None if the template knows no tools, or writes calls in a way that we do not parse.
    `tokens` are those that were added to the vocabulary."""
    prompt = render([QUESTION], tools=TOOLS)
    whole = render([QUESTION, calling(as_text=as_text)], tools=TOOLS, add_generation_prompt=False)
    if HARBOUR not in whole:
        # It writes no past calls, so only its instructions or the model's own tokens can tell.
        marked = [each for each in TOOL_FORMATS if TOOL_NAME in prompt and not each.bare]
        found = (each for seen in (prompt, tokens) for each in marked if each.marker in seen)
        return next(found, None)
    shared = len(os.path.commonprefix([prompt, whole]))  # noqa: RUF071 - no paths
    replies = whole.rpartition(str(QUESTION["content"]))[2], whole[shared:]
    return next((each for each in TOOL_FORMATS if _parses_back(each, replies[each.bare])), None)


def _parses_back(form: ToolFormat, reply: str) -> bool:
    tools = {TOOL_NAME: Parameters(others=TEXT)}
    parser = ReplyParser(ReplyShape(ReasoningState.NEVER, None, form, tools))
    parser.push(reply, delta := Delta(), last=True)
    with contextlib.suppress(ValueError):
        calls = [(call.name, json.loads(call.arguments)) for call in delta.tool_calls]
        return parser.closed_calls and calls == [(TOOL_NAME, _ARGUMENTS)]
    return False


def find_thought_format(render: Render, switches: Collection[str]) -> ReasoningFormat | None:
    """The one that the template writes, asks for, or takes out of earlier answers."""
    on, off = (dict.fromkeys(switches, value) for value in (True, False))
    seen = "".join(
        [
            render([QUESTION], **on),
            render([QUESTION], **off),
            render(
                [QUESTION, with_reasoning(ANSWER, PROBING_THOUGHT)],
                add_generation_prompt=False,
                **on,
            ),
            render(
                [QUESTION, with_reasoning(calling(), PROBING_THOUGHT), RESULT], tools=TOOLS, **on
            ),
        ]
    )
    for form in REASONING_FORMATS:
        is_framed = not form.answer_opens or form.answer_opens[0] in seen
        if is_framed and (form.open in seen or form.close in seen):
            return form
    for form in (each for each in REASONING_FORMATS if not each.answer_opens):
        earlier = says("assistant", form.write("A thought.") + "An answer.")
        prompt = render([QUESTION, earlier, QUESTION, ANSWER, QUESTION])
        if "An answer." in prompt and "A thought." not in prompt:
            return form
    return None


def declared_thought_format(response_template: Any) -> ReasoningFormat | None:
    """From a tokenizer's description of replies. That describes calls too, but by patterns that
    only read them, from which neither a grammar nor an earlier turn can be written."""
    with contextlib.suppress(*MALFORMED):
        fields = response_template["fields"]
        [field] = [fields[key] for key in REASONING_KEYS if key in fields]
        if all(field[end] and isinstance(field[end], str) for end in ("open", "close")):
            return ReasoningFormat("declared", field["open"], field["close"])
    return None
