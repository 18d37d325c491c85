"""Writes texts to a terminal that a model or a model's files have supplied."""

from __future__ import annotations

import re
import sys

import typer

# A terminal would obey these, whoever has put them into the model's mouth.
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def harmless(text: str) -> str:
    """Return a text for standard output. A pipe gets it unchanged."""
    return _CONTROL_CHARACTERS.sub("", text) if sys.stdout.isatty() else text


def note(text: str, *, nl: bool = True) -> None:
    typer.secho(_CONTROL_CHARACTERS.sub("", text), err=True, nl=nl, dim=True)
