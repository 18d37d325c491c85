import contextlib
import random

import gguf
import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from backends.contract.errors import StartupError
from backends.offline.verify.corpus import BUILT_IN
from backends.runtime.opening import open_source
from backends.runtime.options import LocalOptions
from tests.backends.models.test_families import LLAMA3, SMOLLM3, YARN
from tests.support.architectures import gpt_oss, plain
from tests.support.gguf_files import Type, write_gguf
from tests.support.local import all_logprobs, generate, load
from tests.support.marks import slow
from tests.support.models import random_ids, reference_logprobs, write_random_model
from tidemill import Engine

IDS = random_ids(60)
WIDE = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4}
EXPERTS = {
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 40,
    "norm_topk_prob": True,
}


def error_of(path, reference, **options):
    with load(path, **options) as model:
        return np.abs(all_logprobs(model, IDS) - reference_logprobs(reference, IDS))


@pytest.mark.parametrize(
    ("family", "settings", "kind"),
    [
        ("llama", {"attention_bias": True}, Type.F16),
        ("qwen2", {"tie_word_embeddings": True}, Type.BF16),
        ("qwen3", {"head_dim": 32}, Type.F32),
        ("qwen3_moe", EXPERTS, Type.BF16),
        ("smollm3", SMOLLM3, Type.F16),
    ],
)
def test_each_family_matches_transformers(tmp_path, family, settings, kind):
    reference = write_random_model(tmp_path, family, **settings)
    write_gguf(tmp_path / "model.gguf", reference, kind)
    assert error_of(tmp_path / "model.gguf", reference).max() < 0.002


def test_llama3_rope_comes_from_its_tensor(tmp_path):
    reference = write_random_model(tmp_path, "llama", rope_parameters=LLAMA3)
    plain = 5e5 ** -(np.arange(0, 12, 2) / 12)
    divisors = (plain / reference.model.rotary_emb.inv_freq.numpy()).astype(np.float32)
    write_gguf(
        tmp_path / "m.gguf", reference, change=lambda w: w.add_tensor("rope_freqs.weight", divisors)
    )
    assert error_of(tmp_path / "m.gguf", reference).max() < 0.002


@pytest.mark.parametrize(
    "name",
    [
        *("Q8_0", "Q4_0", "Q4_K", "Q6_K"),
        *slow("Q5_0", "Q5_K", "IQ4_XS", "MXFP4", "Q2_K"),
        *slow("Q4_1", "Q5_1", "Q3_K", "IQ3_S", "IQ4_NL"),
    ],
)
def test_each_quantised_type_is_right_and_exact(tmp_path, name):
    reference = write_random_model(tmp_path, "llama", **WIDE)
    write_gguf(path := tmp_path / "model.gguf", reference, Type[name])
    with load(path) as model:
        batched = all_logprobs(model, IDS)
        assert model.info.details["dtype"] == name.lower()
        assert model.info.details["weight_bytes"] < 1.35 * path.stat().st_size
    # What is left is the rounding of activations to 8 bits.
    assert np.abs(batched - reference_logprobs(reference, IDS)).mean() < 0.025
    with load(path, max_num_batched_tokens=1, threads=1) as model:
        np.testing.assert_array_equal(all_logprobs(model, IDS), batched)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "bits", "bound"), [("Q4_0", 8, 0.025), ("Q4_0", 16, 0.003), ("Q8_0", 8, 0.003)]
)
def test_rounded_activations_cost_real_weights_little(smol, kind, bits, bound):
    """Real activations have outliers, which random ones lack."""
    reference = AutoModelForCausalLM.from_pretrained(smol, dtype=torch.float32)
    for name, weight in reference.named_parameters():
        if weight.dim() == 2:
            form = Type.Q8_0 if "embed" in name else Type[kind]
            values = gguf.dequantize(gguf.quantize(weight.data.numpy(), form), form)
            weight.data.copy_(torch.from_numpy(values))
    with Engine(smol, quantization=kind, activation_bits=bits) as engine:
        scored = engine.generate(BUILT_IN, {"max_new_tokens": 0}, None, True, 0)["meta_info"]
    scores, ids, _ = zip(*scored["input_token_logprobs"], strict=True)
    expected = reference_logprobs(reference, ids)[np.arange(len(ids) - 1), ids[1:]]
    assert np.abs(expected - scores[1:]).mean() < bound


