"""The commands of a chat in the terminal, which start with a slash."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from backends.contract.errors import RequestError
from backends.offline.conversation import Conversation
from backends.offline.creating import anchored, create_alias, set_parameter
from backends.weights.aliases import Alias
from gateway.cli.models import summary
from gateway.cli.terminal import note
from gateway.dialects.ollama.showing import parameter_lines
from gateway.http.documents import Json

HELP = '''\
/set system TEXT             Use this system prompt
/set parameter NAME VALUE    Such as temperature, top_k, seed, num_predict or stop
/set think, /set nothink     Switch reasoning on or off
/show info, system, parameters or template
/save NAME                   Keep the settings and the conversation as an alias
/clear                       Forget the conversation
/bye                         Leave, as Ctrl-D does
Text between """ may have several lines, and is never a command. Ctrl-C stops a reply.'''
QUOTES = '"""'
# A path, such as /etc/hosts, is no command.
_COMMAND = re.compile(r"/[^\s/]*(\s|$)")
_WORD = re.compile(r'"([^"]+)"|(\S+)')


def is_command(line: str) -> bool:
    return _COMMAND.match(line.lstrip()) is not None


def has_open_quotes(text: str) -> bool:
    """Tell whether a message or a system prompt starts with triple quotes that are not closed."""
    quoted = re.sub(r"^\s*(/set\s+system\s+)?", "", text, flags=re.IGNORECASE)
    return quoted.startswith(QUOTES) and not quoted.removeprefix(QUOTES).rstrip().endswith(QUOTES)


def unquoted(text: str) -> str:
    """Return a text without the triple quotes around it, if it has them."""
    found = re.fullmatch(rf"\s*{QUOTES}\n?(.*?)\n?{QUOTES}\s*", text, re.DOTALL)
    return found[1] if found else text


@dataclass
class ChatCommands:
    model: str
    conversation: Conversation
    # Returns what /api/show says of the model.
    describe: Callable[[], Json]

    def run(self, line: str) -> None:
        """Carry out a command, or raise `RequestError`. Leaving raises `EOFError`."""
        command, rest = _first_word(line)
        if command in ("/bye", "/exit"):
            raise EOFError
        if command in ("/?", "/help"):
            note(HELP)
        elif command == "/clear":
            self.conversation.messages.clear()
            note("The conversation is forgotten.")
            if self.describe()["messages"]:
                note(f"The messages that were saved with {self.model} stay.")
        elif command == "/set":
            self._set(*_first_word(rest))
        elif command == "/show":
            note(self._shown(rest.lower()) or "There is none.")
        elif command == "/save":
            self._save(rest)
        else:
            raise RequestError(f"{command} is not a command, and was not sent. /? lists them.")

    def _set(self, setting: str, value: str) -> None:
        conversation = self.conversation
        name, text = _first_word(value)
        if setting == "system" and value:
            conversation.system_prompt = unquoted(value)
        elif setting == "parameter" and text:
            if not self._set_parameter(name, text):
                return
        elif setting in ("think", "nothink") and not value:
            conversation.thinking = setting == "think"
        else:
            raise RequestError("/set takes system TEXT, parameter NAME VALUE, think or nothink.")
        note("Set.")

    def _set_parameter(self, name: str, text: str) -> bool:
        """Return whether the parameter has any effect."""
        parameters = self.conversation.parameters
        words = [quoted or plain for quoted, plain in _WORD.findall(text)]
        if name == "stop":
            parameters["stop"] = words
        else:
            set_parameter(parameters, name, " ".join(words))
        return name in parameters

    def _shown(self, part: str) -> str:
        if part in ("", "info"):
            return summary(self.describe())
        if part == "system":
            return self.conversation.system_prompt or str(self.describe()["system"])
        if part == "template":
            return str(self.describe()["template"])
        if part != "parameters":
            raise RequestError("/show takes info, system, parameters or template.")
        chosen = self.conversation.parameters
        lines = self.describe()["parameters"].splitlines()
        kept = [line for line in lines if line.split()[0] not in chosen]
        return "\n".join([*kept, *parameter_lines(chosen)])

    def _save(self, name: str) -> None:
        if not name:
            raise RequestError("/save needs a name.")
        modelfile = self.conversation.as_modelfile(self.describe()["messages"])
        create_alias(name, Alias(anchored(self.model, Path()), modelfile), download=False)
        note(f"Saved. Go on from here with: tidemill run {name}")
        if self.conversation.thinking is not None:
            note("An alias has no setting for reasoning, so add --think or --no-think.")


def _first_word(text: str) -> tuple[str, str]:
    """Split a text into its first word, in lower case, and the rest."""
    word, *rest = text.split(maxsplit=1) or [""]
    return word.lower(), "".join(rest).strip()
