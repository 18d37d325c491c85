"""A model is never served from other files than those that its identity names."""

import asyncio
import os
import shutil

import pytest

from backends.contract.errors import StartupError
from backends.local import model as local_model
from backends.local.backend import LocalBackend
from backends.runtime.options import LocalOptions
from tests.support.local import load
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
