"""Finds out at load what one template can write, and what it would leave out."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, cast

from backends.chat.formats.reasoning_format import ReasoningFormat
from backends.chat.formats.tool_format import ToolFormat
from backends.chat.messages.normalising import TemplateMessage, with_reasoning
from backends.chat.templates.probe import (
    ANSWER,
    HARBOUR,
    PROBING_THOUGHT,
    QUESTION,
    RESULT,
    TOOL_NAME,
    TOOLS,
    Render,
    calling,
    find_thought_format,
    find_tool_format,
    says,
)
from backends.contract.messages import Role

SWITCHES = ("enable_thinking", "thinking", "think", "enable_reasoning")
_USUAL_EFFORTS = ("low", "medium", "high")
_RULE, _OTHER_RULE = says("system", "Keep it short."), says("system", "Use metres.")
_FOLLOW_UP = says("user", "And low tide?")
_PARAMETERS = {
    "type": "object",
    "properties": {"harbour": {"anyOf": [{"$ref": "#/$defs/name"}]}},
    "$defs": {"name": {"const": HARBOUR}},
}
_WITH_DEFINITIONS = {
    "type": "function",
    "function": {"name": TOOL_NAME, "description": "The tide.", "parameters": _PARAMETERS},
}


@dataclass(frozen=True)
class Traits:
    source: str
    # What it makes of conversations with every role.
    sample: str
    # None stands for the generic rendering.
    tool_format: ToolFormat | None
    reasoning_format: ReasoningFormat | None
    # The variables that turn thinking on and off, and the values of `reasoning_effort`.
    switches: tuple[str, ...]
    efforts: tuple[str, ...]
    # Whether it renders a conversation that has no tools.
    chats: bool
    needs_parts: bool
    needs_arguments_as_text: bool
    needs_tool_details: bool
    needs_alternation: bool
    # Whether it puts the text beside a call after the call's result.
    misplaces_text: bool
    # Each of these says that the template shows something.
    first_system: bool
    system_before_results: bool
    later_system: bool
    developer: bool
    names: bool
    tools: bool
    whole_schemas: bool
    calls: bool
    several_calls: bool
    # Where the model wrote it: before their results.
    text_beside_calls: bool
    thought_beside_calls: bool
    results: bool


def in_parts(messages: Sequence[TemplateMessage]) -> list[TemplateMessage]:
    return [
        message | {"content": [{"type": "text", "text": message["content"]}]}
        if isinstance(message["content"], str)
        else message
        for message in messages
    ]


def probe_traits(source: str, apply: Callable[..., Any], tokens: Collection[str]) -> Traits:
    """`apply` renders messages with this template. `tokens` were added to the vocabulary."""
    needs_parts = False

    def render(messages: Sequence[TemplateMessage], **variables: Any) -> str:
        # A template may refuse with any exception.
        with contextlib.suppress(Exception):
            variables.setdefault("add_generation_prompt", True)
            return str(apply(in_parts(messages) if needs_parts else messages, **variables))
        return ""

    # A template for tools alone cannot do without them.
    usual: dict[str, Any] = {}

    def shows(*messages: TemplateMessage, **variables: Any) -> bool:
        prompt = render(messages, **usual | variables)
        return all(str(message["content"]) in prompt for message in messages)

    # Some vision templates loop over parts, and so would lose a plain string.
    needs_parts = not (shows(QUESTION) or shows(QUESTION, tools=TOOLS))
    if not (chats := shows(QUESTION)):
        usual["tools"] = TOOLS

    def asked(*messages: TemplateMessage, **variables: Any) -> str:
        return render([*messages, QUESTION], **usual | variables)

    def used(*messages: TemplateMessage) -> str:
        return render([QUESTION, *messages], tools=TOOLS)

    as_text = HARBOUR not in used(calling(), RESULT) and HARBOUR in used(
        calling(as_text=True), RESULT
    )
    call, two_calls = calling(as_text=as_text), calling(2, as_text=as_text)
    says_and_calls = with_reasoning(call, PROBING_THOUGHT) | {"content": "Let me look."}
    switches = tuple(each for each in SWITCHES if asked(**{each: True}) != asked(**{each: False}))
    # Some templates print any role's name, which the model has never seen.
    developer = asked(_RULE | {"role": "developer"})
    stranger = asked(_RULE | {"role": cast(Role, "stranger")})
    before_result, _, after_result = used(says_and_calls, RESULT, ANSWER, _FOLLOW_UP).partition(
        str(RESULT["content"])
    )
    return Traits(
        source,
        asked(_RULE, QUESTION, ANSWER) + used(call, RESULT, ANSWER, _FOLLOW_UP),
        find_tool_format(render, tokens, as_text=as_text),
        find_thought_format(_with(render, usual), switches),
        switches,
        _efforts(asked),
        chats=chats,
        needs_parts=needs_parts,
        needs_arguments_as_text=as_text,
        needs_tool_details=not asked(tools=[{"type": "function", "function": {"name": "f"}}]),
        needs_alternation=not shows(QUESTION, _FOLLOW_UP),
        misplaces_text="Let me look." in after_result,
        first_system=shows(_RULE, QUESTION),
        system_before_results=shows(_RULE, QUESTION, ANSWER),
        later_system=shows(_RULE, _OTHER_RULE, QUESTION, ANSWER, _RULE, _FOLLOW_UP)
        and shows(QUESTION, ANSWER, _RULE, _FOLLOW_UP, _OTHER_RULE),
        developer=str(_RULE["content"]) in developer
        and developer != stranger.replace("stranger", "developer"),
        names="Probeson" in render([QUESTION | {"name": "Probeson"}], **usual),
        tools=TOOL_NAME in used(),
        whole_schemas=HARBOUR in asked(tools=[_WITH_DEFINITIONS]),
        calls=HARBOUR in used(call, RESULT),
        several_calls=used(two_calls, RESULT, RESULT | {"tool_call_id": "probe0002"}).count(HARBOUR)
        > 1,
        text_beside_calls="Let me look." in before_result,
        thought_beside_calls=PROBING_THOUGHT in used(with_reasoning(call, PROBING_THOUGHT), RESULT),
        results=str(RESULT["content"]) in used(call, RESULT),
    )


def _with(render: Render, variables: dict[str, Any]) -> Render:
    return lambda messages, **more: render(messages, **variables | more)


def _efforts(asked: Callable[..., str]) -> tuple[str, ...]:
    levels = ("minimal", *_USUAL_EFFORTS, "xhigh", "max")
    prompts = {level: asked(reasoning_effort=level) for level in levels}
    made_up = asked(reasoning_effort="probing")
    if len(set(prompts.values()) - {""}) < 2:
        return ()
    # A template that prints any word does not say which ones the model knows.
    if "probing" in made_up:
        return _USUAL_EFFORTS
    return tuple(
        level
        for level, prompt in prompts.items()
        if prompt and (prompt != made_up or level in _USUAL_EFFORTS)
    )
