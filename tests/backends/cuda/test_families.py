"""Every family on the CUDA runner: against transformers, and against itself in other steps."""

import numpy as np
import pytest

from backends.models.families import MODEL_TYPES
from scheduler.arithmetic import ceil_div
from scheduler.cache.kinds import PAGED
from scheduler.config import BLOCK_SIZE
from tests.support.cuda import DTYPES, INTERPRETED, distributions, on_gpu, request, running
from tests.support.encoders import describe, write_model
from tests.support.families import FAMILIES, GEMMA4
from tests.support.models import random_ids, write_random_model
from tests.support.runs import run_to_end

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("gpu")]

EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 40, "head_dim": 16}
CASES = FAMILIES | {
    "gemma4 unified": ("gemma4_unified_text", GEMMA4),
    "llama with biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "mistral window": ("mistral", {"sliding_window": 7, "num_key_value_heads": 6}),
    "smollm3": ("smollm3", {"no_rope_layers": [0, 1], "pad_token_id": None}),
    "qwen4 moe": ("qwen4_moe_text", FAMILIES["qwen4 with experts and n-grams"][1]),
    "qwen2": ("qwen2", {}),
    "qwen3 tied": ("qwen3", {"head_dim": 128, "tie_word_embeddings": True}),
    "qwen3 experts": ("qwen3_moe", EXPERTS | {"norm_topk_prob": True, "mlp_only_layers": [0]}),
    "qwen3 experts as routed": ("qwen3_moe", EXPERTS | {"norm_topk_prob": False}),
}
ENCODERS = {"bert": "mean", "roberta": "cls", "xlm-roberta": "cls", "qwen3": "lasttoken"}
ENCODERS |= {"nomic_bert": "mean", "modernbert": "max", "mpnet": "mean", "gemma3_text": "mean"}
ENCODERS |= {"distilbert": "cls"}
# These put a vision tower before the language model of another family.
WRAPPERS = {"idefics3", "mistral3", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe"}
# test_speech.py has it.
HEARING = {"whisper"}
MEAN_ERRORS = {"float32": 1e-5, "float16": 0.003, "bfloat16": 0.03}
SHORT = DTYPES[-1]
# Windows get blocks of their own only if a step is much shorter than the context.
TILE_K = {"max_num_batched_tokens": 64 if INTERPRETED else 256}
SCORED = {"logprobs": 3}


def test_no_family_is_left_out():
    tested = [*(family for family, _ in CASES.values()), *ENCODERS]
    assert {name.removesuffix("_text").replace("-", "_") for name in tested} == {
        *MODEL_TYPES
    } - WRAPPERS - HEARING


@pytest.mark.parametrize(
    ("case", "dtype"),
    [(case, "float32") for case in CASES]
    + [(case, SHORT) for case in CASES if not INTERPRETED]
    + [("qwen3 tied", "float16")],
)
def test_logprobs_match_transformers(torch, case, dtype, tmp_path):
    family, settings = CASES[case]
    # Past the windows, and past the periods of the ropes that have them.
    length = (36 if case in ("phi3", "ministral3") else 24) if INTERPRETED else 400
    reference, ids = write_random_model(tmp_path, family, **settings), random_ids(length)
    with on_gpu(tmp_path, dtype=dtype, logits_chunk_size=13, **TILE_K) as loaded:
        got = distributions(loaded, ids, max_num_batched_tokens=min(length - 4, 200))
    error = abs(got - reference(torch.tensor([ids])).logits[0].log_softmax(-1).detach().numpy())
    assert error.mean() < MEAN_ERRORS[dtype]
    # In 16 bits, a near tie in a router may swap an expert.
    assert dtype != "float32" or error.max() < 2e-4


def assert_the_same_bits(load, length, count, others):
    def own():
        settings = {"max_tokens": count, "top_p": 0.9, "presence_penalty": 0.5}
        return request(random_ids(length), 7, context=SCORED, **settings)

    def crowd():
        return [request(random_ids(3 + n, n), n, max_tokens=2, top_k=9) for n in range(1, others)]

    with load(enforce_eager=True) as eager:
        [alone] = run_to_end(eager, [own()], run_ahead_after=0)
    with load() as graphed:
        # A shared prefix, padded steps of over 32 rows, and decodes that are launched ahead.
        together = run_to_end(graphed, [*crowd(), own(), own()], run_ahead_after=1)
        # Chunks, and just enough blocks for the long sequence alone, so that it is preempted.
        blocks = ceil_div(length + count, BLOCK_SIZE)
        groups = {**graphed.sizes.scheduler.cache_groups, PAGED: blocks}
        tight = {"cache_groups": groups, "max_num_batched_tokens": length // 2 + 1}
        *_, preempted = run_to_end(graphed, [request([5], max_tokens=count), own()], **tight)
    assert len(alone.tokens) == count
    assert alone.tokens == together[-1].tokens == together[-2].tokens == preempted.tokens


@pytest.mark.parametrize(
    ("case", "dtype"), [*((case, SHORT) for case in CASES), ("qwen3 experts", "float32")]
)
def test_bits_are_the_same_alone_and_among_others(case, dtype, tmp_path):
    family, settings = CASES[case]
    write_random_model(tmp_path, family, **settings)

    def load(**options):
        return on_gpu(tmp_path, dtype=dtype, max_num_seqs=64, **TILE_K, **options)

    assert_the_same_bits(load, *(15, 3, 2) if INTERPRETED else (285, 40, 40))


if not INTERPRETED:

    @pytest.mark.parametrize(
        ("shape", "quantised"), [("qwen3-4b", False), ("qwen3-4b", True), ("qwen3.5-4b", False)]
    )
    def test_bits_are_the_same_at_real_shapes(gpu, shape, quantised):
        from benchmarks.gpu.shapes import FEW_LAYERS, decoder_of, random_model

        def load(**options):
            sizes = {"max_num_seqs": 128, "max_model_len": 4096, "kv_cache_memory": "2GiB"}
            return running(decoder_of(model, quantised=quantised), **sizes, **options)

        model = random_model(shape, gpu.device, **FEW_LAYERS)
        assert_the_same_bits(load, 1501, 24, 100)


def pooled(loaded, prompts, **context):
    requests = [request(ids, context=context) for ids in prompts]
    return np.array([result.pooled for result in run_to_end(loaded, requests)])


@pytest.mark.parametrize("family", ENCODERS)
def test_embeddings_match_transformers_and_keep_their_bits(torch, family, tmp_path):
    from transformers import AutoModel

    model = write_model(tmp_path, AutoModel, family)
    describe(tmp_path, Pooling={"pooling_mode": ENCODERS[family]})
    prompts = [random_ids(length, length) for length in (1, 9, 35 if INTERPRETED else 300)]
    rows = [model(torch.tensor([ids])).last_hidden_state[0].detach() for ids in prompts]
    pool = {"mean": lambda own: own.mean(0), "cls": lambda own: own[0]}
    pool["max"] = lambda own: own.amax(0)
    wanted = list(map(pool.get(ENCODERS[family], lambda own: own[-1]), rows))
    with on_gpu(tmp_path, dtype="float32") as loaded:
        together = pooled(loaded, prompts)
        np.testing.assert_array_equal(pooled(loaded, prompts[1:2]), together[1:2])
    np.testing.assert_allclose(together, torch.stack(wanted), atol=1e-4)


def test_a_classifier_of_tokens_gives_a_row_for_each(torch, tmp_path):
    from transformers import AutoModelForTokenClassification

    model = write_model(tmp_path, AutoModelForTokenClassification, "bert", num_labels=5)
    prompts = [random_ids(length, length) for length in (9, 1, 35 if INTERPRETED else 300)]
    with on_gpu(tmp_path, dtype="float32", max_num_seqs=3) as loaded:
        results = run_to_end(loaded, [request(ids, context={}) for ids in prompts])
    for ids, result in zip(prompts, results, strict=True):
        wanted = model(torch.tensor([ids])).logits[0].detach()
        np.testing.assert_allclose(result.pooled, wanted, atol=1e-4)


def test_a_reranker_tells_the_texts_of_a_pair_apart(torch, tmp_path):
    from transformers import AutoModelForSequenceClassification as Classifier

    model = write_model(tmp_path, Classifier, "bert", num_labels=1)
    ids, segments = random_ids(9), torch.tensor([[0] * 4 + [1] * 5])
    wanted = model(torch.tensor([ids]), token_type_ids=segments).logits.sigmoid().item()
    with on_gpu(tmp_path, dtype="float32") as loaded:
        assert pooled(loaded, [ids], second_segment=4)[0, 0] == pytest.approx(wanted, abs=1e-4)