@pytest.mark.parametrize(
    ("kind", "bits", "ending"),
    [
        ("F16", 8, "-f16-a16-tp1"),
        ("Q8_0", 8, "-q8_0-a16-tp1"),
        ("Q4_0", 8, "-q4_0-a8-tp1"),
        ("Q4_0", 16, "-q4_0-a16-tp1"),
    ],
)
def test_the_fingerprint_names_the_rounding_of_activations(tmp_path, kind, bits, ending):
    write_gguf(tmp_path / "model.gguf", write_random_model(tmp_path, "llama", **WIDE), Type[kind])
    with load(tmp_path / "model.gguf", activation_bits=bits) as model:
        assert model.info.fingerprint.endswith(ending)


def test_another_width_of_activations_is_refused():
    with pytest.raises(StartupError, match="activation_bits must be one of 8, 16"):
        LocalOptions("model", activation_bits=12)


def test_other_types_are_widened_aloud(tmp_path, caplog):
    reference = write_random_model(tmp_path, "llama", **WIDE)
    write_gguf(tmp_path / "model.gguf", reference, Type.TQ2_0)
    assert error_of(tmp_path / "model.gguf", reference).mean() < 0.002
    assert "No kernel reads TQ2_0" in caplog.text
    assert "MiB in place of" in caplog.text


@pytest.mark.parametrize("quantization", ["q8_0", "Q4_0"])
def test_quantising_on_load_equals_a_quantised_file(tmp_path, quantization):
    reference = write_random_model(tmp_path, "llama", **WIDE)
    outer = [reference.lm_head.weight, reference.model.embed_tokens.weight]
    originals = [weight.detach().clone() for weight in outer]
    write_gguf(tmp_path / "model.gguf", reference, Type[quantization.upper()])
    for weight, original in zip(outer, originals, strict=True):
        weight.data = original
    assert error_of(tmp_path, reference, quantization=quantization).mean() < 0.025


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    return write_random_model(tmp_path_factory.mktemp("reference"), "llama")


def test_a_split_file_loads_and_a_missing_part_is_named(tmp_path, reference):
    write_gguf(tmp_path / "model.gguf", reference, split=8)
    first, second, _ = sorted(tmp_path.iterdir())
    assert error_of(first, reference).max() < 0.002
    second.unlink()
    with pytest.raises(StartupError, match="00002-of-00003"):
        load(first)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda w: w.add_string("general.architecture", "abacus"), "architecture 'abacus'"),
        (lambda w: w.add_feed_forward_length(64), r"has the shape \(100, 72\)"),
        (lambda w: w.add_block_count(1), "'blk.1.*no use for"),
        (lambda w: w.add_tensor("blk.0.attn_q_norm.weight", np.ones(12, "f")), "q_norm.*no use"),
        (lambda w: w.add_expert_count(4), "lacks the key llama.expert_used_count"),
        (lambda w: w.add_block_count(2**31), "block_count is 2147483648"),
        (lambda w: w.add_string("llama.context_length", "long"), "not of type int"),
        (lambda w: w.add_token_list(["a", "b"]), r"has the shape \(333, 72\)"),
    ],
)
def test_a_contradiction_is_named(tmp_path, reference, change, cause):
    write_gguf(tmp_path / "model.gguf", reference, change=change)
    with pytest.raises(StartupError, match=cause):
        load(tmp_path / "model.gguf")


def test_a_file_without_vocabulary_is_not_served(tmp_path, reference):
    write_gguf(tmp_path / "model.gguf", reference)
    with pytest.raises(StartupError, match="has no vocabulary"):
        load(tmp_path / "model.gguf", skip_tokenizer_init=False)


