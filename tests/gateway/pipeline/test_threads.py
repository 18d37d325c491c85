"""Work that grows with a request or a reply leaves the event loop. Small work stays on it."""

import asyncio

import pytest

from gateway.dialects.openai.completions import CompletionEncoder
from gateway.dialects.responses.encoder import ResponseEncoder
from gateway.dialects.sglang.generate import GenerateEncoder
from tests.support.server import TEXT


@pytest.fixture
def watch(monkeypatch):
    """Patches a method, and returns a list that says for each use whether it was on the loop."""

    def start(kind, name):
        method = getattr(kind, name)
        on_loop = []

        def watched(*arguments):
            try:
                on_loop.append(bool(asyncio.get_running_loop()))
            except RuntimeError:
                on_loop.append(False)
            return method(*arguments)

        monkeypatch.setattr(kind, name, watched)
        return on_loop

    return start


def test_a_long_echo_is_encoded_on_a_thread_and_the_tokens_after_it_are_not(quick, watch):
    on_loop = watch(CompletionEncoder, "events")
    quick.stream(TEXT, prompt=[5] * 1100, echo=True, max_tokens=2)
    assert on_loop == [False, True, True]


def test_a_whole_reply_is_encoded_on_a_thread_if_it_has_many_logprobs(quick, watch):
    on_loop = watch(CompletionEncoder, "whole")
    for logprobs in (0, 20):
        quick.complete(max_tokens=60, logprobs=logprobs)
    assert on_loop == [True, False]


def test_events_that_repeat_all_logprobs_leave_the_loop_once_those_are_many(quick, watch):
    on_loop = watch(GenerateEncoder, "events")
    scored = {"return_logprob": True, "top_logprobs_num": 20}
    quick.stream("/generate", text="a", sampling_params={"max_new_tokens": 60}, **scored)
    assert (on_loop[0], on_loop[-1]) == (True, False)


def test_a_large_requests_snapshots_are_encoded_on_a_thread(quick, watch):
    on_loop = watch(ResponseEncoder, "snapshot")
    for size in (10, 20_000):
        request = {"input": "a", "metadata": {"note": "a" * size}, "max_output_tokens": 2}
        quick.send("/v1/responses", **request, stream=True, store=False)
    assert on_loop == [True] * 3 + [False] * 3
