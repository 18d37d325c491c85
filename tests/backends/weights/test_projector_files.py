"""Which mmproj file a GGUF model gets, and what happens when it does not fit."""

import shutil
from contextlib import closing

import pytest

from backends.contract.errors import StartupError
from backends.local.opened import OpenedModel
from backends.offline.creating import create_alias, read_modelfile
from backends.offline.survey import outlook
from backends.runtime.files import find_files
from backends.runtime.opening import open_source
from backends.runtime.options import LocalOptions
from backends.runtime.stamps import FileStamps
from backends.weights.gguf.reader import read_gguf
from backends.weights.hub import locate
from backends.weights.hub_cache import cached_models, remove_cached
from backends.weights.projector_files import projectors_for
from tests.support.hub import stand_in_hub, use_in_this_process
from tests.support.pictures import user
from tests.support.projectors import (
    GO_TEMPLATE,
    answer,
    load_seeing,
    pair_of,
    question,
    write_file,
    write_pair,
    write_safetensors,
)
from tests.support.server import run_tidemill
from tests.support.stores import put_in_ollama, use_empty_stores

FAMILY = "idefics3"


@pytest.fixture(scope="module")
def safetensors(tmp_path_factory):
    return write_safetensors(tmp_path_factory.mktemp("safetensors"), FAMILY)


@pytest.fixture(scope="module")
def pair(safetensors, tmp_path_factory):
    return write_pair(safetensors, tmp_path_factory.mktemp("pair") / "mill-Q8_0.gguf")


@pytest.fixture
def alone(pair, tmp_path, monkeypatch):
    """The model's file, in a folder of its own."""
    use_empty_stores(tmp_path, monkeypatch)
    return tmp_path / shutil.copy(pair[0], tmp_path)


@pytest.fixture
def hub(alone, monkeypatch):
    with stand_in_hub() as running:
        use_in_this_process(running, monkeypatch)
        yield running


def changed(pair, path, keys=None, tensors=None):
    """Write the projector with other keys and tensors. None removes one."""
    file = read_gguf(pair[1])
    headers = (file.metadata | (keys or {}), file.tensors | (tensors or {}))
    kept = ({name: each for name, each in part.items() if each is not None} for part in headers)
    return write_file(path, *kept)


def projector_of(model, **options):
    projector = open_source(LocalOptions(str(model), **options)).projector
    return projector and projector.path


@pytest.mark.parametrize(
    ("model", "others", "expected"),
    [
        (
            "Qwen3.5-4B-UD-Q4_K_XL.gguf",
            "mmproj-F32.gguf mmproj-BF16.gguf mmproj-F16.gguf",
            "mmproj-F16.gguf mmproj-BF16.gguf mmproj-F32.gguf",
        ),
        ("gemma-3-4b-it-Q4_K_M.gguf", "mmproj-model-f16.gguf", "mmproj-model-f16.gguf"),
        (
            "SmolVLM-256M-Instruct-Q8_0.gguf",
            "mmproj-F16.gguf mmproj-SmolVLM-500M-Instruct-f16.gguf "
            "mmproj-SmolVLM-256M-Instruct-Q8_0.gguf",
            "mmproj-SmolVLM-256M-Instruct-Q8_0.gguf mmproj-F16.gguf",
        ),
        ("Mill-7B.Q4_K_M.gguf", "Mill-7B.mmproj-f16.gguf", "Mill-7B.mmproj-f16.gguf"),
        ("Q6_K/m-Q6_K-00001-of-00002.gguf", "mmproj-m-f16.gguf", "mmproj-m-f16.gguf"),
        ("renamed.gguf", "mmproj-gemma-3-4b-f16.gguf", "mmproj-gemma-3-4b-f16.gguf"),
        ("gemma-3-4b-Q4_0.gguf", "medgemma-4b-Q4_0.gguf mmproj-medgemma-4b-f16.gguf", ""),
        ("models/m.gguf", "mmproj-F16.gguf models/._mmproj.gguf models/mmproj.gguf.part", ""),
    ],
)
def test_names_choose_among_projectors(model, others, expected):
    assert projectors_for(model, [model, *others.split()]) == expected.split()


