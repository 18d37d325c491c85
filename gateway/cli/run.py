"""tidemill run"""

from __future__ import annotations

import logging
import os
import sys
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from backends.contract.errors import RequestError, StartupError, WrongTaskError
from backends.runtime.options import LocalOptions
from gateway.cli.flags import given, with_setting_flags
from gateway.cli.running_server import ApiKey, RunningServer, Url, running_servers
from gateway.cli.terminal import harmless, note
from gateway.config.loading import load_config
from gateway.http.documents import Json

if TYPE_CHECKING:
    from backends.offline.conversation import Conversation, Replier
    from gateway.cli.chat_commands import ChatCommands

_FOR_MANY_CLIENTS = (
    "max_num_seqs",
    "max_waiting",
    "logits_chunk_size",
    "watchdog_seconds",
    "task",
    "max_tokens_cap",
    "clamp_max_tokens",
    "logprobs_mode",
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
    max_tokens: Annotated[
        int | None, typer.Option(min=1, help="The most tokens in a reply.")
    ] = None,
    think: Annotated[bool | None, typer.Option(help="Default: the model's habit.")] = None,
    url: Url = None,
    api_key: ApiKey = None,
    **flags: Any,
) -> None:
    """Chat with a model in the terminal, through a running server if one offers it."""
    from backends.offline.conversation import Conversation
    from backends.offline.creating import sampling_of
    from gateway.cli.chat_commands import ChatCommands

    parameters = given(temperature=temperature, seed=seed, num_predict=max_tokens)
    sampling_of(parameters)  # Refuses bad values before a model is loaded.
    environment = {
        name: value for name, value in os.environ.items() if name.upper() != "TIDEMILL_CONFIG"
    }
    settings = given(model=model, max_num_seqs=1, **flags)
    options = load_config(settings, environment).backends[0].options
    question = _question(prompt or [])
    if not sys.stderr.isatty():
        logging.getLogger("tidemill").setLevel(logging.WARNING)
    with ExitStack() as resources:
        server = _server_for(options, url, api_key)
        replier: Replier
        describe: Callable[[], Json]
        if server:
            replier = partial(server.reply, model)
            describe = cache(partial(server.show, model))
        else:
            replier, describe = _load(options, resources)
        conversation = Conversation(replier, parameters, options.system_prompt, think)
        if question:
            _answer(conversation, question)
        else:
            _chat(ChatCommands(model, conversation, describe))


def _server_for(
    options: LocalOptions, url: str | None, api_key: str | None
) -> RunningServer | None:
    """Return a server that offers the model, unless the flags ask for a model of our own."""
    model = options.model
    # A request can bring a system prompt, but cannot take the server's away.
    plain = LocalOptions(model, max_num_seqs=1, system_prompt=options.system_prompt or None)
    has_own_settings = replace(options, download=True) != plain
    if url and has_own_settings:
        raise StartupError("with --url, the model's settings are the server's")
    if url:
        return running_servers(url, api_key)[0]
    # To the server, a relative path may mean another file.
    is_relative_path = Path(model).exists() and not Path(model).is_absolute()
    if has_own_settings or is_relative_path:
        return None
    for server in running_servers(None, api_key):
        try:
            if server.offers(model):
                logging.getLogger("tidemill").info("Using the server at %s", server.url)
                return server
        except RequestError as error:
            note(f"Passing over a server: {error}")
    return None


def _load(options: LocalOptions, resources: ExitStack) -> tuple[Replier, Callable[[], Json]]:
    from backends.local.model import load_model
    from backends.offline.conversation import local_reply
    from gateway.dialects.ollama.showing import shown

    loaded = resources.enter_context(closing(load_model(options)))
    if loaded.task != "generate":
        advice = "use tidemill transcribe" if loaded.task == "transcribe" else ""
        raise WrongTaskError("generate", advice)
    return partial(local_reply, loaded), partial(shown, options.model, loaded.description)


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


def _chat(commands: ChatCommands) -> None:
    from gateway.cli.chat_commands import is_command, unquoted

    read_input = _input_reader()
    note("Enter sends, and Alt+Enter adds a line. /? lists the commands.")
    while True:
        try:
            text = read_input()
            if is_command(text):
                commands.run(text)
            elif unquoted(text).strip():
                _answer_in_chat(commands.conversation, unquoted(text))
        except EOFError:
            return
        except KeyboardInterrupt:
            pass
        except (RequestError, StartupError) as error:
            is_too_long = "maximum context length" in str(error)
            advice = " Use /clear, or start with --truncation auto." if is_too_long else ""
            note(f"Error: {error}{advice}")


def _input_reader() -> Callable[[], str]:
    """Return a function that reads one message or command, which may have several lines."""
    from prompt_toolkit import PromptSession
    from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent

    from gateway.cli.chat_commands import has_open_quotes

    keys = KeyBindings()
    keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))

    @keys.add("enter")
    def send_unless_quoted(event: KeyPressEvent) -> None:
        buffer = event.current_buffer
        if has_open_quotes(buffer.text):
            buffer.insert_text("\n")
        else:
            buffer.validate_and_handle()

    return PromptSession[str](">>> ", key_bindings=keys, prompt_continuation="... ").prompt


def _answer_in_chat(conversation: Conversation, question: str) -> None:
    try:
        _answer(conversation, question)
    except KeyboardInterrupt:
        note("\nStopped.")
    typer.echo()


def _answer(conversation: Conversation, question: str) -> None:
    """Stream a reply. Only the answer goes to standard output."""
    is_reasoning = False
    finish_reason = None
    dropped_messages = 0
    with closing(conversation.reply(question)) as deltas:
        for delta in deltas:
            if delta.context:
                dropped_messages = delta.context.dropped_messages
            if delta.reasoning or (is_reasoning and delta.text):
                # The answer's first text ends the line of reasoning.
                is_reasoning = not delta.text
                note(delta.reasoning, nl=not is_reasoning)
            print(harmless(delta.text), end="", flush=True)
            finish_reason = delta.finish_reason
    print(flush=True)
    if dropped_messages:
        note(f"{dropped_messages} old messages were left out.")
    if finish_reason == "length":
        note("The reply has reached the limit of its length, or of the context.")
