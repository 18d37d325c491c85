"""The identity follows all that decides a reply, and nothing else."""

import asyncio
import shutil
import tomllib

import pytest

from backends.local.backend import LocalBackend
from backends.runtime.options import LocalOptions
from tests.support.encoders import describe, write_model
from tests.support.marks import sweep
from tests.support.qwen_vl import write_qwen_vl
from tests.support.variants import FILE_CHANGES, SETTING_CHANGES, edit_json, variant


def identity(model, **settings):
    settings = {"kv_cache_memory": "32MiB", "max_model_len": 500} | settings
    backend = LocalBackend(LocalOptions(str(model), **settings))
    backend.load()
    try:
        return backend.info().identity
    finally:
        asyncio.run(backend.close())


@pytest.fixture(scope="module")
def usual(tiny_chat):
    return identity(tiny_chat)


@pytest.mark.parametrize("change", sweep(FILE_CHANGES, quick=["merges", "end_tokens"]))
def test_each_file_counts(tiny_chat, usual, tmp_path, change):
    assert identity(variant(tiny_chat, tmp_path / "model", change)) != usual


@pytest.mark.parametrize("change", sweep(SETTING_CHANGES, quick=["sampling", "cap"]))
def test_each_setting_counts(tiny_chat, usual, change):
    assert identity(tiny_chat, **tomllib.loads(SETTING_CHANGES[change])) != usual


def test_paths_speed_and_spelling_do_not_count(tiny_chat, usual, tmp_path):
    copy = shutil.copytree(tiny_chat, tmp_path / "copy")
    edit_json(copy / "generation_config.json", transformers_version="4.0.0")
    settings = {
        "threads": 1,
        "max_num_seqs": 3,
        "speculation": False,
        "kv_cache_memory": "48MiB",
        "sampling": {"temperature": 1},
        "chat_template": str(tiny_chat / "chat_template.jinja"),
    }
    assert identity(copy, **settings) == usual


def test_image_preprocessing_counts(smol_tokenizer, tmp_path):
    write_qwen_vl(tmp_path, smol_tokenizer)
    before = identity(tmp_path)
    edit_json(tmp_path / "preprocessor_config.json", image_mean=[0.1, 0.2, 0.3])
    assert identity(tmp_path) != before


@pytest.mark.slow
def test_an_embedders_prompts_and_pooling_count(tmp_path):
    from transformers import AutoModel

    write_model(tmp_path, AutoModel, "bert")
    mean = {"pooling_mode": "mean"}
    cases = [
        ({}, {"Pooling": mean}),
        ({}, {"Pooling": {"pooling_mode": "cls"}}),
        ({}, {"Pooling": mean, "Normalize": {}}),
        ({"prompts": {"query": "query: "}}, {"Pooling": mean}),
    ]
    found = set()
    for settings, modules in cases:
        describe(tmp_path, settings, **modules)
        found.add(identity(tmp_path, skip_tokenizer_init=True, max_model_len=32))
    assert len(found) == len(cases)
