"""Sample messages and tools, which a template renders at load to show what it can write."""

from __future__ import annotations

import json

from backends.chat.messages.normalising import (
    TemplateFunctionCall,
    TemplateMessage,
    TemplateToolCall,
)

TOOL_NAME = "probe_tide"
# The value of the sample tool call's one argument.
ARGUMENT = "Probeport"
ARGUMENTS = {"harbour": ARGUMENT}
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
# A tool that has `ARGUMENT` only deep in its schema.
TOOL_WITH_DEFINITIONS = {
    "type": "function",
    "function": {
        "name": TOOL_NAME,
        "description": "The tide.",
        "parameters": {
            "type": "object",
            "properties": {"harbour": {"anyOf": [{"$ref": "#/$defs/name"}]}},
            "$defs": {"name": {"const": ARGUMENT}},
        },
    },
}

QUESTION_TEXT = "When is high tide?"
RESULT_TEXT = "16:20"
REASONING_TEXT = "A probing thought."

SYSTEM: TemplateMessage = {"role": "system", "content": "Keep it short."}
OTHER_SYSTEM: TemplateMessage = {"role": "system", "content": "Use metres."}
QUESTION: TemplateMessage = {"role": "user", "content": QUESTION_TEXT}
ANSWER: TemplateMessage = {"role": "assistant", "content": "At four."}
FOLLOW_UP: TemplateMessage = {"role": "user", "content": "And low tide?"}
RESULT: TemplateMessage = {"role": "tool", "content": RESULT_TEXT, "tool_call_id": "probe0001"}
SECOND_RESULT: TemplateMessage = {**RESULT, "tool_call_id": "probe0002"}


def tool_call_message(count: int = 1, *, as_text: bool = False) -> TemplateMessage:
    """Return a message with tool calls. With `as_text`, their arguments are JSON text."""
    function: TemplateFunctionCall = {
        "name": TOOL_NAME,
        "arguments": json.dumps(ARGUMENTS) if as_text else ARGUMENTS,
    }
    tool_calls: list[TemplateToolCall] = [
        {"id": f"probe000{number}", "type": "function", "function": function}
        for number in range(1, count + 1)
    ]
    return {"role": "assistant", "content": "", "tool_calls": tool_calls}
