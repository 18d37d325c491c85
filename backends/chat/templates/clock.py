"""Shows a template a given time in the place of the present, so that a prompt can be repeated."""

from __future__ import annotations

import re
from datetime import datetime

from backends.chat.templates.go.functions import DAYS_AGO

# The variable that has the time.
NOW = "tidemill_now"
_FUNCTIONS = ("strftime_now", *DAYS_AGO)
_DIRECTIVE = re.compile("%([-_0^]?[A-Za-z])")
# transformers gives a template only plain data, so this function is written in Jinja.
_STRFTIME_NOW = """\
{% macro strftime_now(format) %}
    {% for run in format.split("%%") %}
        {% set pieces = run.split("%") %}
        {{- ("" if loop.first else "%") ~ pieces[0] -}}
        {% for piece in pieces[1:] %}
            {% set length = 1 if piece[:1].isalpha() else 2 %}
            {{- tidemill_now[piece[:length]] ~ piece[length:] -}}
        {% endfor %}
    {% endfor %}
{% endmacro %}
"""


def reads_clock(source: str) -> bool:
    return any(name in source for name in _FUNCTIONS)


def stopped_at(now: datetime, source: str) -> tuple[str, dict[str, str]]:
    """Return a Jinja template whose clock stands still, and the value to give it as `NOW`."""
    directives = set(_DIRECTIVE.findall(source))
    return _STRFTIME_NOW + source, {name: now.strftime(f"%{name}") for name in directives}
