"""Adapters that are served beside their base, against peft and llama.cpp's converter."""

import contextlib
import json
import queue
import subprocess
import sys
from dataclasses import astuple
from hashlib import sha256

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModel

from backends.contract.errors import StartupError
from backends.contract.request import Chat, GenerationRequest, Pooling
from backends.contract.sampling import SamplingParams
from backends.contract.vectors import FLOATS
from backends.cpu.kernels.isa import ISAS, lacks_fma, supported_isas
from backends.local.adapters import open_beside
from backends.models.adapting import AdapterTargets
from backends.runtime.ledger import LEDGER
from tests.backends.weights import test_packed_integers as integers
from tests.backends.weights import test_quantising as quantising
from tests.golden.models import write_folder
from tests.support import encoders
from tests.support.adapters import source_of, write_adapter
from tests.support.families import FAMILIES
from tests.support.local import all_logprobs, load, run
from tests.support.marks import sweep
from tests.support.models import random_ids, reference_logprobs, write_random_model
from tests.support.third_party import third_party_file

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

IDS = random_ids(40)
ALL_FAMILIES = {"llama": ("llama", {}), "qwen2": ("qwen2", {}), **FAMILIES}
# These are used head by head, or only pick positions.
NOT_DENSE = ("kv_b_proj", "lm_head", "experts", "router", "gate")


def with_lora(model, folder, **settings):
    """Give all dense layers random factors, and save those with peft."""
    dense = [
        name
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear) and not set(NOT_DENSE) & set(name.split("."))
    ]
    if any("A_log" in name for name in model.state_dict()):
        # peft refuses Mamba's.
        dense = [name for name in dense if not name.endswith(("mixer.out_proj", "mamba.out_proj"))]
    torch.manual_seed(0)
    config = LoraConfig(**{"r": 5, "lora_alpha": 8, "target_modules": dense} | settings)
    adapted = get_peft_model(model, config)
    for name, weight in adapted.named_parameters():
        if "lora_B" in name or "lora_embedding_A" in name:
            torch.nn.init.normal_(weight, std=0.05)
    adapted.save_pretrained(folder)
    return adapted.eval()


def beside(model, path):
    adapter = open_beside(model.core.adapter_targets, path).load()
    return contextlib.closing(model.with_adapter(adapter))


def adapted_logprobs(base, path, **options):
    with load(base, **options) as model, beside(model, path) as adapted:
        return all_logprobs(adapted, IDS)


@pytest.mark.parametrize("name", sweep(ALL_FAMILIES, quick=["phi3"]))
def test_an_adapter_gives_pefts_logprobs(tmp_path, name):
    family, settings = ALL_FAMILIES[name]
    base = write_random_model(tmp_path / "base", family, dtype="float32", **settings)
    before = reference_logprobs(base, IDS)
    expected = reference_logprobs(with_lora(base, tmp_path / "adapter"), IDS)
    assert np.abs(expected - before).max() > 0.1
    found = adapted_logprobs(tmp_path / "base", tmp_path / "adapter")
    np.testing.assert_allclose(found, expected, atol=0.01)


@pytest.mark.slow
def test_on_a_base_whose_inputs_are_reordered(tmp_path):
    pack, settings, _ = integers.CASES["gptq with zeros and an order"]
    base = write_random_model(tmp_path / "base", "llama", **integers.SIZES)
    integers.pack_model(tmp_path / "base", base, pack, settings)
    expected = reference_logprobs(with_lora(base, tmp_path / "adapter"), IDS)
    found = adapted_logprobs(tmp_path / "base", tmp_path / "adapter", activation_bits=16)
    np.testing.assert_allclose(found, expected, atol=0.01)


