"""From a model's name to its files."""

import json
import tomllib
from pathlib import Path

import pytest

from backends.contract.errors import StartupError
from backends.offline.survey import outlook
from backends.runtime.opening import open_source
from backends.runtime.options import LocalOptions
from backends.weights import hub as locating
from backends.weights import short_names
from backends.weights.hub import locate
from backends.weights.snapshots import DownloadProgress, IncompleteModelError
from backends.weights.store import stored_models
from tests.support.hub import files_in, stand_in_hub, use_in_this_process
from tests.support.models import SMOL, SMOL_COMMIT
from tests.support.stores import put_in_hub_cache, use_empty_stores

SHARDS = ["layers-0.safetensors", "layers-1.safetensors"]
INDEX = json.dumps({"weight_map": dict(zip("ab", SHARDS, strict=True))}).encode()


def named(*paths):
    return {path: path.encode() for path in paths}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    use_empty_stores(tmp_path, monkeypatch)
    with stand_in_hub() as running:
        use_in_this_process(running, monkeypatch)
        yield running


def test_a_hub_name_picks_the_file_of_its_type(hub):
    names = ["m-Q4_K_M.gguf", "m-Q4_K.gguf", "m-bf16.gguf", "m.f16.gguf", "mmproj-F16.gguf"]
    names += [f"Q8_0/m-Q8_0-0000{part}-of-00002.gguf" for part in (1, 2)]
    hub.repositories["owner/repo"] = named(*names, "config.json")
    found = [locate(f"owner/repo{kind}") for kind in (":q4_k_m", ":Q4_K", ":F16", ":Q8_0", "")]
    assert [path.read_text() for path in found] == [names[index] for index in (0, 1, 3, 5, 0)]
    assert sorted(hub.downloads) == sorted(names[index] for index in (0, 1, 3, 4, 5, 6))
    with pytest.raises(StartupError, match="no GGUF file of the type Q2_K"):
        locate("owner/repo:Q2_K")


@pytest.mark.parametrize("prefix", ["hf.co/", "https://huggingface.co/", "HF.co/"])
def test_an_address_and_a_revision_reach_the_hub(hub, tmp_path, prefix):
    hub.repositories["owner/repo"] = named("m-Q4_K_M.gguf")
    assert locate(f"{prefix}owner/repo:Q4_K_M", revision="v2").name == "m-Q4_K_M.gguf"
    assert [path.name for path in tmp_path.glob("hub/*/refs/*")] == ["v2"]


def test_a_revision_chooses_the_files(smol):
    assert open_source(LocalOptions(f"hf.co/{SMOL}", revision=SMOL_COMMIT)).path == Path(smol)
    with pytest.raises(StartupError, match="the hub did not supply it"):
        open_source(LocalOptions(SMOL, revision="no-such-branch"))
    with pytest.raises(StartupError, match="revision is for a model on the hub"):
        open_source(LocalOptions(smol, revision=SMOL_COMMIT))


@pytest.mark.parametrize(
    ("weights", "others"),
    [
        (named("model.safetensors"), ["model.fp16.safetensors", "pytorch_model.bin"]),
        (named(*SHARDS) | {"model.safetensors.index.json": INDEX}, ["consolidated.safetensors"]),
        (named("pytorch_model.bin"), ["training_args.bin", "colbert_linear.pt"]),
    ],
)
def test_only_what_a_model_needs_is_downloaded(hub, weights, others):
    wanted = weights | named("config.json", "additional_chat_templates/tool_use.jinja")
    elsewhere = named("onnx/config.json", "original/model.safetensors", "assets/a.jinja", "code.py")
    hub.repositories["owner/repo"] = wanted | named(*others) | elsewhere
    assert locate("owner/repo") == locate("owner/repo", download=False)
    assert sorted(hub.downloads) == sorted(wanted)


def test_a_repository_without_weights_is_an_error(hub):
    hub.repositories["owner/repo"] = named("config.json", "model.onnx")
    with pytest.raises(StartupError, match="has no weights that we read"):
        locate("owner/repo")


def test_a_cached_model_starts_without_bars_and_without_the_hub(hub, monkeypatch, caplog):
    hub.repositories["owner/repo"] = named("config.json", "model.safetensors")
    folder = locate("owner/repo")
    with monkeypatch.context() as patches:
        patches.delattr("huggingface_hub.HfApi.snapshot_download")
        assert locate("owner/repo") == folder
    hub.repositories["owner/repo"]["model.safetensors"] = b"newer"
    newer = locate("owner/repo")
    assert (newer / "model.safetensors").read_text() == "newer"
    hub.is_mute = True
    monkeypatch.setattr(locating, "_SECONDS_WITH_A_COPY", 0.2)
    assert locate("owner/repo") == newer
    assert "Using the cached owner/repo" in caplog.text


