import asyncio
import json
import sys
from itertools import islice, pairwise

import numpy as np
import pytest

from backends.contract.errors import StartupError
from gateway.cli.bench.load import Load, arrival_times
from gateway.cli.bench.options import check_plot, parse_loads
from gateway.cli.bench.stream import ReplyError, Sample, read_stream
from gateway.cli.bench.summary import summarise
from gateway.cli.bench.target import base_url
from gateway.cli.bench.workload import Workload


def test_figures_follow_from_the_samples():
    samples = [
        Sample(10, 11, [10.1, 10.2, 10.5], prompt_tokens=7, reported_tokens=5),
        Sample(10, 12, [10.3, 10.5], prompt_tokens=9, reported_tokens=3),
        Sample(11, 14, [11.001, 13], error="broke"),
    ]
    result = summarise(Load.of_clients(2, 3), samples)
    assert (result.seconds, result.completed, result.errors) == (4, 2, {"broke": 1})
    assert (result.prompt_tokens, result.output_tokens) == (16, 8)
    assert (result.requests_per_second, result.output_tokens_per_second) == (0.5, 2)
    first, gaps = result.first_token_ms, result.inter_token_ms
    assert (first.p50, first.p90, first.p99, first.max) == (200, 280, 298, 300)
    assert (gaps.mean, gaps.p50, gaps.max) == (200, 200, 300)
    assert result.per_output_token_ms.max == 100
    assert result.end_to_end_ms.mean == 1500
    assert not result.tokens_are_estimated


def test_without_usage_events_count_as_tokens():
    result = summarise(Load.of_clients(1, 1), [Sample(0, 1, [0.5])])
    assert (result.output_tokens, result.tokens_are_estimated) == (1, True)
    assert result.prompt_tokens is result.inter_token_ms is result.per_output_token_ms is None


async def read(text, piece=7):
    async def pieces():
        for start in range(0, len(data := text.encode()), piece):
            yield data[start : start + piece]

    await read_stream(pieces(), sample := Sample(0))
    return sample


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
async def test_only_events_with_output_are_tokens(newline):
    deltas = [
        {"role": "assistant", "content": ""},
        {"reasoning_content": "é"},
        {"content": "\u2028"},
    ]
    events = [{"choices": [{"delta": delta}], "usage": None} for delta in deltas]
    events.append({"choices": [], "usage": {"prompt_tokens": 3, "completion_tokens": 4}})
    lines = [f"data:{json.dumps(event, ensure_ascii=False)}" for event in events]
    sample = await read((newline * 2).join([": ping", *lines, "data: [DONE]", ""]))
    assert (len(sample.arrivals), sample.prompt_tokens, sample.output_tokens) == (2, 3, 4)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ('{"choices": [{"text": "a"}]}', "ended before"),
        ('{"error": {"message": "out of\\n\\u001bmemory"}}', "out of memory"),
        ("nonsense", "not in OpenAI's format"),
        ("[1]", "not in OpenAI's format"),
        ('{"choices": [3]}', "not in OpenAI's format"),
        ('{"usage": {"prompt_tokens": null}}', "not in OpenAI's format"),
    ],
)
async def test_a_broken_stream_is_a_failure(data, cause):
    with pytest.raises(ReplyError, match=cause):
        await read(f"data: {data}\n\n")


async def test_clients_keep_exactly_their_number_in_flight():
    flying, seen = 0, []

    async def send(_):
        nonlocal flying
        flying += 1
        seen.append(flying)
        await asyncio.sleep(0)
        flying -= 1

    await Load.of_clients(3, 10).apply(send, 0)
    assert seen == [1, 2] + [3] * 8


async def test_arrivals_do_not_wait_for_replies():
    everyone, dues = asyncio.Barrier(20), []

    async def send(due):
        dues.append(due)
        await everyone.wait()

    await asyncio.wait_for(Load.at_rate(1000, 20).apply(send, 5), 60)
    assert [due - dues[0] for due in dues] == pytest.approx(arrival_times(1000, 20, 5), abs=1e-6)


def test_arrivals_are_poisson_at_the_stated_rate():
    gaps = np.array([b - a for a, b in pairwise(arrival_times(4, 20_000, 0))])
    assert gaps.mean() == pytest.approx(0.25)
    assert gaps.std() == pytest.approx(0.25, rel=0.03)
    assert [arrival_times(4, count, 0) for count in (1, 2)] == [[0], [0, 0.25]]


def test_prompts_share_only_the_shared_words():
    def prompts(seed):
        bodies = Workload("m", "completions", 6, 4, 8, True, seed).bodies()
        return [tuple(body["prompt"].split()) for body in islice(bodies, 50)]

    assert {len(words) for words in prompts(1)} == {10}
    assert len({words[:4] for words in prompts(1)}) == 1
    assert len({words[4:] for words in prompts(1)}) == 50
    assert prompts(1) == prompts(1) != prompts(2)


def test_extra_fields_add_replace_and_remove():
    extra = {"max_tokens": None, "max_completion_tokens": 9, "model": "other"}
    body = next(Workload("m", "chat", 1, 0, 8, False, 0, extra).bodies())
    assert body.keys() == {"model", "messages", "max_completion_tokens", "stream", "stream_options"}
    assert body["model"] == "other"


@pytest.mark.parametrize(
    ("given", "path"),
    [("", "/v1/"), ("/v1/", "/v1/"), ("/v1/chat/completions", "/v1/"), ("/api/v3", "/api/v3/")],
)
def test_the_base_url(given, path):
    assert base_url(f"http://localhost:1{given}") == f"http://localhost:1{path}"


@pytest.mark.parametrize(
    "url",
    ["localhost:1", "ftp://localhost", "http://", "http://localhost:x", "http://a:b@localhost"],
)
def test_an_unusable_url_is_refused(url):
    with pytest.raises(StartupError, match="--url"):
        base_url(url)


def test_the_default_sweep_gives_way_to_rates():
    assert [(load.level, load.requests) for load in parse_loads(None, None, None)] == [
        (1, 16),
        (4, 16),
        (16, 64),
    ]
    assert parse_loads(None, "2", None) == [Load("rate", 2, 40)]


@pytest.mark.parametrize("levels", ["", "0", "-1", "1,,2", "nan", "inf", "x"])
def test_unusable_levels_are_refused(levels):
    with pytest.raises(StartupError, match="--concurrency"):
        parse_loads(levels, None, None)
    with pytest.raises(StartupError, match="--rate"):
        parse_loads(None, levels, None)


def test_a_missing_extra_names_the_install_command(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(StartupError, match=r'pip install "\.\[plot\]"'):
        check_plot(tmp_path / "plot.png")