@pytest.mark.slow
def test_on_an_embedding_model(tmp_path):
    base = encoders.write_model(tmp_path / "base", AutoModel, "bert")
    encoders.describe(tmp_path / "base", Pooling={"pooling_mode": "mean"})
    adapted = with_lora(base, tmp_path / "adapter", target_modules=["query", "value"])
    expected = adapted(torch.tensor([IDS])).last_hidden_state[0].mean(0).detach().numpy()
    with load(tmp_path / "base") as model, beside(model, tmp_path / "adapter") as served:
        [found] = run(served, GenerationRequest([IDS], pooling=Pooling(normalise=True)))
    expected /= np.linalg.norm(expected)
    np.testing.assert_allclose(np.frombuffer(found.vector, FLOATS), expected, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama", "qwen3", "qwen3.5", "phi3", "gemma3", "granite"])
def test_any_format_of_adapter_on_any_format_of_base(tmp_path, name):
    family, settings = quantising.MODELS[name]
    folder = tmp_path / "base"
    quantising.write_small_tokenizer(folder)
    base = write_random_model(folder, family, **quantising.SIZES | settings)
    gguf_base = quantising.saved(folder, "q8_0")
    before = reference_logprobs(base, IDS)
    peft, gguf = tmp_path / "adapter", tmp_path / "adapter.gguf"
    # llama.cpp's converter cannot reorder the columns of a factor.
    excluded = ["out_proj"] if name == "qwen3.5" else None
    expected = reference_logprobs(with_lora(base, peft, exclude_modules=excluded), IDS)
    converter = third_party_file("converter/convert_lora_to_gguf.py")
    flags = "--base", folder, "--outfile", gguf, "--outtype", "f32"
    if name == "qwen3.5":
        # The converter insists on a prediction layer.
        config = json.loads((folder / "config.json").read_text())
        (tmp_path / "config.json").write_text(json.dumps(config | {"mtp_num_hidden_layers": 1}))
        flags = "--base", tmp_path, *flags[2:]
    subprocess.run([sys.executable, converter, peft, *flags], check=True, capture_output=True)
    for path in (folder, gguf_base):
        with load(path) as model, beside(model, peft) as first, beside(model, gguf) as second:
            rounding = np.abs(all_logprobs(model, IDS) - before).mean()
            found = all_logprobs(first, IDS)
            assert np.array_equal(all_logprobs(second, IDS), found)
        assert np.abs(found - expected).mean() < 1.5 * rounding + 0.001
        assert np.abs(expected - before).mean() > 4 * rounding


@pytest.mark.slow
def test_value_heads_follow_the_order_of_a_gguf_base(tmp_path):
    family, settings = quantising.MODELS["qwen3.5"]
    folder = quantising.write_model(tmp_path / "base", family, settings)
    adapter = write_adapter(tmp_path / "adapter", folder, 0, only="linear_attn")
    expected = adapted_logprobs(folder, adapter)
    with load(folder) as model:
        effect = np.abs(all_logprobs(model, IDS) - expected).mean()
    found = adapted_logprobs(quantising.saved(folder, "q8_0"), adapter)
    assert np.abs(found - expected).mean() < effect / 5


def scored_request(prompt):
    return GenerationRequest([prompt], SamplingParams(max_tokens=12, seed=1), logprobs=3)


def test_no_bit_depends_on_other_adapters_or_on_their_cached_blocks(tiny, tmp_path):
    folders = [
        write_adapter(tmp_path / "wide", tiny, 0, rank=17),
        write_adapter(tmp_path / "narrow", tiny, 1, rank=1, only="mlp"),
    ]

    def replies(chosen, **options):
        with load(tiny, **options) as model, contextlib.ExitStack() as stack:
            models = [model, *(stack.enter_context(beside(model, each)) for each in folders)]
            inboxes = [queue.SimpleQueue() for _ in chosen]
            sequences = []
            for number, inbox in zip(chosen, inboxes, strict=True):
                sequences += models[number].builder.sequences(scored_request(IDS), inbox.put)
            model.submit(sequences)
            assert len({str(each.identity_parts) for each in models}) == 3
            return [tokens_in(inbox) for inbox in inboxes]

    def tokens_in(inbox):
        deltas = [inbox.get(timeout=60)]
        while not deltas[-1].finish_reason:
            deltas.append(inbox.get(timeout=60))
        return [astuple(token) for delta in deltas for token in delta.tokens]

    alone = [replies([number], threads=1)[0] for number in range(3)]
    assert len(set(map(str, alone))) == 3
    order = [1, 0, 2, 1, 2, 0]
    assert replies(order, max_num_batched_tokens=23) == [alone[number] for number in order]


@pytest.mark.slow
@pytest.mark.skipif(lacks_fma(), reason="this processor has an arithmetic of its own")
@pytest.mark.parametrize("name", ISAS)
def test_an_instruction_set_gives_the_golden_bits(tmp_path, name):
    if ISAS[name] not in supported_isas():
        pytest.skip(f"this processor lacks {name}")
    write_folder(tmp_path / "base", "llama", {}, {})
    adapter = write_adapter(tmp_path / "adapter", tmp_path / "base", 0)
    found = adapted_logprobs(tmp_path / "base", adapter, instruction_set=name)
    assert sha256(found.tobytes()).hexdigest()[:16] == "cb1d822c7de56369"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"use_dora": True}, "DoRA adapter can only be merged"),
        ({"modules_to_save": ["lm_head"]}, "changes lm_head.*serve the adapter as the model"),
        ({"target_modules": ["embed_tokens"]}, "changes embed_tokens"),
        ({"r": 513, "target_modules": ["q_proj"]}, "rank 513"),
    ],
    ids=str,
)
def test_what_must_be_merged_is_refused(tmp_path, settings, cause):
    with_lora(write_random_model(tmp_path / "base", "llama"), tmp_path / "adapter", **settings)
    with pytest.raises(StartupError, match=cause):
        adapted_logprobs(tmp_path / "base", tmp_path / "adapter")


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"lora_alpha": "16"}, "each alpha must be a number, unlike '16'"),
        ({"lora_alpha": None}, "each alpha must be a number"),
        ({"lora_alpha": float("nan")}, "each alpha must be a number"),
        ({"lora_alpha": 1e60}, "too large"),
        ({"alpha_pattern": {"q_proj": "4"}}, "each alpha must be a number"),
        ({"alpha_pattern": {"(": 4}}, "alpha_pattern must map"),
        ({"rank_pattern": ["q_proj"]}, "rank_pattern must map"),
    ],
)
def test_a_broken_setting_is_named(tiny, tmp_path, settings, cause):
    config = write_adapter(tmp_path, tiny, 0) / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))
    with pytest.raises(StartupError, match=cause):
        open_beside(AdapterTargets(source_of(tiny)), tmp_path).load()


