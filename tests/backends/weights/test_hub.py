"""From a model's name to its files."""

from pathlib import Path
from unittest import mock

import pytest
from huggingface_hub.utils import filter_repo_objects

from backends.contract.errors import StartupError
from backends.runtime.opening import open_source
from backends.runtime.options import LocalOptions
from backends.weights import hub
from tests.support.models import SMOL, SMOL_COMMIT


def test_a_hub_name_picks_the_file_of_its_type(tmp_path, monkeypatch):
    names = ["m-Q4_K_M.gguf", "m-Q4_K.gguf", "m-bf16.gguf", "m.f16.gguf", "mmproj-F16.gguf"]
    names += [f"Q8_0/m-Q8_0-0000{part}-of-00002.gguf" for part in (1, 2)]
    for name in names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    monkeypatch.setattr("huggingface_hub.list_repo_files", lambda *_, **__: names)
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *_, **__: tmp_path)
    found = [hub.locate(f"owner/repo:{kind}") for kind in ("q4_k_m", "Q4_K", "F16", "Q8_0")]
    assert found == [tmp_path / names[index] for index in (0, 1, 3, 5)]
    with pytest.raises(StartupError, match="no GGUF file of the type Q2_K"):
        hub.locate("owner/repo:Q2_K")


@pytest.mark.parametrize("prefix", ["hf.co/", "https://huggingface.co/", "HF.co/"])
def test_an_address_and_a_revision_reach_the_hub(tmp_path, monkeypatch, prefix):
    (path := tmp_path / "m-Q4_K_M.gguf").touch()
    monkeypatch.setattr("huggingface_hub.list_repo_files", lambda *_, **__: [path.name])
    with mock.patch("huggingface_hub.snapshot_download", return_value=tmp_path) as download:
        assert hub.locate(f"{prefix}owner/repo:Q4_K_M", revision="v2") == path
    assert (download.call_args.args, download.call_args.kwargs["revision"]) == (
        ("owner/repo",),
        "v2",
    )


def test_a_revision_chooses_the_files(smol):
    assert open_source(LocalOptions(f"hf.co/{SMOL}", revision=SMOL_COMMIT)).path == Path(smol)
    with pytest.raises(StartupError, match="the hub did not supply it"):
        open_source(LocalOptions(SMOL, revision="no-such-branch"))
    with pytest.raises(StartupError, match="revision is for a model on the hub"):
        open_source(LocalOptions(smol, revision=SMOL_COMMIT))


def test_named_templates_are_downloaded_and_other_folders_are_not(tmp_path):
    wanted = ["config.json", "model.safetensors", "additional_chat_templates/tool_use.jinja"]
    others = ["onnx/config.json", "original/model.safetensors", "assets/a.jinja", "adapter/a.json"]
    for name in wanted[:2]:
        (tmp_path / name).touch()
    with mock.patch("huggingface_hub.snapshot_download", return_value=tmp_path) as download:
        hub.locate("owner/repo")
    patterns = {
        key: download.call_args.kwargs[key] for key in ("allow_patterns", "ignore_patterns")
    }
    assert list(filter_repo_objects(wanted + others, **patterns)) == wanted


def test_a_folder_with_one_gguf_model_stands_for_it(tmp_path):
    for name in ("m-00001-of-00002.GGUF", "m-00002-of-00002.GGUF", "mmproj-F16.gguf", "README.md"):
        (tmp_path / name).touch()
    assert hub.locate(str(tmp_path)).name == "m-00001-of-00002.GGUF"
    (tmp_path / "other.gguf").touch()
    with pytest.raises(StartupError, match=r"several GGUF models; name one of m-00001.*other"):
        hub.locate(str(tmp_path))
