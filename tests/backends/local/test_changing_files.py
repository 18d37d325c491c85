"""A model is never served from other files than those that its identity names."""

import asyncio
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from backends.contract.errors import StartupError
from backends.local import model as local_model
from backends.local.backend import LocalBackend
from backends.runtime.opening import open_source
from backends.runtime.options import LocalOptions
from tests.support.gguf_files import write_gguf
from tests.support.local import all_logprobs, load
from tests.support.marks import slow
from tests.support.models import random_ids, write_random_model
from tests.support.variants import FILE_CHANGES, tune


@pytest.fixture
def folder(tiny_chat, tmp_path):
    return shutil.copytree(tiny_chat, tmp_path / "model")


@pytest.fixture
def backend_of():
    backends = []

    def loaded(model, **settings):
        backend = LocalBackend(LocalOptions(str(model), kv_cache_memory="32MiB", **settings))
        backend.load()
        backends.append(backend)
        return backend

    yield loaded
    for backend in backends:
        asyncio.run(backend.close())


def before_reading_weights(monkeypatch, change):
    load_core = local_model.ModelCore

    def load_later(*arguments):
        change()
        return load_core(*arguments)

    monkeypatch.setattr(local_model, "ModelCore", load_later)


@pytest.mark.parametrize("change", ["weights", "temperature"])
def test_a_file_that_changes_during_a_load_fails_it(folder, monkeypatch, change):
    before_reading_weights(monkeypatch, lambda: FILE_CHANGES[change](folder))
    with pytest.raises(StartupError, match="changed while the model was loading"):
        load(folder)


def write_model(folder, form):
    """Returns the model's path, and that of its weights."""
    reference = write_random_model(folder, "llama")
    if form == "gguf":
        write_gguf(folder / "model.gguf", reference)
        return folder / "model.gguf", folder / "model.gguf"
    return folder, folder / "model.safetensors"


@pytest.mark.parametrize("form", ["safetensors", *slow("gguf")])
def test_a_file_that_is_cut_short_while_it_is_read_fails_only_that_load(tmp_path, form):
    """In a child, since a mapped file would end the process with SIGBUS."""
    model, weights = write_model(tmp_path, form)
    script = f"""
import os
from backends.cpu import weights
from tests.support.local import load

def repack(*arguments, real=weights.repack):
    os.truncate({str(weights)!r}, 0)
    real(*arguments)

weights.repack = repack
load({str(model)!r})
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 1
    assert "changed while the model was loading" in done.stderr.splitlines()[-1]


@pytest.mark.parametrize("form", ["safetensors", "gguf"])
def test_weights_that_are_read_later_are_the_old_ones_or_none(tmp_path, form):
    """A CPU that takes over from a GPU reads them long after the load."""
    model, weights = write_model(tmp_path, form)
    options = LocalOptions(str(model), skip_tokenizer_init=True)

    def open_tensor():
        return open_source(options).open_weights().get("model.embed_tokens.weight")

    tensor, whole = open_tensor(), weights.read_bytes()
    before = tensor.floats()
    weights.unlink()
    weights.write_bytes(whole[:-64] + bytes(64))
    np.testing.assert_array_equal(tensor.floats(), before)
    tensor = open_tensor()
    weights.write_bytes(whole)
    with pytest.raises(StartupError, match="changed"):
        tensor.floats()


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin"])
def test_a_model_on_transformers_does_not_follow_its_file(tmp_path, name):
    write_random_model(tmp_path, "olmo", pad_token_id=None)
    ids = random_ids(9)
    with load(tmp_path) as model:
        expected = all_logprobs(model, ids)
    if name.endswith(".bin"):
        torch.save(load_file(tmp_path / "model.safetensors"), tmp_path / name)
        (tmp_path / "model.safetensors").unlink()
    with load(tmp_path) as model:
        with (tmp_path / name).open("r+b") as file:
            file.write(bytes((tmp_path / name).stat().st_size))
        np.testing.assert_array_equal(all_logprobs(model, ids), expected)


def test_new_weights_are_noticed_even_with_the_old_size_and_date(folder, backend_of):
    backend = backend_of(folder)
    (folder / "training.log").write_text("step 1")
    assert not backend.files_changed()
    path = folder / "model.safetensors"
    old = path.stat()
    tune(folder)
    os.utime(path, ns=(old.st_atime_ns, old.st_mtime_ns))
    assert backend.files_changed()


def test_a_link_that_points_elsewhere_is_noticed(folder, tiny_chat, tmp_path, backend_of):
    link = tmp_path / "current"
    link.symlink_to(folder)
    backend = backend_of(link)
    link.unlink()
    link.symlink_to(tiny_chat)
    assert backend.files_changed()


def test_the_operators_template_counts(tiny_chat, tmp_path, backend_of):
    template = tmp_path / "own.jinja"
    template.write_text("{{ messages[-1].content }}")
    backend = backend_of(tiny_chat, chat_template=str(template))
    template.write_text("Say: {{ messages[-1].content }}")
    assert backend.files_changed()
