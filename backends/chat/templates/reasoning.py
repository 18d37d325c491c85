"""Switches reasoning on and off, and finds out how far a prompt has got with it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from backends.chat.formats.reasoning_format import ReasoningFormat
from backends.chat.parsing.shape import ReasoningState
from backends.chat.templates.traits import SWITCHES, Traits
from backends.contract.request import Chat


def wanted_switch(chat: Chat, defaults: Mapping[str, Any]) -> bool | None:
    """Return whether the request, or else the server, wants reasoning. None if neither says."""
    if isinstance(chat.thinking, bool):
        return chat.thinking
    requested = _switch_in(chat.template_kwargs)
    if requested is not None:
        return requested
    if chat.reasoning_effort or chat.thinking_budget:
        return True
    return _switch_in(defaults)


def _switch_in(variables: Mapping[str, Any]) -> bool | None:
    for name in SWITCHES:
        value = variables.get(name)
        if isinstance(value, bool):
            return value
    return None


def has_opened(prompt: str, reasoning_format: ReasoningFormat) -> bool:
    """Tell whether a prompt ends with the tag that opens reasoning."""
    return prompt.rstrip().endswith(reasoning_format.open)


def _has_closed(prompt: str, reasoning_format: ReasoningFormat) -> bool:
    if reasoning_format.close == reasoning_format.answer_close:
        # Every message ends as reasoning does, so the ending says nothing.
        return False
    return prompt.rstrip().endswith(reasoning_format.close)


def switched_off(prompt: str, traits: Traits) -> str:
    """Return a prompt after which the model does not reason.

    Where the template has no switch of its own, empty reasoning does the same.
    """
    reasoning_format = traits.reasoning_format
    if reasoning_format is None or _has_closed(prompt, reasoning_format):
        return prompt
    if has_opened(prompt, reasoning_format):
        return prompt + reasoning_format.ending()
    if traits.switches:
        return prompt
    return prompt + reasoning_format.write("")


def reasoning_state(
    prompt: str, reasoning_format: ReasoningFormat | None, switch: bool | None
) -> ReasoningState:
    """Return whether the reply to a prompt is, or may start with, reasoning."""
    if reasoning_format is None:
        return ReasoningState.NEVER
    if has_opened(prompt, reasoning_format):
        return ReasoningState.OPEN
    if switch is False or _has_closed(prompt, reasoning_format):
        return ReasoningState.NEVER
    return ReasoningState.MAY_OPEN
