"""Ollama's store, as its releases lay it out."""

import json

import pytest

from backends.contract.errors import StartupError
from backends.weights.ollama_store import find_manifest, ollama_models, read_manifest
from tests.support.stores import ollama_blob, ollama_manifest, put_in_ollama, use_empty_stores

MANIFEST = "application/vnd.docker.distribution.manifest.v2+json"
LIST = "application/vnd.ollama.manifest.list.v2+json"


@pytest.fixture(autouse=True)
def _empty(tmp_path, monkeypatch):
    use_empty_stores(tmp_path, monkeypatch)


def link(folder, path, document):
    blob = ollama_blob(folder, MANIFEST, document)["digest"].replace(":", "-")
    named = folder / "ollama/manifests-v2" / path
    named.parent.mkdir(parents=True)
    named.symlink_to(f"../../../../blobs/{blob}")


def child(folder, runner, **layers):
    return ollama_blob(folder, MANIFEST, ollama_manifest(folder, **layers)) | {"runner": runner}


def opened(name):
    weights, modelfile = read_manifest(name, find_manifest(name))
    return weights.read_bytes(), modelfile


def test_links_in_the_newer_tree_have_the_names_that_ollama_lists(tmp_path):
    paths = ("ollama.com/library/a/1b", "ollama.com/me/b/latest", "localhost%3A5000/me/c/v1")
    for path in paths:
        link(tmp_path, path, ollama_manifest(tmp_path, model=path.encode(), draft=b"small"))
    names = ["localhost:5000/me/c:v1", "a:1b", "me/b:latest"]
    assert [model.name for model in ollama_models()] == names
    assert opened("A:1b")[0] == paths[0].encode()


@pytest.mark.parametrize(
    ("pulled", "chosen"),
    [(["mlx", "ggml", "llamacpp"], "llamacpp"), (["mlx", "ggml"], "ggml"), (["inline"], "inline")],
)
def test_a_list_gives_its_best_child_that_was_pulled(tmp_path, pulled, chosen):
    children = [{"mediaType": MANIFEST, "digest": "sha256:" + "0" * 64, "runner": "llamacpp"}]
    for runner in pulled:
        if runner == "inline":
            children.append(ollama_manifest(tmp_path, model=b"inline") | {"runner": "ggml"})
        else:
            children.append(child(tmp_path, runner, model=runner.encode()))
    link(tmp_path, "ollama.com/library/a/1b", {"mediaType": LIST, "manifests": children})
    put_in_ollama(tmp_path, "a", "1b", model=b"kept for a downgrade")
    assert [(model.name, model.size) for model in ollama_models()] == [("a:1b", len(chosen))]
    assert opened("a:1b")[0] == chosen.encode()


def test_weights_for_mlx_alone_are_refused_by_name(tmp_path):
    children = [child(tmp_path, "mlx", tensor=b"t")]
    link(tmp_path, "ollama.com/library/a/1b", {"mediaType": LIST, "manifests": children})
    with pytest.raises(StartupError, match="MLX runner only"):
        opened("a:1b")


def test_an_older_manifest_may_hold_on_to_the_newer_ones(tmp_path):
    put_in_ollama(tmp_path, "a", "1b", model=b"weights")
    path = find_manifest("a:1b")
    manifest = json.loads(path.read_text())
    manifest["layers"] += [ollama_blob(tmp_path, kind, {}) for kind in (MANIFEST, LIST)]
    path.write_text(json.dumps(manifest))
    assert opened("a:1b")[0] == b"weights"


def test_the_renderer_is_read(tmp_path):
    layers = {"model": b"GGUF", "template": b"{{ .Prompt }}"}
    put_in_ollama(tmp_path, "plain", "latest", **layers)
    put_in_ollama(tmp_path, "coded", "latest", {"renderer": "qwen3.5"}, **layers)
    assert opened("plain")[1].template == "{{ .Prompt }}"
    assert opened("coded")[1].renderer == "qwen3.5"
