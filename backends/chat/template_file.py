"""Reads a chat template that the operator supplies."""

from __future__ import annotations

from jinja2 import TemplateSyntaxError

from backends.contract.errors import StartupError
from backends.text.files import read_text


def read_template(path: str) -> str:
    from transformers.utils.chat_template_utils import render_jinja_template

    template = read_text(path)
    try:
        render_jinja_template([], chat_template=template)
    except TemplateSyntaxError as error:
        raise StartupError(f"{path}, line {error.lineno}: {error.message}") from error
    if not template.strip():
        raise StartupError(f"the chat template {path} is empty")
    return template
