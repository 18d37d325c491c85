"""A reply that is given its first tokens has the very deltas of one that generates them."""

import queue
from dataclasses import replace

import pytest

from backends.contract.errors import RequestError
from backends.contract.request import Chat, Constraint, GenerationRequest, Tools
from backends.contract.sampling import SamplingParams
from tests.support.local import load
from tests.support.server import ASK, STORY

PARAMS = SamplingParams(max_tokens=24, temperature=1, frequency_penalty=0.7, repetition_penalty=1.2)
SCHEMA = {"type": "object", "properties": {"loud": {"type": "boolean"}}, "required": ["loud"]}
BELL = Tools([{"type": "function", "function": {"name": "ring", "parameters": SCHEMA}}], "required")
REQUESTS = {
    "plain": GenerationRequest([STORY, "a"], PARAMS, n=2),
    "logprobs": GenerationRequest([Chat(ASK)], PARAMS, logprobs=2, probe_ids=(5,)),
    "echo": GenerationRequest([STORY], PARAMS, logprobs=1, prompt_logprobs=3, return_prompt=True),
    "prompt scores alone": GenerationRequest([STORY], PARAMS, prompt_logprobs=1, score_from=4),
    "stop string": GenerationRequest([STORY], replace(PARAMS, stop=("the", "ing "))),
    "grammar": GenerationRequest([STORY], PARAMS, 2, constraint=Constraint("regex", "[a-f]{30}🌊")),
    "tools": GenerationRequest([Chat(ASK, tools=BELL)], replace(PARAMS, max_tokens=60)),
}


@pytest.fixture(scope="module")
def model(tiny_chat):
    with load(tiny_chat, skip_tokenizer_init=False, max_num_batched_tokens=16) as loaded:
        yield loaded


def deltas_of(model, request):
    inbox, choices = queue.SimpleQueue(), [[] for _ in range(request.choices)]
    model.submit(model.builder.sequences(request, inbox.put))
    while not all(each and each[-1].finish_reason for each in choices):
        if isinstance(delta := inbox.get(timeout=60), RequestError):
            raise delta
        assert delta.usage.cached_tokens <= delta.usage.prompt_tokens
        delta.usage.cached_tokens = delta.usage.queue_seconds = 0
        choices[delta.index].append(delta)
    return choices


@pytest.mark.parametrize("case", REQUESTS)
def test_from_any_token_on(model, case):
    request = replace(REQUESTS[case], fallback_seed=3)
    whole = deltas_of(model, request)
    tokens = [[token.id for delta in choice for token in delta.tokens] for choice in whole]
    for cut in range(max(map(len, tokens)) + 1):
        known = [each[: cut + index] for index, each in enumerate(tokens)]
        before = model.stats().generation_tokens
        assert deltas_of(model, request.resumed(None, known)) == whole
        spared = sum(max(len(each) - 1, 0) for each in known)
        assert model.stats().generation_tokens - before == sum(map(len, tokens)) - spared


@pytest.mark.parametrize(
    ("case", "known", "cause"),
    [
        ("plain", [5] * 25, "more tokens than the reply may have"),
        ("plain", [5, 10**6], "resume has the token id 1000000"),
        ("plain", [2, 5], "after the end of the reply"),
        ("grammar", [1000, 1000], "cannot be enforced"),
    ],
)
def test_tokens_that_the_reply_cannot_have_had_are_refused(model, case, known, cause):
    with pytest.raises(RequestError, match=cause):
        deltas_of(model, REQUESTS[case].resumed(None, [known]))
