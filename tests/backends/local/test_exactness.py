"""A request's tokens and logprobs are the same bits whatever else changes."""

from dataclasses import replace

import pytest

from backends.contract.request import GenerationRequest
from backends.contract.sampling import SamplingParams
from backends.cpu.kernels.isa import supported_isas
from tests.support.local import load, run
from tests.support.marks import slow
from tests.support.models import random_ids, write_random_model

PROMPT = random_ids(2100)
SAMPLING = SamplingParams(temperature=0.9, top_p=0.9, seed=4, max_tokens=24, ignore_eos=True)
REQUEST = GenerationRequest([PROMPT], SAMPLING, logprobs=20, prompt_logprobs=20, score_from=1900)
WIDE = {
    "hidden_size": 96,
    "intermediate_size": 160,
    "max_position_embeddings": 4096,
    "head_dim": 32,
}
MODELS = {
    "bf16": ("llama", {}, {}),
    "q4_0 with a window": ("mistral", {"sliding_window": 700}, {"quantization": "q4_0"}),
    "rounded, with an int8 cache": ("llama", {}, {"dtype": "bfloat16", "kv_cache_dtype": "int8"}),
    "experts": (
        "qwen3_moe",
        {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 40},
        {},
    ),
}


def bits(choice):
    return choice.prompt.tokens[1900:], choice.tokens


@pytest.fixture(scope="module", params=MODELS)
def loader(request, tmp_path_factory):
    family, settings, options = MODELS[request.param]
    write_random_model(folder := tmp_path_factory.mktemp("model"), family, **WIDE, **settings)
    return lambda **more: load(folder, **options, **more)


@pytest.fixture(scope="module")
def alone(loader):
    with loader(max_num_batched_tokens=4096, threads=1, speculation=False) as model:
        [choice] = run(model, REQUEST)
    assert all(len(token.top) == 20 for part in bits(choice) for token in part)
    return bits(choice)


def neighbours(count, longest):
    lengths = (1 + 37 * index % longest for index in range(count))
    return [
        GenerationRequest([random_ids(n, seed=n)], replace(SAMPLING, max_tokens=90))
        for n in lengths
    ]


@pytest.mark.parametrize("budget", [1, 97, *slow(2, 7, 16, 512)])
def test_every_step_budget(loader, alone, budget):
    with loader(max_num_batched_tokens=budget) as model:
        assert bits(run(model, REQUEST)[0]) == alone


@pytest.mark.parametrize("rows", [3, *slow(1, 2, 16, 128, 256)])
def test_every_logits_chunk(loader, alone, rows):
    with loader(logits_chunk_size=rows, max_num_batched_tokens=4096) as model:
        assert bits(run(model, REQUEST)[0]) == alone


@pytest.mark.parametrize("threads", [5, *slow(2, 16)])
def test_any_thread_count(loader, alone, threads):
    with loader(threads=threads) as model:
        assert bits(run(model, REQUEST)[0]) == alone


def test_a_crowd_of_300(loader, alone):
    crowd = neighbours(300, longest=40)
    with loader(max_num_seqs=400, max_num_batched_tokens=1500) as model:
        assert bits(run(model, *crowd[:280], REQUEST, *crowd[280:])[280]) == alone


def test_a_warm_cache(loader, alone):
    with loader() as model:
        [cold], [warm] = run(model, REQUEST), run(model, REQUEST)
    assert (cold.usage.cached_tokens, warm.usage.cached_tokens) == (0, 1888)
    assert bits(cold) == bits(warm) == alone


@pytest.mark.parametrize("caching", [True, *slow(False)])
def test_preemption(loader, alone, caching):
    with loader() as model:
        details = model.info.details
    # A little more than the long request needs.
    window_blocks = details["scheduler"]["cache_groups"].get("window")
    blocks = window_blocks or details["kv_blocks"]
    size = details["kv_cache_bytes"] // blocks * (58 if window_blocks else 146)
    steps = {"max_num_batched_tokens": 32} if window_blocks else {}
    with loader(kv_cache_memory=size, enable_prefix_caching=caching, **steps) as model:
        choices = run(model, *neighbours(8, longest=9), REQUEST)
        assert model.engine.stats().preemptions > 0
    assert bits(choices[-1]) == alone


def test_scoring_equals_generating(loader, alone):
    _, generated = alone
    whole = PROMPT + [token.id for token in generated]
    with loader() as model:
        [scored] = run(
            model, replace(REQUEST, prompts=[whole], sampling=SamplingParams(max_tokens=0))
        )
    assert scored.prompt.tokens[len(PROMPT) :] == generated


@pytest.mark.slow
def test_real_weights(smol):
    with load(smol, threads=2) as model:
        expected = bits(run(model, REQUEST)[0])
    with load(smol, threads=1, max_num_batched_tokens=61, logits_chunk_size=7) as model:
        assert bits(run(model, *neighbours(3, longest=50), REQUEST)[-1]) == expected


@pytest.mark.slow
@pytest.mark.parametrize("isa", [isa.name for isa in supported_isas()])
def test_each_instruction_set_computes_the_same(loader, alone, isa):
    with loader(instruction_set=isa, max_num_batched_tokens=97) as model:
        assert bits(run(model, REQUEST)[0]) == alone
