"""Drives a local model in this process."""

import contextlib
import queue

import numpy as np

from backends.contract.errors import RequestError
from backends.contract.output import join_deltas
from backends.contract.request import GenerationRequest
from backends.contract.sampling import SamplingParams
from backends.local.model import load_model
from backends.runtime.options import LocalOptions


def load(model, kind="auto", **options):
    options.setdefault("skip_tokenizer_init", True)
    return contextlib.closing(load_model(LocalOptions(str(model), **options), kind))


def run(model, *requests):
    """Submit the requests in one go, and return all their choices in order."""
    inboxes = [queue.SimpleQueue() for _ in requests]
    sequences = [
        sequence
        for request, inbox in zip(requests, inboxes, strict=True)
        for sequence in model.builder.sequences(request, inbox.put)
    ]
    model.submit(sequences)
    choices = []
    for request, inbox in zip(requests, inboxes, strict=True):
        deltas = [[] for _ in range(request.choices)]
        while not all(pieces and pieces[-1].finish_reason for pieces in deltas):
            if isinstance(event := inbox.get(timeout=300), RequestError):
                raise event
            deltas[event.index].append(event)
        choices += map(join_deltas, deltas)
    return choices


def generate(model, prompt, n=1, **sampling):
    """The token ids of each choice."""
    request = GenerationRequest([prompt], SamplingParams(**sampling), n)
    return [[token.id for token in choice.tokens] for choice in run(model, request)]


def all_logprobs(model, ids):
    """The whole distribution at each position, as [position, token]."""
    everything = tuple(range(model.loaded.vocabulary))
    request = GenerationRequest(
        [ids], SamplingParams(max_tokens=1), logprobs=0, prompt_logprobs=0, probe_ids=everything
    )
    [choice] = run(model, request)
    tokens = choice.prompt.tokens[1:] + choice.tokens
    return np.array([[each.logprob for each in token.probed] for token in tokens])
