"""Models without weights, which need no download and no kernel.

The tokenizer, the chat template, the grammars, the parser, the scheduler and the prefix cache are
the real ones. Only the runner is replaced: by one that babbles, or by one that follows a script.
"""

import functools
import json
import zlib
from unittest import mock

import numpy as np
import tokenizers
from safetensors.numpy import save_file
from transformers import PreTrainedTokenizerFast

from backends.devices.choosing import Placement
from backends.local import opened
from backends.runtime.loaded import LoadedRunner
from backends.runtime.sizing import choose_sizes
from scheduler.cache.kinds import PAGED
from scheduler.step import Token
from tests.support.scripted import Script, ScriptedRunner

# In the order of their ids, the first three of which are SmolLM2's too.
CONTROL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_TRAINING_TEXT = (
    "The old ferryman pushed off from the bank and rowed out to sea. A tide mill stands still "
    "while the water rises, then its wheel turns as the sea falls. Write a long story about a "
    'storyteller. You are system user assistant {"position": "open", "name": "shut", "arguments"}'
)
_MARK = "stand-in.json"


@functools.cache
def _vocabulary():
    byte_level = tokenizers.pre_tokenizers.ByteLevel
    fast = tokenizers.Tokenizer(tokenizers.models.BPE())
    fast.pre_tokenizer = byte_level(add_prefix_space=False)
    fast.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        special_tokens=CONTROL_TOKENS, initial_alphabet=byte_level.alphabet(), show_progress=False
    )
    fast.train_from_iterator([_TRAINING_TEXT], trainer)
    return fast.to_str()


def write_stand_in(folder, template=CHATML, markers=(), *, context=8192, script=None, **special):
    """Write a model's folder, and return its tokenizer. `markers` are further control tokens, and
    `script` is the folder of a `Script`."""
    fast = tokenizers.Tokenizer.from_str(_vocabulary())
    fast.add_special_tokens(list(markers))
    special.setdefault("eos_token", "<|im_end|>")
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=fast, **special)
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    config = {
        "model_type": "llama",
        "vocab_size": len(tokenizer),
        "max_position_embeddings": context,
        "bos_token_id": None,
        "eos_token_id": tokenizer.eos_token_id,
    }
    (folder / "config.json").write_text(json.dumps(config))
    save_file({"unused": np.zeros(1, np.float32)}, folder / "model.safetensors")
    (folder / _MARK).write_text(json.dumps({"script": script and str(script)}))
    return tokenizer


def write_small_tokenizer(folder):
    """Write only the stand-in's tokenizer, for a model that has weights. Return its size."""
    tokenizer = write_stand_in(folder)
    for name in (_MARK, "config.json", "model.safetensors"):
        (folder / name).unlink()
    return len(tokenizer)


class BabblingRunner:
    """Draws words from logits that depend on the prompt, the position and the last token.

    It honours the seed, the temperature, `logit_bias` and grammars, and no other sampling field.
    It ends a reply only where a grammar leaves little else.
    """

    def __init__(self, tokenizer, vocabulary):
        spellings = [tokenizer.token_bytes(token) for token in range(vocabulary)]
        self._prior = np.array([_prior_of(spelling) for spelling in spellings])
        self._prior[list(tokenizer.special_ids)] = -40
        self._prior[tokenizer.eos_id] = -20
        self._prompt_hashes = {}

    def execute(self, step):
        return [
            [self._token_after(slice_, at) for at in range(slice_.logits_from, slice_.logits_end)]
            for slice_ in step
        ]

    def release(self, context):
        self._prompt_hashes.pop(context, None)

    def close(self):
        self._prompt_hashes.clear()

    def _token_after(self, slice_, position):
        context = slice_.context
        logits = self._logits(slice_, position)
        if position < slice_.sample_from:
            token = slice_.tokens[position + 1]
            is_prompt = position + 1 < slice_.prompt_length
        else:
            token = _draw(logits, context, position, position - slice_.sample_from)
            is_prompt = False
        alternatives = context.prompt_logprobs if is_prompt else context.logprobs
        if alternatives is None:
            return Token(token)
        logprobs = (logits - np.logaddexp.reduce(logits)).tolist()
        best_first = np.argsort(-logits).tolist()
        return Token(
            token,
            logprobs[token],
            rank=best_first.index(token) + 1,
            top=tuple((other, logprobs[other]) for other in best_first[:alternatives]),
            probed=tuple((other, logprobs[other]) for other in context.probe_ids),
        )

    def _logits(self, slice_, position):
        if position + 1 < slice_.prompt_length:
            prefix_hash = zlib.crc32(slice_.tokens[: position + 1])
        elif slice_.context in self._prompt_hashes:
            prefix_hash = self._prompt_hashes[slice_.context]
        else:
            prefix_hash = zlib.crc32(slice_.tokens[: slice_.prompt_length])
            self._prompt_hashes[slice_.context] = prefix_hash
        generator = np.random.default_rng([prefix_hash, position, slice_.tokens[position]])
        return self._prior + generator.normal(size=len(self._prior))


def _prior_of(spelling):
    """Prefer words, and then punctuation that closes what a grammar has opened."""
    if spelling.startswith(b" ") and spelling[1:].isalpha():
        return 0
    if spelling in (b'"', b"}", b"]"):
        return -15
    return -30 if spelling.strip() and spelling.isascii() else -50


def _draw(logits, context, position, drafted):
    scores = logits.copy()
    for token, bias in context.biases.items():
        scores[token] += bias
    if context.inverse_temperature:
        generator = np.random.default_rng([context.key % 2**64, position])
        scores = scores * context.inverse_temperature + generator.gumbel(size=len(scores))
    mask = context.allowed_tokens(drafted) if context.allowed_tokens else None
    if mask is not None:
        is_allowed = np.unpackbits(mask.view(np.uint8), bitorder="little")[: len(scores)]
        scores[is_allowed == 0] = -np.inf
    return int(scores.argmax())


def _load(source, options):
    vocabulary = source.config.vocab_size
    runner = BabblingRunner(source.tokenizer, vocabulary)
    if script := json.loads((source.path / _MARK).read_text())["script"]:
        runner = ScriptedRunner(runner, source.tokenizer, Script(script))
    sizes = choose_sizes(options, source.config.max_position_embeddings, {PAGED: 1}, 1 << 16)
    return LoadedRunner(runner, sizes, vocabulary, "stand-in", "stand-in", exact=True, details={})


def placing_stand_ins():
    """Return a patch under which such folders load. All other models load as usual."""
    choose_placement = opened.choose_placement

    def place(source, options, *arguments):
        if not (source.path / _MARK).exists():
            return choose_placement(source, options, *arguments)
        return Placement(plan=list, load=functools.partial(_load, source, options))

    return mock.patch.object(opened, "choose_placement", place)
