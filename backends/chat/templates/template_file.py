"""Reads a chat template that the operator supplies."""

from __future__ import annotations

import contextlib
from typing import Any

from jinja2 import TemplateSyntaxError

from backends.chat.templates.probe import QUESTION, TOOLS
from backends.chat.templates.traits import in_parts
from backends.contract.errors import StartupError
from backends.contract.json_text import parse_json_text
from backends.text.files import read_text

_TOKENS = dict.fromkeys(("bos_token", "eos_token", "unk_token", "pad_token"), "")


def read_template(path: str) -> str | dict[str, str]:
    """Jinja, or JSON that holds one template or several named ones, as a tokenizer's files do."""
    text = read_text(path)
    try:
        document = parse_json_text(text)
    except ValueError as error:
        if path.lower().endswith(".json"):
            raise StartupError(f"{path} is not valid JSON: {error}") from error
        document = text
    found = _templates_in(document)
    if not found or not all(isinstance(each, str) for each in found.values()):
        raise StartupError(f"{path} is JSON, but has no chat_template")
    if not (used := [found[name] for name in ("default", "tool_use") if name in found]):
        raise StartupError(f"{path} has no template named default or tool_use")
    for template in used:
        _check(path, template)
    return found["default"] if len(found) == 1 and "default" in found else found


def _templates_in(document: Any) -> dict[str, Any]:
    if isinstance(document, dict) and not document.keys() & {"default", "tool_use"}:
        document = document.get("chat_template")
    if isinstance(document, list):
        entries = (each for each in document if isinstance(each, dict))
        return {str(each.get("name")): each.get("template") for each in entries}
    return document if isinstance(document, dict) else {"default": document}


def _check(path: str, template: str) -> None:
    from transformers.utils.chat_template_utils import render_jinja_template

    try:
        render_jinja_template([], chat_template=template)
    except TemplateSyntaxError as error:
        raise StartupError(f"{path}, line {error.lineno}: {error.message}") from error
    if not template.strip():
        raise StartupError(f"the chat template {path} is empty")
    for messages in ([QUESTION], in_parts([QUESTION])):
        for tools in (None, TOOLS):
            # A template may refuse with any exception.
            with contextlib.suppress(Exception):
                [prompt], _ = render_jinja_template(
                    [messages], tools, chat_template=template, add_generation_prompt=True, **_TOKENS
                )
                if QUESTION["content"] in prompt:
                    return
    raise StartupError(
        f"{path} is no chat template: a user's message does not appear in its output"
    )