def test_any_damage_to_a_file_is_a_named_error_or_harmless(tmp_path, reference):
    write_gguf(path := tmp_path / "model.gguf", reference, change=lambda w: w.add_tags(["a", "b"]))
    whole, rng = path.read_bytes(), random.Random(0)
    options = LocalOptions(str(path), skip_tokenizer_init=True)
    for length in (0, 3, 20, 300, 1500, len(whole) - 100):
        path.write_bytes(whole[:length])
        with pytest.raises(StartupError, match=r"truncated|empty"):
            open_source(options)
    for _ in range(600):
        damaged = bytearray(whole)
        damaged[rng.randrange(1700)] = rng.choice([0, 1, 9, 128, 255])
        path.write_bytes(damaged)
        with contextlib.suppress(StartupError):
            assert open_source(options).decoder.tensors


def test_a_model_too_large_for_memory_is_refused_with_the_sizes(tiny, monkeypatch):
    monkeypatch.setattr("backends.runtime.ledger.available_memory", lambda: 110_000)
    with pytest.raises(StartupError, match=r"need 0\.2 MiB, and 0\.1 MiB of memory"):
        load(tiny)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("attention.causal", False),
        ("attn_logit_softcapping", 30.0),
        ("rope.global.freq_base", 1000000.0),
        ("rope.freq_base_swa", 12.0),
        ("attention.novel", 3),
    ],
)
def test_a_key_that_would_change_results_is_refused(tmp_path, key, value):
    path = plain("llama", {key: value}).write(tmp_path / "model.gguf")
    with pytest.raises(StartupError, match=f"sets llama.{key} to {value}"):
        load(path)


def test_the_files_suppressed_tokens_are_never_written(tmp_path, reference):
    def suppress(writer):
        writer.add_array("tokenizer.ggml.suppress_tokens", list(range(2, 333)))

    write_gguf(tmp_path / "model.gguf", reference, change=suppress)
    with load(tmp_path / "model.gguf") as model:
        [tokens] = generate(model, [5, 6], max_tokens=30, seed=1, temperature=2, ignore_eos=True)
    assert set(tokens) == {0, 1}


def test_a_sampler_that_we_lack_is_refused(tmp_path, reference):
    write_gguf(
        tmp_path / "model.gguf",
        reference,
        change=lambda writer: writer.add_int32("general.sampling.mirostat", 2),
    )
    with pytest.raises(StartupError, match="sets mirostat to 2"):
        load(tmp_path / "model.gguf")


def test_an_unknown_key_is_named(tmp_path, caplog):
    open_source(LocalOptions(str(plain("llama", {"novel": 3}).write(tmp_path / "model.gguf"))))
    assert "are not used: novel" in caplog.text


def test_a_sliding_window_is_kept(tmp_path):
    reference = write_random_model(tmp_path, "mistral", sliding_window=20)
    reference.config.model_type = "llama"
    write_gguf(tmp_path / "model.gguf", reference, change=lambda w: w.add_sliding_window(20))
    assert error_of(tmp_path / "model.gguf", reference).max() < 0.002


def test_yarn_keeps_its_ramp(tmp_path):
    rope = YARN | {"beta_fast": 4.0, "beta_slow": 0.1}

    def change(writer):
        writer.add_rope_scaling_type(gguf.RopeScalingType.YARN)
        writer.add_rope_scaling_factor(rope["factor"])
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
        writer.add_rope_scaling_yarn_beta_fast(rope["beta_fast"])
        writer.add_rope_scaling_yarn_beta_slow(rope["beta_slow"])

    reference = write_random_model(tmp_path, "llama", rope_parameters=rope)
    write_gguf(tmp_path / "model.gguf", reference, change=change)
    assert error_of(tmp_path / "model.gguf", reference).max() < 0.002


def test_gpt_oss_has_the_rope_that_it_was_trained_with(tmp_path):
    source = open_source(LocalOptions(str(gpt_oss().write(tmp_path / "model.gguf"))))
    assert source.config.rope_parameters["truncate"] is False
