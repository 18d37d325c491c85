"""Takes a small Whisper from its samples to its tokens and their times. It needs no torch."""

import contextlib

import numpy as np

from backends.contract.sampling import SamplingParams
from backends.cpu.loading import load_on_cpu
from backends.local.speech import AudioPlacement
from backends.runtime.cross_cache import CrossSource
from backends.runtime.sequence_context import SequenceContext
from backends.speech.alignment import token_starts
from tests.support.runs import run_to_end

PROMPT = [5, 6, 7]
TOKENS = 12


def sound(count):
    """A rising sawtooth with some texture."""
    time = np.arange(count)
    return ((time * time // 7) % 4001 + time * time * time % 211 - 2100).astype(np.int16)


def hear(source, options):
    """Return the encoder's outputs, a greedy and a sampled reply, and the ticks of the first."""
    config = source.config
    loaded = load_on_cpu(source.decoder, options)
    with contextlib.closing(loaded.runner), contextlib.ExitStack() as resources:
        encoder = AudioPlacement(source, options, "cpu").load(loaded.cross_cache, resources)
        outputs = encoder.encode(sound(config.max_source_positions * 300), 1, dict, lambda: None)
        queries = np.zeros((len(PROMPT) + TOKENS - 1, config.d_model), np.float32)
        all_allowed = np.full(config.vocab_size // 32 + 1, -1, np.int32)
        contexts = [
            SequenceContext(
                SamplingParams(temperature=temperature, max_tokens=TOKENS),
                key=3,
                logprobs=5,
                allowed_tokens=lambda drafted: all_allowed,
                first_timestamp=config.vocab_size - 9,
                cross_source=CrossSource(1, wanted),
            )
            for temperature, wanted in ((0, {1: queries}), (0.8, {}))
        ]
        replies = run_to_end(loaded, [(PROMPT, context) for context in contexts])
    return outputs, replies, token_starts([queries], [outputs["keys.1"]], first=1)
