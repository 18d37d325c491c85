"""Checks a GPU on a tiny model with random weights: python -m backends.devices.self_test

It prints a line of JSON: what is wrong with the results, or null.
"""

from __future__ import annotations

import contextlib
import json
import random
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from backends.contract.sampling import SamplingParams
from backends.cpu.loading import load_on_cpu
from backends.cuda.gpu import open_gpu
from backends.cuda.loading import load_on_cuda
from backends.models.families import TYPICAL_MODEL_TYPE
from backends.models.source import open_folder
from backends.runtime.loaded import LoadedRunner
from backends.runtime.options import LocalOptions
from backends.runtime.sequence_context import SequenceContext
from scheduler.policy import Scheduler
from scheduler.sequence import Finish, Sequence
from scheduler.step import Pooled, Token

_VOCABULARY = 64
# Wide enough that products are cut into segments.
_SHAPE = {
    "vocab_size": _VOCABULARY,
    "hidden_size": 320,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "max_position_embeddings": 512,
    "initializer_range": 0.06,
}
# Past attention's first split.
_PROMPT_LENGTH = 270
_REPLY_LENGTH = 4
_STEP_TOKENS = 128
# In transformers, bfloat16 makes this model's error 0.008, and attention off by a fifth 0.12.
_LARGEST_MEAN_ERROR = 0.05


def find_fault() -> str | None:
    options = LocalOptions(
        "self-test", kv_cache_memory="8MiB", max_num_seqs=8, max_num_batched_tokens=_STEP_TOKENS
    )
    with tempfile.TemporaryDirectory() as folder:
        torch.manual_seed(0)
        config = AutoConfig.for_model(TYPICAL_MODEL_TYPE, **_SHAPE)
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
        decoder = open_folder(Path(folder), trust_remote_code=False, with_tokenizer=False).decoder
        cpu = load_on_cpu(decoder, options)
        gpu = load_on_cuda(decoder, options, open_gpu())
    with contextlib.closing(cpu.runner), contextlib.closing(gpu.runner):
        expected = _scores(cpu, others=0)
        alone = _scores(gpu, others=0)
        among_others = _scores(gpu, others=5, max_num_batched_tokens=_STEP_TOKENS // 3)
    # Only the prompt's are compared, since the two may draw different tokens after it.
    scored = slice(_PROMPT_LENGTH - 1)
    error = np.abs(_logprobs(alone[scored]) - _logprobs(expected[scored])).mean()
    if not error <= _LARGEST_MEAN_ERROR:
        return f"its logprobs differ from the CPU's by {error:.2g} on average"
    if gpu.exact and alone != among_others:
        return "its results depend on what else is in a step"
    return None


class _TokenList(list[Token]):
    """A sequence's listener that keeps the scores of its prompt, and then its tokens."""

    def on_admitted(self, cached_tokens: int) -> None:
        pass

    def on_prompt_scores(self, tokens: list[Token]) -> None:
        self.extend(tokens)

    def on_pooled(self, pooled: Pooled) -> None:
        """Do nothing: the test's model generates."""

    def on_token(self, token: Token) -> bool:
        self.append(token)
        return token.id < 0

    def on_finish(self, reason: Finish, error: Exception | None) -> None:
        if error:
            raise error


def _scores(loaded: LoadedRunner, others: int, **scheduling: Any) -> list[Token]:
    """Return the tokens of one prompt and its reply, computed beside some short requests."""
    config = replace(loaded.sizes.scheduler, **scheduling)
    scheduler = Scheduler(config, release=loaded.runner.release)
    params = SamplingParams(max_tokens=_REPLY_LENGTH, top_p=0.9)
    for key in range(1, others + 1):
        context = SequenceContext(params, key)
        scheduler.add(Sequence([key] * key, _REPLY_LENGTH, _TokenList(), context=context))

    prompt = random.Random(0).choices(range(_VOCABULARY), k=_PROMPT_LENGTH)
    all_ids = tuple(range(_VOCABULARY))
    context = SequenceContext(params, 0, logprobs=0, prompt_logprobs=0, probe_ids=all_ids)
    tokens = _TokenList()
    scheduler.add(Sequence(prompt, _REPLY_LENGTH, tokens, context=context, score_from=0))
    while step := scheduler.schedule():
        scheduler.commit(loaded.runner.execute(step))
    return tokens


def _logprobs(tokens: list[Token]) -> np.typing.NDArray[np.float64]:
    return np.array([[logprob for _, logprob in token.probed] for token in tokens])


if __name__ == "__main__":
    print(json.dumps(find_fault()))
