"""Where a prompt resumes when some layers have a state, or see only a window."""

import random

import pytest

from scheduler.lookup import PromptLookup
from tests.scheduler.fakes import continuation, drain, make, sequence, step

ROOMY = {"blocks": 900, "max_num_batched_tokens": 50, "snapshot_interval": 64}
STATES, WINDOW = {"states": 16}, {"window": 10, "window_blocks": 60}
each_kind = pytest.mark.parametrize("kind", [STATES, WINDOW, STATES | WINDOW])


def text(length, seed=0):
    return random.Random(seed).choices(range(3, 200), k=length)


def cached(world, prompt, max_tokens=1):
    drain(*world, each := sequence(prompt, max_tokens))
    assert each.listener.tokens == continuation(prompt, max_tokens)
    return each.listener.cached


@each_kind
@pytest.mark.parametrize("lookup", [None, PromptLookup()])
def test_the_next_turn_resumes_near_the_end_of_the_prompt_or_of_the_reply(kind, lookup):
    world, prompt = make(lookup, **ROOMY, **kind), text(202)
    cached(world, prompt, 300)
    assert cached(world, prompt + continuation(prompt, 300) + text(9)) == 500
    # Many templates leave the reply's thoughts out, and the tokens that opened them.
    assert cached(world, prompt[:-3] + text(30)) == 196


def test_a_branch_anywhere_computes_less_than_an_interval_again():
    for length in range(1, 300, 13):
        world = make(**ROOMY, **STATES)
        cached(world, text(300))
        assert 0 <= length - cached(world, [*text(length), 0, 0]) < 64


@each_kind
def test_a_system_prompt_is_found_once_two_prompts_have_parted_there(kind):
    world, system = make(**ROOMY, **kind), text(101)
    hits = [cached(world, system + text(400, seed)) for seed in range(1, 5)]
    assert hits[2:] == [100, 100]


def test_choices_that_arrive_together_wait_for_one_snapshot():
    scheduler, runner = make(**ROOMY | {"max_num_batched_tokens": 500}, **STATES)
    choices = [sequence(text(102), 1) for _ in range(4)]
    drain(scheduler, runner, *choices)
    assert [each.listener.cached for each in choices] == [0, 96, 96, 96]


@each_kind
def test_a_long_prompt_does_not_flush_other_conversations(kind):
    world = make(**ROOMY, **kind)
    prompts = [text(30, seed) for seed in (1, 2, 3)]
    for prompt in [*prompts, text(2500)]:
        cached(world, prompt)
    assert all(cached(world, prompt + text(5)) >= 24 for prompt in prompts)


def test_a_long_reply_keeps_one_snapshot_beside_the_intervals():
    scheduler, runner = make(**ROOMY, states=100)
    drain(scheduler, runner, sequence([1], 200))
    assert scheduler.cache.pools["states"].cached == 200 // 64 + 1


def test_a_window_holds_few_blocks_however_long_the_sequence():
    scheduler, runner = make(**ROOMY, window=10, window_blocks=900)
    scheduler.add(sequence(text(1000), 100))
    held = []
    while scheduler.waiting or scheduler.running:
        step(scheduler, runner)
        held.append(scheduler.cache.pools["window"].in_use)
    assert max(held) == 3


def test_window_blocks_are_shared_fairly():
    scheduler, runner = make(**ROOMY, window=12, window_blocks=16)
    for seed in range(4):
        scheduler.add(sequence(text(14, seed), 400, tenant="many"))
    for _ in range(3):
        step(scheduler, runner)
    scheduler.add(late := sequence(text(20, 9), 1, tenant="one"))
    for _ in range(3):
        step(scheduler, runner)
    assert late.finished
