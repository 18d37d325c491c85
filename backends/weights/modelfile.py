"""Ollama's Modelfile: what it adds to a model's weights, and how it is written."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from backends.contract.errors import StartupError
from backends.contract.messages import Message

# Ollama's parameters that say how a model runs, and not what it answers.
RUNNER_PARAMETERS = (
    "num_ctx",
    "num_keep",
    "num_batch",
    "num_gpu",
    "main_gpu",
    "num_thread",
    "use_mmap",
    "use_mlock",
    "numa",
    "low_vram",
    "f16_kv",
    "draft_num_predict",
)
_BLANK_OR_COMMENT = re.compile(r"(?:\s|#.*)*")
_WORD = re.compile(r"(\w+)[ \t]+")
# Quotes close only at the end of a line. Only triple ones hold both quotes and line breaks.
_TRIPLE_QUOTED = re.compile(r'"""(.*?)"""[ \t]*$', re.DOTALL | re.MULTILINE)
_QUOTED = re.compile(r'"(?!"")([^"]*|.*)"[ \t]*$', re.MULTILINE)
_UNQUOTED = re.compile(r'[^"\s].*')
_WITH_A_KEY = ("parameter", "message")


@dataclass(frozen=True)
class Modelfile:
    """The settings that an alias, or a model in Ollama's store, has beside its weights."""

    parameters: Mapping[str, Any] = field(default_factory=dict)
    system_prompt: str | None = None
    # They open every chat.
    messages: Sequence[Message] = ()
    # In Go's language.
    template: str | None = None
    # Ollama's library often only translates the template that the GGUF file has.
    may_be_a_translation: bool = False
    # The code with which Ollama writes this model's prompts, in the place of a template.
    renderer: str | None = None

    def over(self, base: Modelfile | None) -> Modelfile:
        """Return these settings, with those of the model that they start from filled in."""
        if base is None:
            return self
        with_template = base if self.template is None else self
        return Modelfile(
            parameters={**base.parameters, **self.parameters},
            system_prompt=base.system_prompt if self.system_prompt is None else self.system_prompt,
            messages=self.messages or base.messages,
            template=with_template.template,
            may_be_a_translation=with_template.may_be_a_translation,
            # A template of its own is meant to be used, so it displaces an inherited renderer.
            renderer=self.renderer or with_template.renderer,
        )


@dataclass(frozen=True)
class Instruction:
    line: int
    # In lower case, as is the key.
    name: str
    # A parameter's name or a message's role. Other instructions have none.
    key: str
    value: str


def instructions_in(text: str, where: str) -> Iterator[Instruction]:
    """Parse the text of a Modelfile. `where` starts each error's message."""
    position = 0
    line = 1

    def take(*patterns: re.Pattern[str], wanted: str) -> re.Match[str]:
        nonlocal position, line
        for pattern in patterns:
            if found := pattern.match(text, position):
                position = found.end()
                line += found[0].count("\n")
                return found
        raise StartupError(f"{where}, line {line}: expected {wanted}")

    while True:
        take(_BLANK_OR_COMMENT, wanted="an instruction")
        if position == len(text):
            return
        first_line = line
        name = take(_WORD, wanted="an instruction and its value")[1].lower()
        key = take(_WORD, wanted="a name and its value")[1].lower() if name in _WITH_A_KEY else ""
        found = take(_TRIPLE_QUOTED, _QUOTED, _UNQUOTED, wanted="a value, with any quotes closed")
        value = found[0].rstrip() if found.re is _UNQUOTED else found[1]
        yield Instruction(first_line, name, key, value)


def modelfile_text(model: str, modelfile: Modelfile, adapter: str | None = None) -> str:
    """Return the lines from which `tidemill create` makes such an alias."""
    lines = [f"FROM {model}"]
    texts = {
        "ADAPTER": adapter,
        "RENDERER": modelfile.renderer,
        "TEMPLATE": modelfile.template,
        "SYSTEM": modelfile.system_prompt,
    }
    lines += [f"{name} {_quoted(text)}" for name, text in texts.items() if text is not None]
    for key, given in modelfile.parameters.items():
        values = map(_quoted, given) if isinstance(given, list) else [given]
        lines += [f"PARAMETER {key} {value}" for value in values]
    for message in modelfile.messages:
        lines.append(f"MESSAGE {message['role']} {_quoted(str(message['content']))}")
    return "\n".join(lines) + "\n"


def _quoted(value: str) -> str:
    return f'"""{value}"""' if '"' in value or "\n" in value else f'"{value}"'
