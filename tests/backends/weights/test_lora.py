"""Adapters that peft has trained and saved, against peft's own logprobs."""

import json
import shutil

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from backends.contract.errors import StartupError
from backends.contract.request import GenerationRequest
from backends.contract.sampling import SamplingParams
from backends.runtime.files import find_files
from backends.runtime.opening import open_source
from backends.runtime.options import LocalOptions
from backends.weights.digest import WeightsDigest
from backends.weights.open_files import OpenFiles
from tests.support.families import FAMILIES
from tests.support.hub import stand_in_hub, use_in_this_process
from tests.support.local import all_logprobs, load, run
from tests.support.marks import sweep
from tests.support.models import random_ids, reference_logprobs, write_random_model
from tests.support.stores import use_empty_stores

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

IDS = random_ids(40)
TIED = {"tie_word_embeddings": True}
CASES = {
    "attention": ("llama", {}, {"target_modules": ["q_proj", "v_proj"]}),
    "rslora with patterns": (
        "qwen3",
        {},
        {"use_rslora": True, "rank_pattern": {"up_proj": 2}, "alpha_pattern": {"o_proj": 3}},
    ),
    "dora": ("llama", {}, {"use_dora": True}),
    "fused matrices": (*FAMILIES["phi3"], {}),
    "a recurrent family": (*FAMILIES["qwen3.5"], {}),
    "a body of another name": (*FAMILIES["nemotron-h"], {"target_modules": ["in_proj", "q_proj"]}),
    "matrices that are stored by head": (
        "qwen3_next",
        FAMILIES["qwen3 next"][1] | {"num_experts_per_tok": 5},
        {"target_modules": ["in_proj_qkvz", "in_proj_ba", "q_proj"]},
    ),
    "biases": ("qwen2", {}, {"bias": "all"}),
    "a tied embedding": ("llama", TIED, {"target_modules": ["embed_tokens", "k_proj"]}),
    "a tied head, whole": ("llama", TIED, {"modules_to_save": ["lm_head"]}),
    "the transformers kind": ("gemma", {"head_dim": 12, "pad_token_id": None}, {}),
}


def train(base, folder, ids=IDS, rate=3e-3, **settings):
    torch.manual_seed(0)
    config = LoraConfig(**{"r": 4, "lora_alpha": 16, "target_modules": "all-linear"} | settings)
    model = get_peft_model(base, config)
    optimiser = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], rate)
    for _ in range(4):
        model(torch.tensor([ids]), labels=torch.tensor([ids])).loss.backward()
        optimiser.step()
        optimiser.zero_grad()
    model.save_pretrained(folder)
    return model.eval()


def logprobs(folder, **options):
    with load(folder, **options) as model:
        return all_logprobs(model, IDS)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lora")
    train(write_random_model(folder / "base", "llama"), folder / "adapter")
    return folder / "base", folder / "adapter"


def changed(adapter, folder, **settings):
    path = shutil.copytree(adapter, folder / "changed") / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))
    return path.parent


@pytest.mark.parametrize("case", sweep(CASES, quick=["attention", "fused matrices"]))
def test_an_adapter_gives_pefts_logprobs(tmp_path, case):
    family, settings, lora = CASES[case]
    base = write_random_model(tmp_path / "base", family, dtype="float32", **settings)
    before = reference_logprobs(base, IDS)
    expected = reference_logprobs(train(base, tmp_path / "adapter", **lora), IDS)
    assert np.abs(expected - before).max() > 0.2
    np.testing.assert_allclose(logprobs(tmp_path / "adapter"), expected, atol=0.01)


