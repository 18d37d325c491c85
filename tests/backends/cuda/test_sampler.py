"""The sampling kernels against the rules, written out in NumPy."""

from array import array
from dataclasses import replace

import numpy as np
import pytest

from backends.contract.sampling import SamplingParams
from backends.runtime.dry import DryPenalty
from backends.runtime.sequence_context import SequenceContext
from tests.support.llama_cpp_samplers import SETTINGS, drawn_token, dry_penalties
from tests.support.penalties import penalised
from tests.support.slices import slice_of

pytestmark = pytest.mark.gpu

VOCABULARY = 5003
LOGITS = np.random.default_rng(0).normal(0, 2, VOCABULARY).astype(np.float32)
BEST = np.argsort(-LOGITS).tolist()
PROMPT, GENERATED = [BEST[0], 9], [BEST[1], BEST[2], BEST[1]]


def sample(gpu, contexts, logits=LOGITS, sampled=True):
    from backends.cuda.sampler import Sampler

    tokens, at = array("i", PROMPT + GENERATED), 4 if sampled else 0
    step = [
        replace(slice_of(tokens, 2, at, at + 1, at, array("i"), each), sample_from=4)
        for each in contexts
    ]
    with gpu.current():
        seats = gpu.upload(np.zeros(len(step), np.int32))
        sampler = Sampler(gpu, lambda rows: rows, VOCABULARY, seats, 7)
        results = sampler.launch(step, gpu.upload(np.tile(logits, (len(step), 1))))()
    return [token for [token] in results]


def by_the_rules(context, allowed):
    from backends.cuda.jobs import uniform

    params, logits = context.params, LOGITS.astype(np.float64)
    for token in {*PROMPT, *GENERATED}:
        penalty, count = params.repetition_penalty or 1, GENERATED.count(token)
        logits[token] *= 1 / penalty if logits[token] > 0 else penalty
        logits[token] -= count * (params.frequency_penalty or 0)
        logits[token] -= min(count, 1) * (params.presence_penalty or 0)
    for token, bias in params.logit_bias.items():
        logits[token] += bias
    logits[list(context.stop_ids) if params.min_tokens > len(GENERATED) else []] = -np.inf
    logits[~allowed] = -np.inf
    if params.temperature == 0:
        return logits.argmax()
    order = np.argsort(-logits, kind="stable")[: params.top_k]
    weights = np.exp((logits[order] - logits.max()) * context.inverse_temperature)
    before = (np.cumsum(weights) - weights) / weights.sum()
    weights *= ((before < context.top_p) | (before == 0)) & (weights >= (params.min_p or 0))
    if not params.top_k:
        weights, order = weights[np.argsort(order)], np.sort(order)
    [noise] = uniform(np.array([context.key % 2**64], np.uint64), np.array([5]))
    return order[np.searchsorted(np.cumsum(weights), noise * weights.sum())]


def test_every_setting_follows_the_rules_in_one_batch(gpu):
    settings = [
        {},
        {"temperature": 0.4},
        {"top_k": 5},
        {"top_k": 4500, "temperature": 2},
        {"top_p": 0.6},
        {"top_p": 0},
        {"top_p": 0.98, "temperature": 2},
        {"top_p": 0.5, "min_p": 0.001},
        {"top_p": 0.99, "min_p": 0.2},
        {"min_p": 0.1},
        {"temperature": 0.7, "top_k": 40, "top_p": 0.8, "min_p": 0.05},
        {"temperature": 0, "repetition_penalty": 3},
        {"temperature": 0, "frequency_penalty": -2},
        {"top_k": 3, "presence_penalty": 2, "logit_bias": {BEST[0]: -100, 17: 9}},
        {"temperature": 0, "min_tokens": 4},
        {"temperature": 0, "min_tokens": 3},
    ]
    everything, odd = np.ones(VOCABULARY, bool), np.arange(VOCABULARY) % 3 == 1
    odd[BEST[0]] = False
    bits = np.packbits(np.pad(odd, (0, -VOCABULARY % 32)), bitorder="little").view(np.int32)
    contexts = [
        SequenceContext(
            SamplingParams(**each),
            key=-(7**21) + 3 * index + masked,
            stop_ids=(BEST[0],),
            allowed_tokens=(lambda _: bits) if masked else None,
        )
        for index, each in enumerate(settings)
        for masked in (False, True)
    ]
    expected = [by_the_rules(each, odd if each.allowed_tokens else everything) for each in contexts]
    assert [token.id for token in sample(gpu, contexts)] == expected
    assert len(set(expected)) > 12


