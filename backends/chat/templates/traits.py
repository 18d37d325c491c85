"""Finds out at load what one template can write, and what it would leave out."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, cast

from backends.chat.formats.families import hermes
from backends.chat.formats.reasoning_format import ReasoningFormat
from backends.chat.formats.tool_format import ToolFormat
from backends.chat.messages.normalising import TemplateMessage, in_parts, with_reasoning
from backends.chat.templates.format_detection import find_reasoning_format, find_tool_format
from backends.chat.templates.samples import (
    ANSWER,
    ARGUMENT,
    FOLLOW_UP,
    OTHER_SYSTEM,
    QUESTION,
    REASONING_TEXT,
    RESULT,
    RESULT_TEXT,
    SECOND_RESULT,
    SYSTEM,
    TOOL_NAME,
    TOOL_WITH_DEFINITIONS,
    TOOLS,
    tool_call_message,
)
from backends.contract.messages import Role

# The variables with which templates turn reasoning on and off.
SWITCHES = ("enable_thinking", "thinking", "think", "enable_reasoning")
_USUAL_EFFORTS = ("low", "medium", "high")
_ALL_EFFORTS = ("minimal", *_USUAL_EFFORTS, "xhigh", "max")
_TEXT_BESIDE_CALL = "Let me look."


@dataclass(frozen=True, kw_only=True)
class Traits:
    """What one template needs, and what it shows of a conversation."""

    source: str
    # What it makes of conversations with every role.
    sample: str
    # None if the template has no format that we know.
    tool_format: ToolFormat | None
    reasoning_format: ReasoningFormat | None
    # Those of `SWITCHES`, and those values of `reasoning_effort`, that it reads.
    switches: tuple[str, ...]
    efforts: tuple[str, ...]
    works_without_tools: bool
    # Content must be a list of parts.
    needs_parts: bool
    needs_arguments_as_text: bool
    # Each tool must have a description and parameters.
    needs_tool_details: bool
    # The user and the assistant must take turns.
    needs_alternation: bool
    # It puts the text beside a tool call after the call's result.
    misplaces_text: bool
    shows_first_system: bool
    # Even if the last message is not the user's.
    shows_system_before_results: bool
    shows_later_system: bool
    shows_developer: bool
    shows_names: bool
    shows_tools: bool
    shows_whole_schemas: bool
    shows_calls: bool
    shows_several_calls: bool
    # Where the model wrote it: before their results.
    shows_text_beside_calls: bool
    shows_reasoning_beside_calls: bool
    shows_results: bool

    @property
    def tool_format_in_use(self) -> ToolFormat:
        """Its own format, or else the generic one that we teach the model in the prompt."""
        return self.tool_format or hermes.FORMAT


class _Probe:
    """Renders samples in a shape that one template accepts. A refusal gives an empty prompt."""

    def __init__(self, apply: Callable[..., Any]) -> None:
        self._apply = apply
        self._required_variables: dict[str, Any] = {}
        self.needs_parts = False
        if not (self.shows(QUESTION) or self.shows(QUESTION, tools=TOOLS)):
            # Some vision templates loop over parts, and so would lose a plain string.
            self.needs_parts = True
        self.works_without_tools = self.shows(QUESTION)
        if not self.works_without_tools:
            self._required_variables["tools"] = TOOLS

    def render(self, messages: Sequence[TemplateMessage], **variables: Any) -> str:
        variables = {"add_generation_prompt": True, **self._required_variables, **variables}
        if self.needs_parts:
            messages = in_parts(messages)
        try:
            return str(self._apply(messages, **variables))
        except Exception:  # A template may refuse with any exception.
            return ""

    def shows(self, *messages: TemplateMessage, **variables: Any) -> bool:
        """Tell whether the text of each of these messages reaches the prompt."""
        prompt = self.render(messages, **variables)
        return all(str(message["content"]) in prompt for message in messages)

    def before_question(self, *messages: TemplateMessage, **variables: Any) -> str:
        """Render these messages, and then the sample question."""
        return self.render([*messages, QUESTION], **variables)

    def with_tools(self, *messages: TemplateMessage) -> str:
        """Render the sample tools and question, and then these messages."""
        return self.render([QUESTION, *messages], tools=TOOLS)


def probe_traits(source: str, apply: Callable[..., Any], added_tokens: Collection[str]) -> Traits:
    """Find a template's traits by rendering samples. `apply` renders messages with it."""
    probe = _Probe(apply)
    as_text = _needs_arguments_as_text(probe)
    switches = _switches(probe)

    one_call = tool_call_message(as_text=as_text)
    two_calls = tool_call_message(2, as_text=as_text)
    reasoned_call = with_reasoning(one_call, REASONING_TEXT)
    explained_call = reasoned_call | {"content": _TEXT_BESIDE_CALL}

    with_one_call = probe.with_tools(one_call, RESULT)
    with_two_calls = probe.with_tools(two_calls, RESULT, SECOND_RESULT)
    with_text = probe.with_tools(explained_call, RESULT, ANSWER, FOLLOW_UP)
    before_result, _, after_result = with_text.partition(RESULT_TEXT)
    plain_sample = probe.before_question(SYSTEM, QUESTION, ANSWER)
    tool_sample = probe.with_tools(one_call, RESULT, ANSWER, FOLLOW_UP)
    bare_tool = {"type": "function", "function": {"name": "f"}}
    return Traits(
        source=source,
        sample=plain_sample + tool_sample,
        tool_format=find_tool_format(probe.render, added_tokens, as_text=as_text),
        reasoning_format=find_reasoning_format(probe.render, switches),
        switches=switches,
        efforts=_efforts(probe),
        works_without_tools=probe.works_without_tools,
        needs_parts=probe.needs_parts,
        needs_arguments_as_text=as_text,
        needs_tool_details=not probe.before_question(tools=[bare_tool]),
        needs_alternation=not probe.shows(QUESTION, FOLLOW_UP),
        misplaces_text=_TEXT_BESIDE_CALL in after_result,
        shows_first_system=probe.shows(SYSTEM, QUESTION),
        shows_system_before_results=probe.shows(SYSTEM, QUESTION, ANSWER),
        shows_later_system=_shows_later_system(probe),
        shows_developer=_shows_developer(probe),
        shows_names="Probeson" in probe.render([QUESTION | {"name": "Probeson"}]),
        shows_tools=TOOL_NAME in probe.with_tools(),
        shows_whole_schemas=ARGUMENT in probe.before_question(tools=[TOOL_WITH_DEFINITIONS]),
        shows_calls=ARGUMENT in with_one_call,
        shows_several_calls=with_two_calls.count(ARGUMENT) > 1,
        shows_text_beside_calls=_TEXT_BESIDE_CALL in before_result,
        shows_reasoning_beside_calls=REASONING_TEXT in probe.with_tools(reasoned_call, RESULT),
        shows_results=RESULT_TEXT in with_one_call,
    )


