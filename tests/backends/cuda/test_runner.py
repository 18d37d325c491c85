"""The whole CUDA runner, on a GPU or in Triton's interpreter."""

import warnings
from array import array
from dataclasses import replace

import numpy as np
import pytest

from backends.contract.errors import StartupError
from backends.models.ops import Add, ApplyFeatures
from backends.models.rope import read_rope
from backends.vision.features import Features, Media
from backends.weights.checkpoint import Checkpoint
from backends.weights.tensors import from_floats
from scheduler.policy import Scheduler
from scheduler.sequence import Sequence
from scheduler.step import NO_STATE, StepTooLargeError
from tests.support.cuda import (
    INTERPRETED,
    distributions,
    load_matrix,
    on_gpu,
    random_blocks,
    request,
)
from tests.support.families import DELTA
from tests.support.models import random_ids, write_random_model
from tests.support.runs import Recorder, run_to_end
from tests.support.slices import slice_of

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("gpu")]

EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 40, "head_dim": 16}
SCORED = {"logprobs": 3}


def expected(reference, **inputs):
    return reference(**inputs).logits[0].log_softmax(-1).detach().numpy()


def test_mixed_quantised_weights_give_what_their_values_give(gpu, tmp_path):
    import torch

    from backends.cuda.products import Multiplier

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
            values = Multiplier(gpu.device)(torch.eye(matrix.width, device=gpu.device), matrix)
        return from_floats(values.T.cpu().numpy())

    np.testing.assert_allclose(
        logprobs(lambda same: same), logprobs(as_floats), atol=1e-3, equal_nan=False
    )


def test_drafted_rows_give_the_tokens_and_the_states_of_single_steps(tmp_path):
    write_random_model(tmp_path, "qwen3_5_text", **DELTA)
    prompt, context = request([5, 6], 3, context=SCORED, max_tokens=3, frequency_penalty=-2)
    with on_gpu(tmp_path) as loaded:
        [stepwise] = run_to_end(loaded, [(prompt, context)])
        tokens, table = (
            array("i", prompt + [each.id for each in stepwise.tokens[:2]]),
            array("i", [7]),
        )
        stops = (0, NO_STATE), (2, 1), (3, 2), (4, 3)
        drafted = slice_of(tokens, 2, 0, 4, 1, table, context, stops)
        assert loaded.runner.execute([drafted]) == [stepwise.tokens]
        # As if the last drafted token had been rejected.
        again = slice_of(tokens, 2, 3, 4, 3, table, context, ((3, 2), (4, 2)))
        assert loaded.runner.execute([again]) == [stepwise.tokens[2:]]


@pytest.mark.parametrize(
    ("family", "settings"), [("qwen3_5_text", DELTA), ("mistral", {"sliding_window": 7})]
)
def test_a_reply_that_ran_ahead_is_resumed_from_the_cache(tmp_path, family, settings):
    write_random_model(tmp_path, family, **settings)
    with on_gpu(tmp_path, max_num_batched_tokens=64) as loaded:
        scheduler = Scheduler(loaded.sizes.scheduler, release=loaded.runner.release)
        assert len(scheduler.config.cache_groups) == 2

        def run(prompt, count):
            _, context = request(prompt, context=SCORED)
            scheduler.add(own := Sequence(prompt, count, Recorder(), context=context))
            while step := scheduler.schedule():
                scheduler.commit(loaded.runner.execute(step))
            return own

        next_turn = [*run(random_ids(13), 6).tokens, 9]
        resumed = run(next_turn, 1).listener
        [afresh] = run_to_end(loaded, [request(next_turn, context=SCORED)])
    assert (scheduler.stats.prefix_cache_hits, resumed.tokens) == (16, afresh.tokens)


def test_media_features_and_angles_replace_the_tokens_own(tmp_path):
    import torch

    reference, ids = write_random_model(tmp_path, "llama"), random_ids(9)
    places, positions = [2, 3, 6], [0, 1, 2, 2, 3, 4, 4, 5, 6]
    values = np.random.default_rng(0).normal(size=(3, 2, 72)).astype(np.float32)
    angles = read_rope(reference.config, 12).table(9)[positions]
    media = Media([Features(places, values, b"")], angles, position_offset=-2)
    context = {"logprobs": 0, "media": media}

    def with_second_level(source):
        after_first_layer = source.decoder.ops_of_type(Add)[1]
        return source.decoder.rewritten(
            lambda op, inputs: (
                ApplyFeatures(op.with_inputs(inputs), 1)
                if op is after_first_layer
                else op.with_inputs(inputs)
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
            patch.setattr("backends.cuda.products.cut", fail)
            with pytest.raises(StepTooLargeError, match="out of memory"):
                run_to_end(loaded, [request([5, 6])])
        assert run_to_end(loaded, [request([5, 6])])[0].tokens[0].id >= 0


def test_the_cache_takes_the_share_of_memory_that_is_left(torch, tiny, gpu, monkeypatch):
    def own_memory(_):
        """Other tests may run beside this one, and take from the same memory."""
        return total - torch.cuda.memory_reserved(), total

    total, many = gpu.memory()[1], {"max_num_seqs": 10**6, "max_num_batched_tokens": 16}
    monkeypatch.setattr(type(gpu), "memory", own_memory)
    with on_gpu(tiny, kv_cache_memory=None, gpu_memory_utilization=0.05, **many) as loaded:
        share = 0.05 * total
        assert 0.5 * share < loaded.details["kv_cache_bytes"] < 1.05 * share
    with (
        pytest.raises(StartupError, match="kv_cache_memory is"),
        on_gpu(tiny, kv_cache_memory="9TiB"),
    ):
        pass


if not INTERPRETED:

    def test_steps_replay_graphs_and_wait_only_for_their_results(tiny, monkeypatch):
        import torch

        settings = {"max_tokens": 5, "top_k": 9, "top_p": 0.9, "presence_penalty": 1}
        with on_gpu(tiny) as loaded, warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            monkeypatch.setattr(loaded.runner, "_forward", None)
            torch.cuda.set_sync_debug_mode("warn")
            try:
                run_to_end(
                    loaded, [request([n] * 99, context=SCORED, **settings) for n in range(3)]
                )
            finally:
                torch.cuda.set_sync_debug_mode("default")
        # torch reports every wait but that for an event.
        assert not [each for each in caught if "called a synchronizing" in str(each.message)]