@pytest.mark.slow
def test_an_adapter_of_a_real_model(smol, smol_tokenizer, tmp_path):
    """Its training is so short that most updates are below the precision of a weight."""
    ids = smol_tokenizer.encode("The miller of Woodbridge grinds his barley by the ebbing tide.")
    base = AutoModelForCausalLM.from_pretrained(smol, dtype=torch.float32)
    before = reference_logprobs(base, ids)
    expected = reference_logprobs(train(base, tmp_path, ids, rate=1e-4), ids)
    with load(tmp_path) as model:
        request = GenerationRequest([ids], SamplingParams(max_tokens=1), prompt_logprobs=0)
        found = [token.logprob for token in run(model, request)[0].prompt.tokens[1:]]
    chosen = np.arange(len(ids) - 1), ids[1:]
    assert np.abs(expected - before)[chosen].max() > 0.5
    np.testing.assert_allclose(found, expected[chosen], atol=0.02)


def test_an_adapter_beside_its_base_is_used(trained, tmp_path):
    base, adapter = trained
    both = changed(adapter, tmp_path, base_model_name_or_path="/somewhere/else")
    shutil.copytree(base, both, dirs_exist_ok=True)
    assert np.array_equal(logprobs(both), logprobs(adapter))


def test_a_base_that_has_moved_is_named(trained, tmp_path):
    base, adapter = trained
    moved = changed(adapter, tmp_path, base_model_name_or_path="/somewhere/else")
    with pytest.raises(StartupError, match=r"needs --base-model.*somewhere/else"):
        logprobs(moved)
    assert np.array_equal(logprobs(moved, base_model=str(base)), logprobs(adapter))


def test_a_base_in_bitsandbytes_is_refused_before_its_download(trained, tmp_path, monkeypatch):
    name = "owner/model-unsloth-bnb-4bit"
    adapter = changed(trained[1], tmp_path, base_model_name_or_path=name)
    config = json.dumps({"quantization_config": {"quant_method": "bitsandbytes"}}).encode()
    use_empty_stores(tmp_path, monkeypatch)
    with stand_in_hub() as hub:
        use_in_this_process(hub, monkeypatch)
        hub.repositories[name] = {"config.json": config, "model.safetensors": b"weights"}
        with pytest.raises(StartupError, match=r"--base-model, probably owner/model$"):
            find_files(LocalOptions(str(adapter)))
        assert hub.downloads == ["config.json"]
    assert find_files(LocalOptions(str(adapter), base_model=str(trained[0]))).weights == trained[0]
    (tmp_path / "config.json").write_bytes(config)
    with pytest.raises(StartupError, match="quantised with bitsandbytes"):
        find_files(LocalOptions(str(adapter), base_model=str(tmp_path)))


@pytest.mark.slow
def test_an_adapters_own_chat_template_is_used(trained, smol, tmp_path):
    adapter = changed(trained[1], tmp_path, base_model_name_or_path=str(smol))

    def template():
        return open_source(LocalOptions(str(adapter))).tokenizer.pretrained.chat_template

    assert "<|im_start|>" in template()
    (adapter / "chat_template.jinja").write_text("plain")
    assert template() == "plain"
    (adapter / "additional_chat_templates").mkdir()
    (adapter / "additional_chat_templates" / "tool_use.jinja").write_text("tools")
    assert template() == {"default": "plain", "tool_use": "tools"}


def test_each_adapter_has_its_own_digest(trained, tmp_path):
    base, adapter = trained
    adapters = (None, adapter, changed(adapter, tmp_path, lora_alpha=17))
    assert len({WeightsDigest(base, each, OpenFiles(), 1).result() for each in adapters}) == 3


@pytest.mark.parametrize(
    "setting",
    [{"peft_type": "IA3"}, {"init_lora_weights": "pissa"}, {"layer_replication": [[0, 1]]}],
)
def test_what_cannot_be_merged_is_refused(trained, tmp_path, setting):
    with pytest.raises(StartupError, match=f"sets {next(iter(setting))} .*merge_and_unload"):
        logprobs(changed(trained[1], tmp_path, **setting))


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"num_hidden_layers": 1}, "its base does not have"),
        ({"intermediate_size": 64}, "its base's"),
    ],
)
def test_another_models_adapter_is_refused(trained, tmp_path, settings, cause):
    write_random_model(tmp_path, "llama", **settings)
    with pytest.raises(StartupError, match=cause):
        logprobs(trained[1], base_model=str(tmp_path))
