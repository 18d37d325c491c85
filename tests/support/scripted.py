"""A real server whose models say what a test tells them to.

The chat template, the tokenizer, the grammar, the parser, the scheduler and the prefix cache are
the real ones. Only the choice of each token is scripted. Run as a script, this file is `tidemill`
with that one change.
"""

import contextlib
import dataclasses
import functools
import json
import os
import re
import time
from pathlib import Path

from scheduler.step import Token

# A served name, and a part of the name of its real template.
TEMPLATES = {
    "coder": "Qwen3-Coder",
    "qwen3": "Qwen3-0.6B",
    "qwen3.5": "Qwen3.5-4B",
    "gpt-oss": "gpt-oss",
    "gemma4": "gemma-4",
    "glm": "GLM-4.7",
}
CONTEXT = 65536
_LONGEST_HOLD_SECONDS = 60


class Script:
    """The files through which a test and its server talk."""

    def __init__(self, folder):
        self._rules = Path(folder) / "rules.json"
        self._prompts = Path(folder) / "prompts.jsonl"
        self._hold = Path(folder) / "hold"

    def says(self, reply, when=None):
        """From now on, answer with `reply`, and forget the prompts so far.

        `when` maps regular expressions to other replies. The first that a prompt has decides.
        """
        self._rules.write_text(json.dumps([*(when or {}).items(), ("", reply)]))
        self._prompts.write_text("")

    @property
    def prompts(self):
        """Each prompt's `text`, its number of `tokens`, and how many of them were `cached`."""
        return [json.loads(line) for line in self._prompts.read_text().splitlines()]

    @property
    def prompt(self):
        """The text of the newest prompt."""
        return self.prompts[-1]["text"]

    @contextlib.contextmanager
    def held(self):
        """The model computes nothing inside this block, as if its prompt were very long."""
        self._hold.touch()
        try:
            yield
        finally:
            self._hold.unlink()

    def wait_while_held(self):
        deadline = time.monotonic() + _LONGEST_HOLD_SECONDS
        while self._hold.exists() and time.monotonic() < deadline:
            time.sleep(0.01)

    def reply_to(self, text, tokens, cached):
        with self._prompts.open("a") as prompts:
            print(json.dumps({"text": text, "tokens": tokens, "cached": cached}), file=prompts)
        rules = json.loads(self._rules.read_text())
        return next(reply for pattern, reply in rules if re.search(pattern, text))


class ScriptedRunner:
    """Stands in for the weights. A step fails if the grammar forbids what the script says."""

    def __init__(self, runner, tokenizer, script):
        self._tokenizer = tokenizer
        self._script = script
        self._replies = {}
        self.close = runner.close

    def execute(self, step):
        self._script.wait_while_held()
        return [self._tokens_of(piece) for piece in step]

    def release(self, context):
        self._replies.pop(context, None)

    def _tokens_of(self, piece):
        if piece.context not in self._replies:
            prompt = self._tokenizer.decode(piece.tokens[: piece.prompt_length])
            reply = self._script.reply_to(prompt, piece.prompt_length, cached=piece.start)
            self._replies[piece.context] = reply.encode()
        logprob = None if piece.context.logprobs is None else 0.0
        positions = range(piece.logits_from, piece.logits_end)
        return [Token(self._after(piece, position), logprob, rank=1) for position in positions]

    def _after(self, piece, position):
        if position < piece.sample_from:
            return piece.tokens[position + 1]
        said = self._tokenizer.spell(piece.tokens[piece.prompt_length : position + 1])
        rest = self._replies[piece.context][len(said) :]
        allowed = piece.context.allowed_tokens
        mask = allowed and allowed(position - piece.sample_from)
        for token in self._beginnings(rest):
            if mask is None or int(mask[token // 32]) >> token % 32 & 1:
                return token
        if position > piece.sample_from:
            # A wrong draft may have led here. If not, this ends the reply with an error.
            return -1
        raise AssertionError(f"after {said[-80:]!r}, the grammar forbids {rest[:40]!r}")

    def _beginnings(self, rest):
        """Yield the tokens that `rest` begins with, the longest first."""
        if not rest:
            yield self._tokenizer.eos_id
        for length in range(min(len(rest), self._tokenizer.longest_token), 0, -1):
            if rest[:length] in self._by_bytes:
                yield self._by_bytes[rest[:length]]

    @functools.cached_property
    def _by_bytes(self):
        return {self._tokenizer.token_bytes(token): token for token in range(self._tokenizer.size)}


def write_model(folder, template, smol):
    """Save a tiny model with a real template, and SmolLM2's vocabulary plus its markers."""
    from tokenizers import Tokenizer
    from transformers import PreTrainedTokenizerFast

    from tests.support.models import write_random_model
    from tests.support.templates import EOS, model_of, source_of

    fast = Tokenizer.from_file(f"{smol}/tokenizer.json")
    fast.add_special_tokens([each.content for each in model_of(template).tokenizer.added.values()])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=fast, bos_token="<s>", eos_token=EOS)
    tokenizer.chat_template = source_of(template)
    tokenizer.save_pretrained(folder)
    write_random_model(
        folder,
        "llama",
        vocab_size=len(tokenizer),
        num_hidden_layers=1,
        max_position_embeddings=CONTEXT,
        eos_token_id=tokenizer.eos_token_id,
    )


def xml_call(name, **arguments):
    """A call as Qwen3-Coder and Qwen3.5 write it."""
    parameters = "".join(
        f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items()
    )
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


def scripted_server(folder, smol, names=TEMPLATES, settings="", flags=(), launcher=(), **options):
    """A `Server` with a `script`. `settings` are TOML lines for each of its backends, and
    `launcher` is a command that the server's own command is given to."""
    from tests.support.server import Server, script_program

    config = ""
    for name in names:
        write_model(folder / name, TEMPLATES[name], smol)
        config += (
            f'[[backends]]\nmodel = "{folder / name}"\nserved_model_name = "{name}"\n'
            f'device = "cpu"\nthreads = 1\nkv_cache_memory = "64MiB"\n'
            f"lazy = {json.dumps(len(names) > 1)}\n{settings}\n"
        )
    (folder / "tidemill.toml").write_text(config)
    script = Script(folder)
    script.says("Fine.")
    server = Server(
        "--config",
        folder / "tidemill.toml",
        *flags,
        program=script_program(folder, __file__, launcher),
        env={"SCRIPT_FOLDER": str(folder), "PYTHONPATH": str(Path(__file__).parents[2])},
        **options,
    )
    server.script = script
    return server


def _serve():
    from backends.local import opened
    from gateway.cli.main import main

    choose_placement = opened.choose_placement
    script = Script(os.environ["SCRIPT_FOLDER"])

    def place_scripted(source, *arguments):
        placement = choose_placement(source, *arguments)

        def load():
            loaded = placement.load()
            runner = ScriptedRunner(loaded.runner, source.tokenizer, script)
            return dataclasses.replace(loaded, runner=runner)

        return dataclasses.replace(placement, load=load)

    opened.choose_placement = place_scripted
    main()


if __name__ == "__main__":
    _serve()