def test_a_projector_is_found_beside_its_model_and_is_no_model_itself(pair):
    model, projector = pair
    assert projector_of(model) == projector_of(model.parent) == projector
    assert projector_of(model, mmproj="none") is None
    with pytest.raises(StartupError, match="is a projector; name its model"):
        projector_of(projector)


UNFIT = {
    "of width 96": ({"clip.vision.projection_dim": 96}, {}),
    "its type is 'lfm2'": ({"clip.projector_type": "lfm2"}, {}),
    "the model is a llama": ({"clip.projector_type": "qwen3vl_merger"}, {}),
    "lacks the key clip.vision.patch_size": ({"clip.vision.patch_size": None}, {}),
    "a number for each colour": ({"clip.vision.image_std": [0.5]}, {}),
    "lack the tensor .*post_layernorm.bias": ({}, {"v.post_ln.bias": None}),
    "v.blk.1.*no use for": ({"clip.vision.block_count": 1}, {}),
}


@pytest.mark.parametrize("cause", [*UNFIT, "not a valid GGUF file", "no mmproj file"])
def test_an_unfit_projector_leaves_text_served_unless_it_is_named(pair, alone, caplog, cause):
    path = alone.with_name("mmproj-F16.gguf")
    if cause in UNFIT:
        changed(pair, path, *UNFIT[cause])
    elif cause == "no mmproj file":
        shutil.copy(alone, path)
    else:
        path.write_bytes(pair[1].read_bytes()[:5000])
    source = open_source(LocalOptions(str(alone)))
    assert (source.vision, source.config.model_type) == (None, "llama")
    with pytest.raises(StartupError, match=cause) as refusal:
        projector_of(alone, mmproj=str(path))
    assert caplog.messages == [f"Serving text only: {refusal.value}"]

    fitting = shutil.copy(pair[1], alone.with_name("mmproj-F32.gguf"))
    assert projector_of(alone) == fitting


@pytest.mark.slow
def test_a_projector_whose_processor_would_fail_leaves_text_served(tmp_path, caplog):
    path = tmp_path / "model.gguf"
    pair = pair_of(write_safetensors(tmp_path / "model", "qwen2_5_vl"), path)
    sections = {"qwen2vl.rope.dimension_sections": [1, 1, 1, 0]}
    write_file(path, pair.model.metadata | sections, pair.model.tensors)
    write_file(pair.projector.path, pair.projector.metadata, pair.projector.tensors)
    assert projector_of(path) is None
    assert "Serving text only: mrope_section" in caplog.text


def test_of_two_other_models_projectors_neither_is_guessed(pair, alone, caplog):
    first = shutil.copy(pair[1], alone.with_name("mmproj-ebb.gguf"))
    assert projector_of(alone) == first
    second = shutil.copy(pair[1], alone.with_name("mmproj-flood.gguf"))
    assert projector_of(alone) is None
    assert "both fit; name one with --mmproj" in caplog.text
    assert projector_of(alone, mmproj=str(second)) == second


def test_mmproj_must_be_a_file_for_a_gguf_model(pair, safetensors):
    with pytest.raises(StartupError, match="there is no file"):
        projector_of(pair[0], mmproj="missing.gguf")
    with pytest.raises(StartupError, match="mmproj is for a GGUF model"):
        projector_of(safetensors, mmproj=str(pair[1]))


def test_an_older_file_has_the_names_of_its_mlps_swapped(pair, alone):
    tensors = read_gguf(pair[1]).tensors
    swapped = {
        name.replace(f"ffn_{old}", f"ffn_{new}"): tensor
        for old, new in (("up", "down"), ("down", "up"))
        for name, tensor in tensors.items()
        if f"ffn_{old}" in name
    }
    changed(pair, alone.with_name("mmproj.gguf"), {"clip.vision.preproc_image_size": None}, swapped)
    older, newer = (open_source(LocalOptions(str(path))) for path in (alone, pair[0]))
    for tensor, other in zip(older.vision_tower.tensors, newer.vision_tower.tensors, strict=True):
        assert (tensor.read() == other.read()).all()


