"""Adapters that add tokens or train a few, against peft's own logprobs."""

import shutil

import numpy as np
import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from backends.contract.errors import StartupError
from tests.backends.weights.test_lora import IDS, TIED, changed, train
from tests.support.families import FAMILIES
from tests.support.local import all_logprobs, load
from tests.support.models import reference_logprobs, write_random_model

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning:peft")]

KINDS = ("cpu", "transformers")
GROWN = 336
ADDED = [335, 333, 334]
WITH_ADDED = [*IDS[:10], *ADDED, *IDS[10:]]
OLD = [IDS[7], IDS[2]]
BOTH = ["embed_tokens", "lm_head"]
TYING = {"ensure_weight_tying": True}


def tokens(indices):
    return {"trainable_token_indices": indices}


# The base's settings, whether tokens are added, and the adapter's settings.
CASES = {
    "both whole": ({}, True, {"modules_to_save": BOTH}),
    "both whole, tied": (TIED, True, {"modules_to_save": BOTH}),
    "a whole embedding, tied": (TIED, True, {"modules_to_save": ["embed_tokens"]}),
    "a whole head, tied": (TIED, True, {"modules_to_save": ["lm_head"]}),
    "untrained tokens": (TIED, True, {}),
    "an update of a grown embedding": (TIED, True, {"target_modules": ["embed_tokens"]}),
    "a list": ({}, False, tokens(OLD)),
    "a list, tied": (TIED, False, tokens(OLD)),
    "a list, grown": ({}, True, tokens(ADDED + OLD)),
    "a list, grown and tied": (TIED, True, tokens(ADDED + OLD)),
    "a dict": ({}, True, tokens({"embed_tokens": ADDED, "lm_head": OLD})),
    "a dict, tied apart": (TIED, False, tokens({"embed_tokens": OLD, "lm_head": IDS[:1]})),
    "a dict, tied alike": (TIED, False, tokens(dict.fromkeys(BOTH, OLD))),
    "a dict without the head": (TIED, True, tokens({"embed_tokens": ADDED})),
    "a dict of the head": (TIED, False, tokens({"lm_head": OLD})),
    "a list and an update of the head": (TIED, False, tokens(OLD) | {"target_modules": BOTH[1:]}),
    "a list and a whole head": ({}, False, tokens(OLD) | {"modules_to_save": ["lm_head"]}),
    "tying of whole matrices": (TIED, False, TYING | {"modules_to_save": ["embed_tokens"]}),
    "tying of grown matrices": (TIED, True, TYING | {"modules_to_save": BOTH}),
    "tying of updates": (TIED, False, TYING | {"target_modules": ["embed_tokens", "q_proj"]}),
    "tying of tokens": (TIED, False, TYING | tokens(OLD)),
    "tying where nothing is tied": ({}, False, TYING | {"modules_to_save": ["embed_tokens"]}),
}


def trained(folder, settings, is_grown, lora, family="llama", dtype="float32"):
    """Return some tokens, and peft's logprobs for them."""
    base = write_random_model(folder / "base", family, dtype=dtype, **settings)
    ids = WITH_ADDED if is_grown else IDS
    if is_grown:
        base.resize_token_embeddings(GROWN, mean_resizing=False)
    model = train(base, folder / "adapter", ids, rate=1e-2, **{"target_modules": ["q_proj"]} | lora)
    return ids, reference_logprobs(model, ids)


def assert_gives(expected, folder, ids, kinds=KINDS, atol=0.01):
    for kind in kinds:
        with load(folder, kind, dtype="float32" if kind == "transformers" else "auto") as model:
            found = all_logprobs(model, ids)
        np.testing.assert_allclose(found, expected, atol=atol, err_msg=kind)


@pytest.mark.parametrize("case", CASES)
def test_tokens_give_pefts_logprobs(tmp_path, case):
    ids, expected = trained(tmp_path, *CASES[case])
    assert_gives(expected, tmp_path / "adapter", ids)


def test_tokens_of_a_scaled_embedding_in_bfloat16(tmp_path):
    family, settings = FAMILIES["gemma3"]
    ids, expected = trained(tmp_path, settings, False, tokens(OLD), family, "bfloat16")
    assert_gives(expected, tmp_path / "adapter", ids, atol=0.02)


@pytest.mark.parametrize("lora", [tokens(ADDED), {"modules_to_save": ["wte"]}])
def test_an_embedding_of_another_name(tmp_path, lora):
    lora = lora | {"target_modules": ["c_attn"]}
    base = write_random_model(tmp_path / "base", "gpt2", dtype="float32")
    base.resize_token_embeddings(GROWN, mean_resizing=False)
    model = train(base, tmp_path / "adapter", WITH_ADDED, **lora)
    expected = model(torch.tensor([WITH_ADDED])).logits[0].log_softmax(-1).detach().numpy()
    assert_gives(expected, tmp_path / "adapter", WITH_ADDED, ["transformers"])


@pytest.mark.parametrize(
    "case",
    [
        "a list, tied",
        "a list, grown and tied",
        "both whole",
        "tying of updates",
        "tying of whole matrices",
    ],
)
def test_tokens_beside_their_base(tmp_path, case):
    ids, expected = trained(tmp_path, *CASES[case])
    shutil.copytree(tmp_path / "base", tmp_path / "adapter", dirs_exist_ok=True)
    assert_gives(expected, tmp_path / "adapter", ids)


@pytest.mark.parametrize("case", ["tying of updates", "tying of whole matrices", "a list, tied"])
def test_peft_loads_what_it_has_trained(tmp_path, case):
    """So the other tests, which compare with the trained model, also hold for the loaded one."""
    ids, expected = trained(tmp_path, *CASES[case])
    base = AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    loaded = PeftModel.from_pretrained(base, tmp_path / "adapter")
    np.testing.assert_allclose(reference_logprobs(loaded, ids), expected, atol=1e-4)


def without_whole_matrices(adapter):
    """Leave what `save_embedding_layers=False` would."""
    path = adapter / "adapter_model.safetensors"
    kept = {name: each for name, each in load_file(path).items() if len(each) != GROWN}
    save_file({name: each for name, each in kept.items() if "lm_head" not in name}, path)
    return adapter


def test_added_tokens_need_only_their_own_rows(tmp_path):
    ids, expected = trained(tmp_path, TIED, True, tokens(ADDED))
    assert_gives(expected, without_whole_matrices(tmp_path / "adapter"), ids)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("settings", "indices", "cause"),
    [(TIED, [333, 335], "token 334, but has no row"), ({}, ADDED, "embedding .*head")],
)
def test_added_tokens_without_rows_are_refused(tmp_path, kind, settings, indices, cause):
    trained(tmp_path, settings, True, tokens(indices))
    with pytest.raises(StartupError, match=cause):
        load(without_whole_matrices(tmp_path / "adapter"), kind)


@pytest.mark.parametrize("indices", [None, [1], [-1, 2], {"other": OLD}])
def test_indices_that_do_not_fit_their_rows_are_refused(tmp_path, indices):
    trained(tmp_path, *CASES["a list"])
    with pytest.raises(StartupError, match="trainable_token_indices does not fit"):
        load(changed(tmp_path / "adapter", tmp_path, **tokens(indices)))
