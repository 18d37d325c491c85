"""`list`, `serve` and `rm` mean the same files by a name."""

import pytest

from backends.weights.hub import locate
from backends.weights.hub_cache import cached_models, remove_cached
from backends.weights.snapshots import MissingModelError
from tests.support.hub import stand_in_hub, use_in_this_process
from tests.support.stores import put_in_hub_cache

REPOSITORY = "weir/mill-GGUF"
MODELS = {
    "Q4_K_M": ["Qwen3-8B-Q4_K_M.gguf"],
    "Q4_K": ["Qwen3-8B.q4_k.gguf"],
    "UD-Q4_K_M": ["Qwen3-8B-UD-Q4_K_M.gguf"],
    "UD-Q4_K_XL": ["Qwen3-8B-UD-Q4_K_XL.gguf"],
    "MTP-Q4_K_M": ["Qwen3-8B-MTP-Q4_K_M.gguf"],
    "MXFP4_MOE": ["Qwen3-30B-A3B-MXFP4_MOE.gguf"],
    "Q4_0": ["gemma-4-E2B_q4_0-it.gguf"],
    "F16": ["Qwen3-8B-F16.gguf"],
    "BF16": [f"BF16/Qwen3-8B-BF16-0000{part}-of-00002.gguf" for part in (1, 2)],
    "UD-IQ2_M": [f"UD-IQ2_M/Qwen3-8B-UD-IQ2_M-0000{part}-of-00003.gguf" for part in (1, 2, 3)],
    "Q6_K": ["Q6_K/model.gguf"],
    "Qwen3-8B-tuned-Q4_K_M": ["Qwen3-8B-tuned-Q4_K_M.gguf"],
    "old-Qwen3-8B-Q4_K_M": ["old/Qwen3-8B-Q4_K_M.gguf"],
    "Qwen3-8B-F16-00001-of-00002": [f"Qwen3-8B-F16-0000{part}-of-00002.gguf" for part in (1, 2)],
    "plain": ["plain.gguf"],
}
PROJECTOR = "mmproj-F16.gguf"
FILES = {PROJECTOR, "README.md"}.union(*MODELS.values())


@pytest.fixture
def snapshot(tmp_path, monkeypatch):
    """The repository's folder in a cache. Each file holds its own path."""
    sources = [tmp_path / "files" / name for name in FILES]
    for path, name in zip(sources, FILES, strict=True):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(name)
    put_in_hub_cache(tmp_path, REPOSITORY, sources, within=tmp_path / "files")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    [folder] = tmp_path.glob("hub/*/snapshots/*")
    return folder


@pytest.fixture
def hub(monkeypatch):
    with stand_in_hub() as running:
        use_in_this_process(running, monkeypatch)
        yield running


def with_projector(files):
    """The projector is for the models beside it, and for those in the folder of a type."""
    return files if files[0].startswith("old/") else sorted([*files, PROJECTOR])


def left_in(snapshot):
    return {path.read_text() for path in snapshot.rglob("*") if path.is_file()}


def test_list_shows_each_model_once(snapshot):
    listed = {f"{REPOSITORY}:{tag}": with_projector(files) for tag, files in MODELS.items()}
    sizes = {name: len("".join(files)) for name, files in listed.items()}
    assert {model.name: model.size for model in cached_models()} == sizes


@pytest.mark.parametrize(("tag", "files"), MODELS.items(), ids=list(MODELS))
def test_a_name_downloads_only_its_files(hub, tmp_path, monkeypatch, tag, files):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    hub.repositories[REPOSITORY] = {name: name.encode() for name in FILES}
    assert locate(f"{REPOSITORY}:{tag}").read_text() == files[0]
    assert sorted(hub.downloads) == with_projector(files)


@pytest.mark.parametrize(("tag", "files"), MODELS.items(), ids=list(MODELS))
def test_a_name_serves_and_removes_only_its_files(snapshot, tag, files):
    name = f"{REPOSITORY}:{tag}"
    assert locate(name, download=False) == snapshot / files[0]
    assert remove_cached(name).files == files
    assert left_in(snapshot) == FILES - set(files)


@pytest.mark.parametrize("tag", ["Q4_K_XL", "MOE", "K_M", ""])
def test_rm_never_guesses(snapshot, tag):
    assert remove_cached(f"{REPOSITORY}:{tag}") is None
    assert left_in(snapshot) == FILES


def test_serve_takes_llama_cpps_short_name(snapshot):
    assert locate(f"{REPOSITORY}:Q4_K_XL", download=False).name == "Qwen3-8B-UD-Q4_K_XL.gguf"


def test_what_the_hub_has_lost_is_served_from_the_cache(snapshot, hub):
    assert locate(f"{REPOSITORY}:F16").name == "Qwen3-8B-F16.gguf"
    with pytest.raises(MissingModelError, match="the hub did not supply it"):
        locate(f"{REPOSITORY}:Q2_K")


def test_nothing_is_listed_once_the_only_file_is_removed(hub, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    hub.repositories[REPOSITORY] = {name: name.encode() for name in FILES}
    locate(f"{REPOSITORY}:F16")
    assert remove_cached(f"{REPOSITORY}:F16").files == with_projector(MODELS["F16"])
    assert list(cached_models()) == []
