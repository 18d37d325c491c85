"""Reads a chat template that the operator supplies."""

from __future__ import annotations

import contextlib
from typing import Any

from jinja2 import TemplateSyntaxError

from backends.chat.messages.normalising import in_parts
from backends.chat.templates.samples import QUESTION, QUESTION_TEXT, TOOLS
from backends.contract.errors import StartupError
from backends.contract.json_text import parse_json_text
from backends.text.files import read_text

_TOKENS = dict.fromkeys(("bos_token", "eos_token", "unk_token", "pad_token"), "")


def read_template(path: str) -> str | dict[str, str]:
    """Read Jinja, or JSON with one template or several named ones, as tokenizers have them."""
    text = read_text(path)
    try:
        document = parse_json_text(text)
    except ValueError as error:
        if path.lower().endswith(".json"):
            raise StartupError(f"{path} is not valid JSON: {error}") from error
        document = text
    templates = _templates_in(document)
    if not templates or not all(isinstance(source, str) for source in templates.values()):
        raise StartupError(f"{path} is JSON, but has no chat_template")
    used = [templates[name] for name in ("default", "tool_use") if name in templates]
    if not used:
        raise StartupError(f"{path} has no template named default or tool_use")
    for template in used:
        _check(path, template)
    if templates.keys() == {"default"}:
        return str(templates["default"])
    return templates


def _templates_in(document: Any) -> dict[str, Any]:
    """Return the templates of a JSON document, by name."""
    if isinstance(document, dict) and not document.keys() & {"default", "tool_use"}:
        document = document.get("chat_template")
    if isinstance(document, list):
        entries = (entry for entry in document if isinstance(entry, dict))
        return {str(entry.get("name")): entry.get("template") for entry in entries}
    return document if isinstance(document, dict) else {"default": document}


def _check(path: str, template: str) -> None:
    """Refuse a template that does not compile, or that shows no user's message."""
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
                if QUESTION_TEXT in prompt:
                    return
    raise StartupError(
        f"{path} is no chat template: a user's message does not appear in its output"
    )