def _needs_arguments_as_text(probe: _Probe) -> bool:
    if ARGUMENT in probe.with_tools(tool_call_message(), RESULT):
        return False
    return ARGUMENT in probe.with_tools(tool_call_message(as_text=True), RESULT)


def _switches(probe: _Probe) -> tuple[str, ...]:
    switches = []
    for name in SWITCHES:
        on = probe.before_question(**{name: True})
        off = probe.before_question(**{name: False})
        if on != off:
            switches.append(name)
    return tuple(switches)


def _efforts(probe: _Probe) -> tuple[str, ...]:
    prompts = {effort: probe.before_question(reasoning_effort=effort) for effort in _ALL_EFFORTS}
    if len(set(prompts.values()) - {""}) < 2:
        return ()
    made_up = probe.before_question(reasoning_effort="probing")
    # A template that prints any word does not say which ones the model knows.
    if "probing" in made_up:
        return _USUAL_EFFORTS
    return tuple(
        effort
        for effort, prompt in prompts.items()
        if prompt and (prompt != made_up or effort in _USUAL_EFFORTS)
    )


def _shows_later_system(probe: _Probe) -> bool:
    if not probe.shows(SYSTEM, OTHER_SYSTEM, QUESTION, ANSWER, SYSTEM, FOLLOW_UP):
        return False
    return probe.shows(QUESTION, ANSWER, SYSTEM, FOLLOW_UP, OTHER_SYSTEM)


def _shows_developer(probe: _Probe) -> bool:
    as_developer = probe.before_question(SYSTEM | {"role": "developer"})
    if str(SYSTEM["content"]) not in as_developer:
        return False
    # Some templates print any role's name, which the model has never seen.
    as_unknown_role = probe.before_question(SYSTEM | {"role": cast(Role, "stranger")})
    return as_developer != as_unknown_role.replace("stranger", "developer")
