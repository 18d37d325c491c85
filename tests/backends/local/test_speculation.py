import pytest

from backends.contract.errors import StartupError
from backends.contract.request import GenerationRequest
from backends.contract.sampling import SamplingParams
from tests.support.drafts import draft_without_lookup, keep_first_costs
from tests.support.families import FAMILIES
from tests.support.local import load, run
from tests.support.marks import slow, sweep
from tests.support.models import random_ids, write_random_model

# The bias makes a random model repeat itself, so that drafts are sometimes right.
REQUESTS = [
    GenerationRequest(
        [random_ids(300)],
        SamplingParams(seed=2, max_tokens=150, logit_bias={5: 9, 6: 9}, **settings),
        logprobs=5,
    )
    for settings in (
        {"temperature": 0},
        {"temperature": 1.0, "top_p": 0.9},
        {"temperature": 0.5, "frequency_penalty": 0.05, "repetition_penalty": 1.1},
        {"temperature": 0, "frequency_penalty": 0.05, "repeat_penalty": 1.1, "repeat_last_n": 3},
        {
            "dry_multiplier": 0.01,
            "dry_base": 1.05,
            "dry_sequence_breakers": (),
            "xtc_probability": 0.1,
        },
    )
]


@pytest.fixture(scope="module")
def plain(tiny):
    with load(tiny, speculation=False) as model:
        tokens = [choice.tokens for choice in run(model, *REQUESTS)]
        assert model.engine.stats().draft_tokens == 0
    return tokens


@pytest.mark.parametrize("drafter", ["lookup", "itself", "another"])
def test_drafts_change_no_bit(tiny, tmp_path, plain, drafter, monkeypatch):
    (keep_first_costs if drafter == "lookup" else draft_without_lookup)(monkeypatch)
    write_random_model(tmp_path, "qwen2", max_position_embeddings=400)
    draft_model = {"lookup": None, "itself": str(tiny), "another": str(tmp_path)}[drafter]
    with load(tiny, draft_model=draft_model) as model:
        assert [run(model, request)[0].tokens for request in REQUESTS] == plain
        assert [choice.tokens for choice in run(model, *REQUESTS[:2])] == plain[:2]
        stats = model.engine.stats()
    assert stats.accepted_tokens > (20 if drafter == "another" else 50)
    # So the draft model's keys come back with a cached prefix too.
    assert stats.prefix_cache_hits > 1000
    assert (stats.accepted_tokens == stats.draft_tokens) == (drafter == "itself")


def test_a_draft_model_needs_the_same_vocabulary(tiny, tmp_path):
    write_random_model(tmp_path, "llama", vocab_size=100)
    with pytest.raises(StartupError, match="another vocabulary"):
        load(tiny, draft_model=str(tmp_path))


@pytest.mark.parametrize("name", ["qwen3.5", "gemma3"])
def test_a_model_with_a_state_or_windows_drafts_for_itself_without_a_miss(
    tmp_path, name, monkeypatch
):
    draft_without_lookup(monkeypatch)
    write_random_model(tmp_path, FAMILIES[name][0], **FAMILIES[name][1])
    with load(tmp_path, speculation=False) as model:
        expected = [choice.tokens for choice in run(model, *REQUESTS)]
    with load(tmp_path, draft_model=str(tmp_path)) as model:
        assert [run(model, request)[0].tokens for request in REQUESTS] == expected
        stats = model.engine.stats()
    assert stats.accepted_tokens == stats.draft_tokens > 50


@pytest.mark.parametrize("name", ["qwen3.5", *slow("gemma3")])
def test_a_draft_model_may_have_other_kinds_of_cache(tiny, tmp_path, plain, name, monkeypatch):
    draft_without_lookup(monkeypatch)
    write_random_model(tmp_path, FAMILIES[name][0], **FAMILIES[name][1])
    with load(tiny, draft_model=str(tmp_path)) as model:
        assert [choice.tokens for choice in run(model, *REQUESTS)] == plain
        assert model.engine.stats().accepted_tokens > 20


@pytest.mark.parametrize("name", sweep(FAMILIES, quick=["qwen3.5"]))
def test_a_copy_in_four_bits_drafts_from_the_models_own_cache(tmp_path, name, monkeypatch):
    draft_without_lookup(monkeypatch)
    family, settings = FAMILIES[name]
    sizes = {"hidden_size": 96, "intermediate_size": 96}
    if family == "phi3":
        # Its rope has a factor for each pair of a head's channels.
        sizes["num_attention_heads"] = 8
    write_random_model(tmp_path, family, **settings | sizes)
    with load(tmp_path, speculation=False) as model:
        expected = [choice.tokens for choice in run(model, *REQUESTS)]
        regions = model.loaded.regions
    with load(tmp_path, draft_model="Self") as model:
        assert [choice.tokens for choice in run(model, *REQUESTS)] == expected
        assert [run(model, request)[0].tokens for request in REQUESTS] == expected
        assert all(model.loaded.regions[k].item_bytes == regions[k].item_bytes for k in regions)
        stats = model.engine.stats()
    assert stats.accepted_tokens > stats.draft_tokens / 2 > 100


def test_a_model_in_four_bits_has_no_smaller_copy(tmp_path):
    write_random_model(tmp_path, "llama", hidden_size=96, intermediate_size=96)
    with pytest.raises(StartupError, match="would not pay: the copy has 100%"):
        load(tmp_path, draft_model="self", quantization="q4_0")


def test_a_draft_models_fault_is_named_as_its_own(tiny, tmp_path):
    write_random_model(tmp_path, "gpt2")
    with pytest.raises(StartupError, match=r"cannot use the draft model .*gpt2"):
        load(tiny, draft_model=str(tmp_path))


def test_a_draft_model_may_not_shorten_the_context_to_another_rope(tmp_path):
    family, settings = FAMILIES["phi3"]
    write_random_model(served := tmp_path / "served", family, **settings)
    write_random_model(draft := tmp_path / "draft", "llama", num_hidden_layers=40)
    with load(served, kv_cache_memory="200KiB") as model:
        assert "shortrope" not in model.info.fingerprint
    with pytest.raises(StartupError, match="changes this model's replies"):
        load(served, kv_cache_memory="200KiB", draft_model=str(draft))