def test_llama_cpps_filters_follow_its_rules_beside_a_plain_row(gpu):
    from backends.cuda.jobs import uniform

    logits = np.where(np.arange(VOCABULARY) % 7 == 3, -np.inf, LOGITS)
    settings = [*SETTINGS, {"top_k": 5}]
    contexts = [SequenceContext(SamplingParams(**each), key) for key, each in enumerate(settings)]
    noises = uniform(np.arange(len(settings), dtype=np.uint64), np.array([5]))
    expected = [drawn_token(logits, noises[key], **each) for key, each in enumerate(settings)]
    assert [token.id for token in sample(gpu, contexts, logits)] == expected


def test_dry_penalises_each_drafted_position_for_itself(gpu):
    from backends.cuda.sampler import Sampler

    params = SamplingParams(temperature=0, dry_multiplier=0.3, dry_sequence_breakers=())
    context = SequenceContext(params, 0, dry=DryPenalty(params, None))
    history = [BEST[0]]
    while len(history) < 10:
        history.append(int((LOGITS - dry_penalties(history, VOCABULARY, 0.3)).argmax()))
    piece = slice_of(array("i", history[:9]), 1, 0, 9, 0, array("i"), context)
    with gpu.current():
        sampler = Sampler(gpu, lambda rows: rows, VOCABULARY, gpu.upload(np.zeros(1, np.int32)), 7)
        [sampled] = sampler.launch([piece], gpu.upload(np.tile(LOGITS, (9, 1))))()
    assert [token.id for token in sampled] == history[1:]
    assert len(set(history)) > 1


@pytest.mark.parametrize("last_n", [0, 1, 2, 5, -1])
def test_the_window_moves_with_plain_drafted_and_early_steps(gpu, last_n):
    from backends.cuda.sampler import Sampler

    penalties = {"repeat_penalty": 3, "frequency_penalty": 0.5, "presence_penalty": 0.2}
    context = SequenceContext(SamplingParams(temperature=0, repeat_last_n=last_n, **penalties), 0)
    history = [BEST[0], BEST[1], BEST[0], BEST[3]]
    while len(history) < 20:
        first = 0 if last_n < 0 else max(0, len(history) - last_n)
        history.append(int(penalised(LOGITS, history[first:], **penalties).argmax()))
    # The position of each step, how many tokens it drafts, and whether it starts before the host
    # knows the last token. The last step goes back, as after a preemption.
    steps = [
        (3, 0, False),
        (4, 0, True),
        (5, 3, False),
        (7, 0, False),
        (15, 2, False),
        (6, 0, False),
    ]
    with gpu.current():
        sampler = Sampler(gpu, lambda rows: rows, VOCABULARY, gpu.upload(np.zeros(1, np.int32)), 7)
        for at, drafted, is_early in steps:
            end = at + 1 + drafted
            tokens = array("i", history[: at if is_early else end])
            piece = slice_of(tokens, 4, at, end, at, array("i"), context)
            [sampled] = sampler.launch([piece], gpu.upload(np.tile(LOGITS, (drafted + 1, 1))))()
            assert [token.id for token in sampled] == history[at + 1 : end + 1]


def test_logprobs_are_raw_and_ties_go_to_the_lower_id(gpu):
    logits = LOGITS.copy()
    logits[[40, 4999]] = 30
    exact = logits - np.logaddexp.reduce(logits.astype(np.float64))
    biased = SamplingParams(temperature=0, logit_bias={BEST[4]: 100})
    context = SequenceContext(biased, 0, logprobs=3, prompt_logprobs=0, probe_ids=(5002, 0))
    token, plain = sample(gpu, [context, SequenceContext(SamplingParams(temperature=0), 0)], logits)
    assert (token.id, token.rank, plain.id, plain.logprob) == (BEST[4], 7, 40, None)
    assert [each for each, _ in token.top + token.probed] == [40, 4999, BEST[0], 5002, 0]
    for each, logprob in [(token.id, token.logprob), *token.top, *token.probed]:
        assert logprob == pytest.approx(exact[each], abs=1e-5)
    [scored] = sample(gpu, [context], logits, sampled=False)
    assert (scored.id, scored.logprob, scored.top) == (9, pytest.approx(exact[9], abs=1e-5), ())


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_row_that_is_not_finite_has_no_token(gpu, bad):
    logits = LOGITS.copy()
    logits[77] = bad
    banned = SequenceContext(SamplingParams(min_tokens=9), 0, stop_ids=(77,), logprobs=2)
    assert [
        each.id for each in sample(gpu, [SequenceContext(SamplingParams(), 0), banned], logits)
    ] == [
        -1,
        -1,
    ]


def test_a_row_with_every_token_banned_has_no_token(gpu):
    nothing = np.zeros(-(-VOCABULARY // 32), np.int32)
    assert (
        sample(gpu, [SequenceContext(SamplingParams(), 0, allowed_tokens=lambda _: nothing)])[0].id
        == -1
    )