@pytest.mark.slow
def test_the_projector_counts_in_the_identity_the_plan_and_a_reload(pair, alone):
    options = LocalOptions(str(alone))
    stamps = FileStamps(options, find_files(options))
    with load_seeing(alone) as model:
        text_only = model.identity_parts
        text = answer(model, user("The mill"))[1]
    bias = read_gguf(pair[1]).tensors["v.post_ln.bias"].floats()
    changed(pair, alone.with_name("mmproj.gguf"), tensors={"v.post_ln.bias": bias + 1})
    assert stamps.are_outdated()
    with closing(OpenedModel(options, "auto")) as opened:
        assert "vision tower" in {part.name for part in opened.plan.parts}
    with load_seeing(alone) as model, load_seeing(pair[0]) as other:
        assert (answer(model, user("The mill"))[1] == text).all()
        differing = model.identity_parts.items() - other.identity_parts.items()
        assert [name for name, _ in differing] == ["projector"]
        assert model.identity_parts.keys() - text_only.keys() == {"images", "projector"}


def test_a_projector_is_pulled_listed_and_removed_with_its_models(pair, hub):
    model, projector = (path.read_bytes() for path in pair)
    files = {"m-Q8_0.gguf": model, "m-Q4_0.gguf": model + bytes(32)}
    hub.repositories["owner/repo"] = files | {"mmproj-F16.gguf": projector, "mmproj-F32.gguf": b"?"}
    assert projector_of("owner/repo:Q4_0", mmproj="none") is None
    assert hub.downloads == ["m-Q4_0.gguf"]
    assert projector_of("owner/repo:Q8_0").name == "mmproj-F16.gguf"
    assert sorted(hub.downloads) == [*sorted(files), "mmproj-F16.gguf"]
    assert outlook(LocalOptions("owner/repo:Q4_0")).takes_images
    sizes = {stored.name: stored.size for stored in cached_models()}
    assert sizes["owner/repo:Q8_0"] == len(model + projector)
    assert remove_cached("owner/repo:Q4_0").files == ["m-Q4_0.gguf"]
    assert remove_cached("owner/repo:Q8_0").files == ["m-Q8_0.gguf", "mmproj-F16.gguf"]
    assert list(cached_models()) == []


def test_a_cached_model_is_served_though_its_projector_cannot_be_fetched(hub, monkeypatch, caplog):
    def fail(*arguments, **settings):
        raise OSError("the disk is full")

    hub.repositories["owner/repo"] = {"m-Q8_0.gguf": b"model", "mmproj-F16.gguf": b"projector"}
    path = locate("owner/repo", with_projector=False)
    monkeypatch.setattr("huggingface_hub.HfApi.snapshot_download", fail)
    assert locate("owner/repo") == path
    assert "mmproj-F16.gguf has not been downloaded: the disk is full" in caplog.text


@pytest.mark.slow
def test_ollamas_projector_layer_sees_through_its_go_template(pair, alone):
    layers = {"model": pair[0].read_bytes(), "projector": pair[1].read_bytes()}
    # It differs from the file's own, which would otherwise stand in.
    template = GO_TEMPLATE.replace("assistant\n", "assistant\nWell")
    put_in_ollama(alone.parent, "mill", "latest", template=template.encode(), **layers)
    typed = user("<image><fake_token_around_image>")
    with load_seeing("mill") as model, load_seeing(pair[0]) as other:
        ids, _ = answer(model, question(FAMILY))
        expected, _ = answer(other, question(FAMILY))
        assert ids == expected + model.tokenizer.encode("Well", add_special_tokens=False)
        assert model.tokenizer.fast.token_to_id("<image>") not in answer(model, typed)[0]


@pytest.mark.parametrize("lines", ["FROM {0}\nFROM {1}", "FROM {1}\nFROM {0}"])
def test_a_modelfile_names_a_projector(pair, alone, lines):
    modelfile = alone.with_name("Modelfile")
    modelfile.write_text(lines.format(alone, pair[1]))
    create_alias("mill", read_modelfile(modelfile))
    assert projector_of("mill") == pair[1]


@pytest.mark.slow
def test_quantize_says_why_it_writes_no_projector(safetensors, tmp_path):
    folder = shutil.copytree(safetensors, tmp_path / "model")
    settings = folder / "processor_config.json"
    settings.write_text(settings.read_text().replace('"size"', '"resample": 2, "size"'))
    done = run_tidemill("quantize", folder, "--out", tmp_path / "mill.gguf")
    assert "text only: an mmproj file cannot state the image processor's resample" in done.stderr
    assert [path.name for path in tmp_path.glob("*.gguf")] == ["mill.gguf"]
