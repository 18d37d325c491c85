"""tidemill run"""

from __future__ import annotations

import logging
import os
import re
import sys
from contextlib import closing
from typing import TYPE_CHECKING, Annotated, Any

import typer

from backends.contract.errors import ContextLengthError, RequestError, StartupError
from backends.contract.sampling import SamplingParams
from backends.runtime.options import LocalOptions
from gateway.cli.flags import given, with_setting_flags
from gateway.config.loading import load_config

if TYPE_CHECKING:
    from backends.offline.conversation import Conversation

_HELP = """Enter sends, and Alt+Enter adds a line. Ctrl-C stops a reply.
/clear forgets the conversation. /bye or Ctrl-D leaves."""
# A terminal would obey these, whoever has put them into the model's mouth.
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_FOR_MANY_CLIENTS = (
    "max_num_seqs",
    "max_waiting",
    "logits_chunk_size",
    "watchdog_seconds",
    "task",
    "max_tokens_cap",
    "clamp_max_tokens",
    "allowed_local_media_path",
)


@with_setting_flags(LocalOptions, without=_FOR_MANY_CLIENTS)
def run(
    model: Annotated[str, typer.Argument(help="As for tidemill serve.")],
    prompt: Annotated[
        list[str] | None, typer.Argument(help="Answer this and what is piped in, then exit.")
    ] = None,
    temperature: Annotated[float | None, typer.Option(help="Default: the model's.")] = None,
    seed: Annotated[int | None, typer.Option(help="Makes replies repeat.")] = None,
    max_tokens: Annotated[int | None, typer.Option(help="The most tokens in a reply.")] = None,
    think: Annotated[bool | None, typer.Option(help="Default: the model's habit.")] = None,
    **flags: Any,
) -> None:
    """Chat with a model in the terminal."""
    from backends.local.model import load_model
    from backends.offline.conversation import Conversation

    sampling = SamplingParams(temperature=temperature, seed=seed, max_tokens=max_tokens)
    settings = given(model=model, max_num_seqs=1, **flags)
    environment = {
        name: value for name, value in os.environ.items() if name.upper() != "TIDEMILL_CONFIG"
    }
    options = load_config(settings, environment).backends[0].options
    question = _question(prompt or [])
    if not sys.stderr.isatty():
        logging.getLogger("tidemill").setLevel(logging.WARNING)
    with closing(load_model(options)) as loaded:
        conversation = Conversation(loaded, sampling, think)
        if question:
            _answer(conversation, question)
        else:
            _chat(conversation)


def _question(words: list[str]) -> str:
    """Return what is piped in and what the command line says. For a chat, nothing."""
    try:
        piped = "" if sys.stdin.isatty() else sys.stdin.buffer.read().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise StartupError("standard input is not UTF-8 text") from error
    parts = (piped.replace("\r\n", "\n").strip("\n"), " ".join(words))
    question = "\n\n".join(part for part in parts if part.strip())
    if not (question or sys.stdin.isatty()):
        raise StartupError("there is no prompt: standard input is empty, and is no terminal")
    return question


def _chat(conversation: Conversation) -> None:
    from prompt_toolkit import PromptSession
    from prompt_toolkit.key_binding import KeyBindings

    keys = KeyBindings()
    keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    session = PromptSession[str](">>> ", key_bindings=keys, prompt_continuation="... ")
    _note(_HELP)
    while True:
        try:
            line = session.prompt()
            if line.strip() in ("/bye", "/exit"):
                return
            _handle_line(conversation, line)
        except EOFError:
            return
        except KeyboardInterrupt:
            pass
        except ContextLengthError as error:
            _note(f"{error} Use /clear, or start with --truncation auto.")
        except RequestError as error:
            _note(f"Error: {error}")


def _handle_line(conversation: Conversation, line: str) -> None:
    if line.strip() == "/clear":
        conversation.messages.clear()
        _note("The conversation is forgotten.")
    elif re.fullmatch(r"/[a-z?]+", line.strip()):
        _note(_HELP)
    elif line.strip():
        try:
            _answer(conversation, line)
        except KeyboardInterrupt:
            _note("\nStopped.")
        typer.echo()


def _answer(conversation: Conversation, question: str) -> None:
    """Stream a reply. Only the answer goes to standard output."""
    is_reasoning = False
    finish_reason = None
    with closing(conversation.reply(question)) as deltas:
        for delta in deltas:
            if delta.context and delta.context.dropped_messages:
                _note(f"{delta.context.dropped_messages} old messages are left out.")
            if delta.reasoning or (is_reasoning and delta.text):
                # The answer's first text ends the line of reasoning.
                is_reasoning = not delta.text
                _note(delta.reasoning, nl=not is_reasoning)
            text = _CONTROL_CHARACTERS.sub("", delta.text) if sys.stdout.isatty() else delta.text
            print(text, end="", flush=True)
            finish_reason = delta.finish_reason
    print(flush=True)
    if finish_reason == "length":
        _note("The reply has reached the limit of its length, or of the context.")


def _note(text: str, *, nl: bool = True) -> None:
    typer.secho(_CONTROL_CHARACTERS.sub("", text), err=True, nl=nl, dim=True)
