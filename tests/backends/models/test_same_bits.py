"""Each family gives the same bits however the scheduler cuts, mixes and repeats its work."""

from array import array
from dataclasses import replace

import pytest

from backends.contract.sampling import SamplingParams
from backends.cpu.loading import load_on_cpu
from backends.runtime.opening import open_source
from backends.runtime.options import LocalOptions
from backends.runtime.sequence_context import SequenceContext
from scheduler.cache.forks import mark_forks
from scheduler.cache.kinds import PAGED
from scheduler.policy import Scheduler
from scheduler.sequence import Match, Sequence
from scheduler.speculation import Speculation
from tests.support.families import FAMILIES
from tests.support.models import random_ids, write_random_model
from tests.support.runs import Recorder

PROMPT, REPLY = random_ids(130), 50
CASES = {name: (*each, None) for name, each in FAMILIES.items()} | {
    f"{name} in q4_0": (family, settings | {"hidden_size": 96, "intermediate_size": 96}, "q4_0")
    for name, (family, settings) in FAMILIES.items()
    if name in ("qwen3.5 moe", "gpt-oss")
}


@pytest.fixture(scope="module", params=CASES)
def loaded(request, tmp_path_factory):
    family, settings, quantization = CASES[request.param]
    write_random_model(folder := tmp_path_factory.mktemp("model"), family, **settings)
    options = LocalOptions(
        str(folder), skip_tokenizer_init=True, max_num_batched_tokens=140, quantization=quantization
    )
    model = load_on_cpu(open_source(options).decoder, options)
    yield model
    model.runner.close()


def scheduler_of(loaded, speculation=None, **changes):
    config = replace(loaded.sizes.scheduler, snapshot_interval=48, **changes)
    return Scheduler(config, speculation, loaded.runner.release, loaded.copy_block)


def replies(loaded, scheduler, *prompts, forked=False):
    transcripts = [Recorder() for _ in prompts]
    sequences = []
    for prompt, transcript in zip(prompts, transcripts, strict=True):
        context = SequenceContext(SamplingParams(temperature=1), key=7, logprobs=20)
        sequences.append(Sequence(prompt, REPLY, transcript, context=context))
    if forked:
        mark_forks(sequences, scheduler.config.block_size)
    for sequence in sequences:
        scheduler.add(sequence)
    while step := scheduler.schedule():
        scheduler.commit(loaded.runner.execute(step))
        scheduler.look_ahead()
    assert all(len(each.tokens) == REPLY for each in transcripts)
    return [each.tokens for each in transcripts]


@pytest.fixture(scope="module")
def alone(loaded):
    return replies(loaded, scheduler_of(loaded, enable_prefix_caching=False), PROMPT)[0]


def test_at_every_chunk_size(loaded, alone):
    for size in [*range(1, 20), 31, 32, 33, 64, 129]:
        assert replies(loaded, scheduler_of(loaded, max_num_batched_tokens=size), PROMPT) == [alone]


def test_in_a_crowd(loaded, alone):
    others = [random_ids(1 + 7 * seed, seed) for seed in range(1, 20)]
    crowd = [*others[:9], PROMPT, PROMPT[:100] + others[3], PROMPT, *others[9:]]
    got = replies(loaded, scheduler_of(loaded), *crowd)
    assert got[9] == got[11] == alone


@pytest.mark.parametrize(("shared", "least_cached"), [(130, 112), (128, 112), (100, 96), (60, 48)])
def test_from_a_warm_cache(loaded, alone, shared, least_cached):
    scheduler = scheduler_of(loaded)
    replies(loaded, scheduler, PROMPT[:shared] + random_ids(130 - shared, seed=1))
    assert replies(loaded, scheduler, PROMPT) == [alone]
    assert scheduler.stats.prefix_cache_hits >= least_cached


def test_from_a_siblings_block(loaded, alone):
    scheduler = scheduler_of(loaded)
    sibling = PROMPT[:75] + random_ids(55, seed=1)
    assert replies(loaded, scheduler, sibling, PROMPT, forked=True)[1] == alone
    assert scheduler.stats.prefix_cache_hits == (64 if scheduler.cache.recurrent else 75)


@pytest.mark.parametrize("caching", [True, False])
def test_after_preemption(loaded, alone, caching):
    groups = {**loaded.sizes.scheduler.cache_groups, PAGED: 14}
    scheduler = scheduler_of(loaded, cache_groups=groups, enable_prefix_caching=caching)
    assert replies(loaded, scheduler, [5], [6], PROMPT)[2] == alone
    assert scheduler.stats.preemptions


class FallibleLookup:
    """Knows the reply, but gets every seventh token wrong."""

    def __init__(self, reply):
        self.guesses = [token.id ^ (at % 7 == 0) for at, token in enumerate(reply)]

    def find(self, sequence, limit):
        guesses = self.guesses[sequence.generated :][:limit]
        return Match(32, array("i", [guess % 333 for guess in guesses]))

    def remember(self, sequence):
        pass


def test_with_drafts(loaded, alone):
    scheduler = scheduler_of(loaded, Speculation(FallibleLookup(alone)))
    assert replies(loaded, scheduler, PROMPT) == [alone]
    assert 20 < scheduler.stats.accepted_tokens < scheduler.stats.draft_tokens
    # What the drafts left in the cache must be right too.
    longer = PROMPT + [token.id for token in alone]
    assert replies(loaded, scheduler, longer) == replies(loaded, scheduler_of(loaded), longer)
    assert scheduler.stats.prefix_cache_hits >= 176
