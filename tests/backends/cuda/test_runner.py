"""The whole CUDA runner, on a GPU or in Triton's interpreter."""

import warnings
from array import array
from dataclasses import replace

import numpy as np
import pytest

from backends.contract.errors import StartupError
from backends.models.ops import Add, ApplyFeatures
from backends.models.rope import read_rope
from backends.runtime.transcripts import run_to_end
from backends.vision.features import Features, Media
from backends.weights.checkpoint import Checkpoint
from backends.weights.tensors import from_floats
from scheduler.step import Slice, StepTooLargeError
from tests.support.cuda import (
    DTYPES,
    INTERPRETED,
    distributions,
    load_matrix,
    on_gpu,
    random_blocks,
    request,
)
from tests.support.models import random_ids, write_random_model

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("gpu")]

EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 40, "head_dim": 16}
CASES = {
    "llama with biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "mistral window": ("mistral", {"sliding_window": 7, "num_key_value_heads": 6}),
    "smollm3": ("smollm3", {"no_rope_layers": [0, 1], "pad_token_id": None}),
    "qwen3 tied": ("qwen3", {"head_dim": 128, "tie_word_embeddings": True}),
    "qwen3 experts": ("qwen3_moe", EXPERTS | {"norm_topk_prob": True, "mlp_only_layers": [0]}),
    "qwen3 experts as routed": ("qwen3_moe", EXPERTS | {"norm_topk_prob": False}),
}
MEAN_ERRORS = {"float32": 1e-5, "float16": 0.003, "bfloat16": 0.03}
SCORED = {"logprobs": 3}


def expected(reference, **inputs):
    return reference(**inputs).logits[0].log_softmax(-1).detach().numpy()


@pytest.mark.parametrize(
    ("case", "dtype"),
    [(case, dtype) for case in CASES for dtype in DTYPES if not INTERPRETED or dtype == "float32"]
    + [("qwen3 tied", "float16")] * INTERPRETED,
)
def test_logprobs_match_transformers(case, dtype, tmp_path):
    import torch

    family, settings = CASES[case]
    reference, ids = (
        write_random_model(tmp_path, family, **settings),
        random_ids(20 if INTERPRETED else 400),
    )
    with on_gpu(tmp_path, dtype=dtype, logits_chunk_size=13) as loaded:
        got = distributions(loaded, ids, max_num_batched_tokens=len(ids) - 3)
    error = abs(got - expected(reference, input_ids=torch.tensor([ids])))
    assert error.mean() < MEAN_ERRORS[dtype]
    # In 16 bits, a near tie in a router may swap an expert.
    assert dtype != "float32" or error.max() < 2e-4


