"""Switches thinking on and off, and finds out how far a prompt has got with it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from backends.chat.formats.reasoning_format import ReasoningFormat
from backends.chat.messages.normalising import REASONING_KEY, TemplateMessage
from backends.chat.parsing.shape import ReasoningState
from backends.chat.templates.traits import SWITCHES, Traits
from backends.contract.request import Chat


def wanted_switch(chat: Chat, defaults: Mapping[str, Any]) -> bool | None:
    """Asking for an effort or a budget is asking for thought."""

    def among(variables: Mapping[str, Any]) -> list[Any]:
        return [variables.get(name) for name in SWITCHES]

    implied = True if chat.reasoning_effort or chat.thinking_budget else None
    wishes = [chat.thinking, *among(chat.template_kwargs), implied, *among(defaults)]
    return next((each for each in wishes if isinstance(each, bool)), None)


def ends_with(text: str, tag: str) -> bool:
    return text.rstrip().endswith(tag)


def _is_closed(prompt: str, form: ReasoningFormat) -> bool:
    # Where every message ends as a thought does, the ending says nothing.
    return form.close != form.answer_close and ends_with(prompt, form.close)


def switched_off(prompt: str, traits: Traits) -> str:
    """Where the template has no switch of its own, an empty thought does the same."""
    form = traits.reasoning_format
    if form is None or _is_closed(prompt, form):
        return prompt
    if ends_with(prompt, form.open):
        return prompt + form.ending()
    return prompt if traits.switches else prompt + form.write("")


def thinking_after(
    prompt: str, form: ReasoningFormat | None, switch: bool | None
) -> ReasoningState:
    if form and ends_with(prompt, form.open):
        return ReasoningState.OPEN
    is_over = form is None or switch is False or _is_closed(prompt, form)
    return ReasoningState.NEVER if is_over else ReasoningState.MAY_OPEN


@dataclass(frozen=True)
class Begun:
    """A message to continue. Templates close or drop thoughts, so we write a `thought` here."""

    thought: str | None
    answer: str

    @staticmethod
    def of(message: TemplateMessage, form: ReasoningFormat | None) -> Begun:
        text, thought = message["content"], message.get(REASONING_KEY)
        if not isinstance(text, str):
            return Begun(thought, text[-1].get("text", ""))
        if form and thought is None and message["role"] == "assistant":
            if form.close in text and form.open in text:
                return Begun(None, text.partition(form.close)[2].lstrip())
            if text.lstrip().startswith(form.open):
                return Begun(text.lstrip().removeprefix(form.open), "")
        return Begun(form.padding + thought if form and thought else thought, text)

    @property
    def is_thinking(self) -> bool:
        return self.thought is not None and not self.answer

    def after(self, prompt: str, form: ReasoningFormat) -> str:
        """`prompt` opens the turn."""
        thought = self.thought or ""
        thought = thought.lstrip() if ends_with(prompt, form.open) else form.open + thought
        if self.is_thinking:
            return prompt + thought
        return prompt + thought + form.ending() + "".join(form.answer_opens[:1]) + self.answer
