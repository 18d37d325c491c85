import zlib
from concurrent.futures import Future
from functools import partial

from hypothesis import given, settings
from hypothesis import strategies as st

from scheduler.cache.kinds import Windowed
from scheduler.lookup import PromptLookup
from scheduler.sequence import Finish
from tests.scheduler.fakes import (
    FAULTS,
    Guesser,
    continuation,
    drain,
    fail_a_step,
    make,
    sequence,
    step,
)

requests = st.fixed_dictionaries(
    {
        "prompt": st.builds(
            lambda shared, own: [1] * shared + own,
            st.integers(0, 14),
            st.lists(st.integers(0, 2), min_size=1, max_size=10),
        ),
        "max_tokens": st.integers(0, 16),
        "tenant": st.sampled_from("abc"),
        "stop_at": st.none() | st.integers(1, 16),
        "score_from": st.none() | st.integers(0, 25),
    }
)
events = st.lists(
    requests | st.sampled_from(["step", "step", "hold", "free", "abort", "fail", "oom", "lost"]),
    max_size=40,
)


@settings(max_examples=1600)
@given(
    events,
    st.integers(10, 20),
    st.integers(1, 30),
    st.integers(1, 6),
    st.booleans(),
    st.sampled_from([None, PromptLookup(), Guesser(0, length=32), Guesser(1)]),
    st.just(0) | st.integers(1, 14),
    st.just(0) | st.integers(2, 12),
    st.sampled_from([0, 1, 100]),
)
def test_any_schedule_gives_each_sequence_its_own_result(
    script, blocks, budget, seats, caching, lookup, window, states, ahead
):
    scheduler, runner = make(
        lookup,
        is_wrong=None if ahead else lambda position: position % 5 == 0,
        blocks=blocks,
        max_num_batched_tokens=budget,
        max_num_seqs=seats,
        enable_prefix_caching=caching,
        window=window,
        window_blocks=min(Windowed(window).most_blocks(budget, 4), 10) + blocks % 5,
        states=states,
        snapshot_interval=12,
        run_ahead_after=ahead,
    )
    added, awaited = [], {}
    for event in script:
        if isinstance(event, dict):
            may_wait = not ahead or len(added) % 4 == 2
            awaits = partial(awaited.get, len(added)) if may_wait else None
            added.append((event, sequence(**event, awaits=awaits)))
            scheduler.add(added[-1][1])
        elif event == "step":
            step(scheduler, runner)
        elif event == "hold":
            # As a grammar does: only once a token has been generated.
            decoding = (
                n for n, (_, each) in enumerate(added) if each.generated and each.uncomputed == 1
            )
            awaited |= {number: Future() for number in list(decoding)[::2]}
        elif event == "free":
            awaited.clear()
        elif event in FAULTS:
            fail_a_step(scheduler, runner, event, blocks_left=10)
        elif added:
            scheduler.finish(added[len(added) // 2][1], Finish.ABORT)
    awaited.clear()
    drain(scheduler, runner)

    assert not any(pool.in_use for pool in scheduler.cache.pools.values())
    assert all(sum(rows) <= budget and len(rows) <= seats and all(rows) for rows in runner.steps)
    for request, each in added:
        prompt, [reason] = request["prompt"], each.listener.finishes
        expected = continuation(prompt, request["max_tokens"])[: request["stop_at"]]
        if reason in (Finish.ABORT, Finish.ERROR):
            assert each.listener.tokens == expected[: len(each.listener.tokens)]
            continue
        assert each.listener.tokens == expected
        assert reason == (Finish.STOP if len(expected) == request["stop_at"] else Finish.LENGTH)
        first = len(prompt) if request["score_from"] is None else max(request["score_from"], 1)
        scores = [zlib.crc32(bytes(prompt[:end])) for end in range(first, len(prompt))]
        assert each.listener.scores == scores


def test_requests_that_arrive_together_compute_their_prefix_once():
    scheduler, runner = make(max_num_batched_tokens=24)
    arrivals = [sequence([1] * 40 + [tail], 1) for tail in range(3)]
    drain(scheduler, runner, *arrivals)
    assert scheduler.stats.computed_tokens == 40 + 3
    assert [each.listener.cached for each in arrivals] == [0, 40, 40]


def test_a_salt_keeps_prefixes_apart():
    scheduler, runner = make()
    arrivals = [sequence([1] * 9, 1, salt=salt) for salt in (b"a", b"b", b"a")]
    drain(scheduler, runner, *arrivals)
    assert [each.listener.cached for each in arrivals] == [0, 0, 8]


def test_a_mark_keeps_equal_tokens_apart_from_its_block_on():
    scheduler, runner = make()
    arrivals = [sequence([1] * 13, 1, media_hashes=[(5, mark)]) for mark in (b"a", b"b", b"a")]
    drain(scheduler, runner, *arrivals)
    assert [each.listener.cached for each in arrivals] == [0, 4, 12]


def test_clients_take_turns():
    scheduler, runner = make(max_num_seqs=1)
    arrivals = [sequence([0], 1, tenant=client) for client in "aaaabb"]
    for each in arrivals:
        scheduler.add(each)
    order = ""
    while scheduler.waiting:
        order += next(iter(scheduler.waiting)).share_id
        step(scheduler, runner)
    assert order == "ababaa"


def test_decodes_go_before_a_long_prompt():
    scheduler, runner = make(max_num_batched_tokens=8)
    scheduler.add(sequence([0], 5))
    step(scheduler, runner)
    drain(scheduler, runner, sequence([1] * 20, 1))
    assert runner.steps[1:4] == [[1, 7], [1, 7], [1, 6]]


def test_a_slow_step_shrinks_chunks_only_while_a_stream_waits():
    scheduler, runner = make(blocks=999, max_num_batched_tokens=400, max_pause_seconds=0.25)
    scheduler.add(sequence([0] * 400, 2))
    results = runner.execute(scheduler.schedule())
    scheduler.pace(2.0)
    scheduler.commit(results)
    drain(scheduler, runner, sequence([1] * 450, 1))
    assert runner.steps[1:] == [[1, 50], [400]]


def test_without_chunking_a_prompt_waits_for_a_step_that_holds_it():
    scheduler, runner = make(max_num_batched_tokens=12, enable_chunked_prefill=False)
    drain(scheduler, runner, sequence([0] * 8, 1), sequence([1] * 8, 1))
    assert runner.steps == [[8], [8]]


def test_the_newest_sequence_is_preempted():
    scheduler, runner = make(blocks=4)
    old, new = sequence([0] * 8, 8), sequence([1] * 8, 8)
    scheduler.add(old)
    scheduler.add(new)
    step(scheduler, runner)
    step(scheduler, runner)
    assert (list(scheduler.running), list(scheduler.waiting)) == ([old], [new])
    assert scheduler.stats.preemptions == 1


def test_the_least_recently_used_prefix_is_evicted_first():
    scheduler, runner = make(blocks=5)
    cached = []
    for token in (0, 1, 0, 2, 0, 1):
        drain(scheduler, runner, each := sequence([token] * 9, 1))
        cached.append(each.listener.cached)
    assert cached == [0, 0, 8, 0, 8, 0]


def test_blocks_that_hold_nothing_are_reused_before_new_ones():
    scheduler, runner = make(enable_prefix_caching=False)
    for _ in range(5):
        drain(scheduler, runner, sequence([1] * 7, 1))
    assert {block for block, _ in runner.cells} == {0, 1}


def test_the_worked_example_of_the_manual():
    scheduler, runner = make(block_size=16, max_num_batched_tokens=32)
    system_prompt = [1] * 32
    a = sequence(system_prompt + [0] * 8, 3)
    b = sequence(system_prompt + [2] * 40, 2)
    scheduler.add(a)
    step(scheduler, runner)
    step(scheduler, runner)
    drain(scheduler, runner, b)
    assert runner.steps == [[32], [8], [1, 31], [1, 9], [1]]
    assert b.listener.cached == 32