@pytest.mark.parametrize(
    ("case", "dtype"),
    [("llama with biases", "float16"), ("qwen3 experts", "float32")]
    if INTERPRETED
    else [(case, dtype) for case in CASES for dtype in DTYPES],
)
def test_bits_are_the_same_alone_and_among_others(case, dtype, tmp_path):
    family, settings = CASES[case]
    write_random_model(tmp_path, family, **settings)
    length, count = (30, 4) if INTERPRETED else (300, 40)

    def own():
        return request(random_ids(length), 7, context=SCORED, max_tokens=count, top_p=0.9)

    others = [request(random_ids(3 + 2 * n, n), n, max_tokens=count, top_k=9) for n in (1, 2)]
    with on_gpu(tmp_path, dtype=dtype, enforce_eager=True) as eager:
        [alone] = run_to_end(eager, [own()])
    with on_gpu(tmp_path, dtype=dtype) as graphed:
        assert graphed.details["graph_sizes"] == [1, 2, 4, 8]
        # Chunks, a shared prefix, and steps that are padded to a graph's size.
        twins = run_to_end(graphed, [others[0], own(), own(), others[1]], max_num_batched_tokens=23)
        # Just enough blocks for the long sequence alone, so that it is preempted.
        tight = -(-(length + count) // 16)
        preempted = run_to_end(graphed, [others[0], own()], blocks=tight)
    assert len(alone.tokens) == count
    assert alone.tokens == twins[1].tokens == twins[2].tokens == preempted[1].tokens


def test_mixed_quantised_weights_give_what_their_values_give(gpu, tmp_path):
    import torch

    from backends.cuda.products import multiply

    sizes = {
        "num_experts": 3,
        "hidden_size": 256,
        "moe_intermediate_size": 32,
        "num_hidden_layers": 1,
    }
    write_random_model(tmp_path, "qwen3_moe", **EXPERTS | sizes | {"vocab_size": 50})
    layouts = {"q_proj": "Q4_K", "k_proj": "Q4_K", "v_proj": "Q6_K"}
    layouts |= {"gate_proj": "Q4_0", "up_proj": "Q4_0", "lm_head": "Q5_K"}

    def logprobs(convert):
        def change(source):
            tensors = dict(source.open_weights().tensors)
            for name, tensor in tensors.items():
                if layout := layouts.get(name.split(".")[-2]):
                    tensors[name] = convert(random_blocks(layout, *tensor.shape, name))
            return replace(source, open_weights=lambda: Checkpoint(tensors)).decoder

        with on_gpu(tmp_path, change, dtype="float32") as loaded:
            return distributions(loaded, [3, 4, 5])

    def as_floats(tensor):
        with gpu.current():
            matrix = load_matrix(gpu, torch.float32, tensor)
            values = multiply(torch.eye(matrix.width, device=gpu.device), matrix, None)
        return from_floats(values.T.cpu().numpy())

    np.testing.assert_allclose(
        logprobs(lambda same: same), logprobs(as_floats), atol=1e-3, equal_nan=False
    )


def test_drafted_rows_give_the_tokens_of_single_steps(tiny):
    prompt, context = request([5, 6], 3, context=SCORED, max_tokens=3, frequency_penalty=-1)
    with on_gpu(tiny) as loaded:
        [stepwise] = run_to_end(loaded, [(prompt, context)])
        tokens = array("i", prompt + [token.id for token in stepwise.tokens[:2]])
        drafted = Slice(tokens, 2, 0, 4, 1, 4, 1, array("i", [7]), context)
        assert loaded.runner.execute([drafted]) == [stepwise.tokens]


def test_media_features_and_angles_replace_the_tokens_own(tmp_path):
    import torch

    reference, ids = write_random_model(tmp_path, "llama"), random_ids(9)
    places, positions = [2, 3, 6], [0, 1, 2, 2, 3, 4, 4, 5, 6]
    values = np.random.default_rng(0).normal(size=(3, 2, 72)).astype(np.float32)
    angles = read_rope(reference.config, 12).table(9)[positions]
    media = Media([Features(places, values, b"")], angles, position_offset=-2)
    context = {"logprobs": 0, "media": media}

    def with_second_level(source):
        after_first_layer = source.decoder.each(Add)[1]
        return source.decoder.rewritten(
            lambda op, inputs: (
                ApplyFeatures(op.on(inputs), 1) if op is after_first_layer else op.on(inputs)
            )
        )

    def add_second_level(_layer, _inputs, rows):
        return rows.index_add(1, torch.tensor(places), torch.tensor(values[None, :, 1]))

    reference.model.layers[0].register_forward_hook(add_second_level)
    with on_gpu(tmp_path, with_second_level, dtype="float32") as loaded:
        jobs = [request([5], max_tokens=2), request(ids, context=context, max_tokens=2)]
        _, result = run_to_end(loaded, jobs, max_num_batched_tokens=4)
    embeddings = reference.model.embed_tokens(torch.tensor([*ids, result.tokens[0].id])).detach()
    embeddings[places] = torch.tensor(values[:, 0])
    logprobs = expected(
        reference,
        inputs_embeds=embeddings[None],
        position_ids=torch.tensor([[*positions, 7]]),
        attention_mask=torch.ones(1, 10),
    )
    for row, token in zip(logprobs[-2:], result.tokens, strict=True):
        assert token.logprob == pytest.approx(row[token.id], abs=1e-4)


def test_running_out_of_memory_asks_for_a_smaller_step(tiny, monkeypatch):
    import torch

    def fail(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    with on_gpu(tiny, enforce_eager=True) as loaded:
        with monkeypatch.context() as patch:
            patch.setattr("backends.cuda.ops.multiply", fail)
            with pytest.raises(StepTooLargeError, match="out of memory"):
                run_to_end(loaded, [request([5, 6])])
        assert run_to_end(loaded, [request([5, 6])])[0].tokens[0].id >= 0


def test_the_cache_takes_the_share_of_memory_that_is_left(tiny, gpu):
    many = {"max_num_seqs": 10**6, "max_num_batched_tokens": 16}
    with on_gpu(tiny, kv_cache_memory=None, gpu_memory_utilization=0.05, **many) as loaded:
        share = 0.05 * gpu.memory()[1]
        assert 0.5 * share < loaded.details["kv_cache_bytes"] < 1.05 * share
    with (
        pytest.raises(StartupError, match="kv_cache_memory is"),
        on_gpu(tiny, kv_cache_memory="9TiB"),
    ):
        pass


if not INTERPRETED:

    def test_a_decode_step_replays_a_graph_and_waits_once(tiny, monkeypatch):
        import torch

        settings = {"max_tokens": 5, "top_k": 9, "top_p": 0.9, "presence_penalty": 1}
        with on_gpu(tiny) as loaded, warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            monkeypatch.setattr(loaded.runner, "_forward", None)
            torch.cuda.set_sync_debug_mode("warn")
            try:
                run_to_end(loaded, [request([n], context=SCORED, **settings) for n in range(3)])
            finally:
                torch.cuda.set_sync_debug_mode("default")
        assert sum("called a synchronizing" in str(each.message) for each in caught) == 5
