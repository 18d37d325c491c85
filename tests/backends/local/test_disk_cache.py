"""Prompts that outlive a restart."""

import resource
import shutil

import pytest
from safetensors.torch import load_file, save_file

from backends.contract.errors import StartupError
from backends.contract.request import Chat, GenerationRequest
from backends.contract.sampling import SamplingParams
from backends.contract.sender import Sender
from backends.offline.batch import run_batch
from tests.support.families import FAMILIES
from tests.support.local import load
from tests.support.models import random_ids, write_random_model
from tests.support.pictures import disc, image_part, user
from tests.support.qwen_vl import write_qwen_vl
from tests.support.server import TEXT, Server, wait_until
from tests.support.variants import edit_json

PROMPT = random_ids(400)


def ask(model, prompt=PROMPT, *, options=None, **fields):
    """The reply of a model that is loaded for it alone, and how many tokens were cached."""
    params = SamplingParams(max_tokens=20, seed=1)
    with load(model, **options or {}) as loaded:
        [[choice]] = run_batch(loaded, [GenerationRequest([prompt], params, logprobs=5, **fields)])
    return choice.tokens, choice.usage.cached_tokens


@pytest.mark.parametrize(
    "case",
    [
        "qwen3.5",
        *(
            pytest.param(each, marks=pytest.mark.slow)
            for each in ("gemma3", "gpt-oss", "lfm2", "phi3", "granite")
        ),
    ],
)
def test_a_restart_keeps_a_prompt_and_its_bits(tmp_path, case):
    family, settings = FAMILIES[case]
    write_random_model(model := tmp_path / "model", family, **settings)
    options = {"kv_cache_dir": str(tmp_path), "max_num_batched_tokens": 64}
    cold, cached = ask(model, options=options)
    assert (cached, ask(model, options=options)) == (0, (cold, 384))
    next_turn = PROMPT + [token.id for token in cold] + random_ids(30, seed=1)
    warm, cached = ask(model, next_turn, options=options)
    assert (warm, cached) == (ask(model, next_turn)[0], 416)


def test_a_short_prompt_does_not_wait_for_the_disk(tiny, tmp_path):
    options = {"kv_cache_dir": str(tmp_path)}
    ask(tiny, options=options)
    cached = [ask(tiny, PROMPT[:length], options=options)[1] for length in (255, 257)]
    assert cached == [0, 256]


@pytest.mark.slow
def test_nothing_crosses_to_other_weights_arithmetic_keys_or_salts(tmp_path):
    write_random_model(model := tmp_path / "model", "llama", head_dim=32)
    options = {"kv_cache_dir": str(tmp_path)}
    cold, _ = ask(model, options=options)
    tuned = shutil.copytree(model, tmp_path / "tuned")
    assert ask(tuned, options=options | {"threads": 1, "max_model_len": 450}) == (cold, 384)
    weights = load_file(model / "model.safetensors")
    weights["model.layers.0.mlp.up_proj.weight"][5, 5] *= 1.01
    save_file(weights, tuned / "model.safetensors")
    stretched = shutil.copytree(model, tmp_path / "stretched") / "config.json"
    stretched.write_text(stretched.read_text().replace("10000.0", "20000.0"))
    others = [ask(each, options=options) for each in (tuned, stretched.parent)]
    for name, value in (("kv_cache_dtype", "int8"), ("dtype", "float32")):
        others.append(ask(model, options=options | {name: value}))
    others += [ask(model, options=options, sender=Sender("x"))]
    others += [ask(model, options=options, cache_salt="x")]
    assert [cached for _, cached in others] == [0] * 6


@pytest.mark.slow
def test_an_image_is_computed_again_when_its_preprocessing_changes(smol_tokenizer, tmp_path):
    write_qwen_vl(model := tmp_path / "model", smol_tokenizer)
    chat = Chat([user(image_part(disc("red")), "tide mill " * 150)])
    uncached = {"skip_tokenizer_init": False}
    options = uncached | {"kv_cache_dir": str(tmp_path)}
    before, _ = ask(model, chat, options=options)
    again, cached = ask(model, chat, options=options)
    assert (again, cached > 256) == (before, True)
    edit_json(model / "preprocessor_config.json", image_mean=[0.1, 0.2, 0.3])
    after, _ = ask(model, chat, options=options)
    assert before != after == ask(model, chat, options=uncached)[0]


def test_files_of_release_0_1_0_are_passed_over(tiny, tmp_path, monkeypatch):
    """Weights that changed while they loaded may have left wrong ones under the old digest."""
    options = {"kv_cache_dir": str(tmp_path)}
    with monkeypatch.context() as patch:
        patch.setattr(
            "backends.local.disk_cache.kv_cache_identity",
            lambda fingerprint, parts: f"{fingerprint} {parts['weights']}",
        )
        cold, _ = ask(tiny, options=options)
    assert any((tmp_path / "tidemill-kv").iterdir())
    assert ask(tiny, options=options) == (cold, 0)


def test_what_cannot_use_the_folder_says_so(tiny, tmp_path):
    for kind, options, cause in (
        ("transformers", {}, "needs a model on our CPU kernels"),
        ("auto", {"enable_prefix_caching": False}, "needs prefix caching"),
        ("auto", {"kv_cache_dir_size": "large"}, "kv_cache_dir_size: 'large' is not a size"),
    ):
        with pytest.raises(StartupError, match=cause):
            load(tiny, kind, kv_cache_dir=str(tmp_path), **options)


@pytest.mark.slow
def test_a_kill_damage_and_a_full_disk_cost_only_time(tiny_chat, tmp_path):
    def complete(server, prompt):
        reply = server.post(TEXT, prompt=prompt, max_tokens=4, seed=1, logprobs=3)
        return reply["choices"], reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    def stored():
        whole = (each for each in (tmp_path / "tidemill-kv").iterdir() if not each.suffix)
        return sorted(whole, key=lambda path: -path.stat().st_mtime)

    flags = tiny_chat, "--kv-cache-dir", tmp_path
    with Server(*flags) as first, Server(*flags) as second:
        cold, _ = complete(first, PROMPT)
        wait_until(lambda: len(stored()) == 25)
        first.process.kill()
        first.process.wait()
        damaged = stored()[10]
        damaged.write_bytes(damaged.read_bytes()[::-1])
        replies, cached = complete(second, PROMPT)
        assert (replies, second.metric("tidemill_disk_errors_total")) == (cold, 1)
        assert 0 < cached == second.metric("tidemill_disk_restored_tokens_total") < 384
        wait_until(damaged.exists)
        resource.prlimit(second.process.pid, resource.RLIMIT_FSIZE, (2000, 2000))
        assert complete(second, PROMPT[::-1])[0][0]["finish_reason"] == "length"
        wait_until(lambda: second.metric("tidemill_disk_errors_total") == 3)
        assert len([*(tmp_path / "tidemill-kv").iterdir()]) == 25
        assert complete(second, PROMPT) == (cold, 384)