@pytest.mark.parametrize(
    ("name", "files"),
    [
        ("owner/repo", named("config.json", *SHARDS) | {"model.safetensors.index.json": INDEX}),
        ("owner/repo:Q8_0", named(*(f"m-Q8_0-0000{part}-of-00002.gguf" for part in (1, 2)))),
    ],
)
def test_half_a_download_is_incomplete_until_it_is_pulled(hub, tmp_path, name, files):
    hub.repositories["owner/repo"] = files
    locate(name)
    last = max(tmp_path.glob("hub/*/snapshots/*/*[12].*"))
    last.unlink()
    assert [model.name for model in stored_models()] == [name]
    assert outlook(LocalOptions(name)).is_incomplete
    with pytest.raises(IncompleteModelError, match=last.name):
        locate(name, download=False)
    locate(name)
    assert last.exists()


@pytest.mark.parametrize(
    "settings",
    [
        {"quantization_config": {"quant_method": "awq", "bits": 4, "version": "gemv"}},
        {"quantization_config": {"quant_method": "bitsandbytes", "load_in_4bit": True}},
        {key: {"group_size": 64, "bits": 4} for key in ("quantization", "quantization_config")},
    ],
)
def test_no_model_is_promised_that_needs_a_missing_library(tmp_path, tiny_chat, settings):
    for name, content in files_in(tiny_chat).items():
        (tmp_path / name).write_bytes(content)
    config = json.loads((tmp_path / "config.json").read_text())
    assert outlook(LocalOptions(str(tmp_path))).task == "generate"
    (tmp_path / "config.json").write_text(json.dumps(config | settings))
    survey = outlook(LocalOptions(str(tmp_path)))
    assert (survey.task, survey.is_incomplete) == (None, False)


def test_progress_counts_bytes_and_can_cancel(hub):
    hub.repositories["owner/repo"] = {"m-Q4_0.gguf": bytes(5000), "m-Q8_0.gguf": bytes(9000)}
    progress = DownloadProgress()
    locating.locate_on_hub("owner/repo", progress=progress)
    assert (progress.completed, progress.total) == (5000, 5000)
    with pytest.raises(StartupError, match="cancelled"):
        locating.locate_on_hub("owner/repo:Q8_0", progress=DownloadProgress(is_cancelled=True))
    assert [model.name for model in stored_models()] == ["owner/repo:Q4_0"]


def test_a_short_name_takes_the_usual_type_of_its_repository(hub):
    hub.repositories["ggml-org/Qwen3.5-4B-GGUF"] = named("q-Q8_0.gguf", "q-Q4_K_M.gguf")
    assert locate("Qwen3.5:4B").name == "q-Q4_K_M.gguf"
    assert {model.name: model.store for model in stored_models()} == {
        "ggml-org/Qwen3.5-4B-GGUF:Q4_K_M": "Hugging Face",
        "qwen3.5:4b": "Short name",
    }


def test_each_short_name_has_a_source_and_suggestions_fit():
    table = tomllib.loads(Path(short_names.__file__).with_suffix(".toml").read_text())
    assert {model.source for model in short_names.short_names().values()} == table["sources"].keys()
    for gigabytes, largest in {0.5: [], 4: ["ministral-3:3b"], 64: ["qwen3.6:35b"]}.items():
        assert [model.name for model in short_names.suggestions_for(gigabytes * 1e9)][
            -1:
        ] == largest


def test_a_config_beside_gguf_files_is_no_model_of_its_own(hub, tmp_path):
    for name in ("config.json", "m-Q4_0.gguf"):
        (tmp_path / name).write_text(name)
    put_in_hub_cache(tmp_path, "owner/repo", [tmp_path / "config.json", tmp_path / "m-Q4_0.gguf"])
    assert [model.name for model in stored_models()] == ["owner/repo:Q4_0"]


def test_a_folder_with_one_gguf_model_stands_for_it(tmp_path):
    for name in ("m-00001-of-00002.GGUF", "m-00002-of-00002.GGUF", "mmproj-F16.gguf", "README.md"):
        (tmp_path / name).touch()
    assert locate(str(tmp_path)).name == "m-00001-of-00002.GGUF"
    (tmp_path / "other.gguf").touch()
    with pytest.raises(StartupError, match=r"several GGUF models; name one of m-00001.*other"):
        locate(str(tmp_path))