def test_a_path_that_is_no_adapter_is_called_that(tiny, tmp_path):
    targets = AdapterTargets(source_of(tiny))
    with pytest.raises(StartupError, match="is not an adapter: it has no adapter_config"):
        open_beside(targets, tmp_path)
    with pytest.raises(StartupError, match="name its folder"):
        open_beside(targets, write_adapter(tmp_path, tiny, 0) / "adapter_model.safetensors")


def test_an_adapter_of_another_base_is_refused(tiny, tmp_path):
    write_random_model(tmp_path / "other", "llama", intermediate_size=64)
    with pytest.raises(StartupError, match=r"down_proj.weight is \(\d+, 64\), and its base's"):
        adapted_logprobs(tiny, write_adapter(tmp_path / "adapter", tmp_path / "other", 0))


def test_the_ledger_counts_an_adapter_while_it_is_loaded(tiny, tmp_path):
    folder = write_adapter(tmp_path, tiny, 0, rank=16)
    with load(tiny) as model:
        before = LEDGER.booked
        with beside(model, folder):
            size = LEDGER.booked - before
        assert LEDGER.booked == before
    assert 0.5 < size / (folder / "adapter_model.safetensors").stat().st_size < 1


@pytest.mark.slow
def test_an_adapter_has_its_own_template_end_token_and_defaults(tiny_chat, tmp_path):
    folder = write_adapter(tmp_path, tiny_chat, 0)
    template = "{% for message in messages %}{{ message.content }}{{ eos_token }}{% endfor %}"
    (folder / "chat_template.jinja").write_text(template)
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|endoftext|>"}))
    (folder / "generation_config.json").write_text(json.dumps({"temperature": 0.25}))
    chat = Chat([{"role": "user", "content": "Hello"}])
    with load(tiny_chat, skip_tokenizer_init=False) as model, beside(model, folder) as adapted:
        assert adapted.builder.template.prompt_text(chat) == "Hello<|endoftext|>"
        assert adapted.default_sampling["temperature"] == 0.25
        assert "Hello<|im_end|>" in model.builder.template.prompt_text(chat)
        assert model.tokenizer.pretrained.eos_token == "<|im_end|>"
