"""All parts of a model are planned before any loads, and all count against the limit."""

import shutil
from contextlib import closing

import numpy as np
import pytest
from safetensors.torch import load_file

from backends.contract.errors import UnavailableError
from backends.contract.request import Chat, GenerationRequest
from backends.contract.sampling import SamplingParams
from backends.local.model import load_opened
from backends.local.opened import OpenedModel
from backends.runtime.ledger import LEDGER
from backends.runtime.options import LocalOptions
from backends.vision.limits import MediaLimits
from tests.support.families import FAMILIES
from tests.support.local import all_logprobs, generate, load, run
from tests.support.marks import sweep
from tests.support.models import random_ids, write_random_model
from tests.support.pictures import disc, image_part, user
from tests.support.qwen_vl import write_qwen_vl

MIB = 1 << 20
SEEING = {"skip_tokenizer_init": False, "media": MediaLimits(cache_bytes=8 * MIB)}


@pytest.fixture(scope="module")
def seeing(tmp_path_factory, smol_tokenizer):
    folder = tmp_path_factory.mktemp("seeing")
    write_qwen_vl(folder, smol_tokenizer)
    return folder


@pytest.fixture
def allow(monkeypatch):
    """Sets the limit to so many bytes beyond what other tests' models hold."""
    return lambda size: monkeypatch.setattr(LEDGER, "limit", LEDGER.booked + size)


def look(model):
    chat = Chat([user(image_part(disc("red", (64, 64))))])
    return run(model, GenerationRequest([chat], SamplingParams(max_tokens=1, temperature=0)))


def plan_of(model, **options):
    with closing(OpenedModel(LocalOptions(str(model), **options), "auto")) as opened:
        return {part.name: part.size for part in opened.plan.parts}


def test_the_vision_tower_is_planned_at_its_real_size_and_booked_at_the_first_picture(seeing):
    before = LEDGER.booked
    plan = plan_of(seeing, kv_cache_memory="16MiB", **SEEING)
    assert LEDGER.booked == before
    with load(seeing, kv_cache_memory="16MiB", **SEEING) as model:
        for_text = plan["weights"] + plan["KV cache"]
        assert LEDGER.booked - before == pytest.approx(for_text, abs=32 << 10)
        look(model)
        stored = load_file(seeing / "model.safetensors")
        size = sum(tensor.nbytes for name, tensor in stored.items() if ".visual." in name)
        # As for a decoder, the plan leaves out the biases of matrices.
        assert plan["vision tower"] == pytest.approx(size, rel=0.01)
        assert LEDGER.booked - before == pytest.approx(sum(plan.values()), abs=32 << 10)
    assert LEDGER.booked == before


def test_a_model_whose_tower_does_not_fit_serves_text(seeing, allow, caplog):
    allow(12 * MIB)
    with load(seeing, mmproj="none", **SEEING) as model:
        context_for_text = model.info.context_length
    with load(seeing, **SEEING) as model:
        assert model.info.context_length == context_for_text
        assert "pictures would be refused" in caplog.text
        with pytest.raises(
            UnavailableError, match=r"no room for pictures: .* for the vision tower"
        ):
            look(model)
        assert generate(model, "The mill", max_tokens=1)
        assert LEDGER.booked <= LEDGER.limit
        allow(12 * MIB)
        assert look(model)


def test_the_cache_leaves_room_for_the_tower(seeing, allow):
    options = SEEING | {"media": MediaLimits(cache_bytes=MIB // 4)}
    plan = plan_of(seeing, **options)
    allow(plan["weights"] + 3 * plan["vision tower"])
    with load(seeing, **options) as model:
        assert model.info.context_length < 4096
        assert look(model)
        assert LEDGER.booked <= LEDGER.limit


@pytest.mark.slow
def test_a_tower_loads_from_files_that_have_been_removed(seeing, tmp_path):
    with load(shutil.copytree(seeing, tmp_path / "model"), **SEEING) as model:
        shutil.rmtree(tmp_path / "model")
        assert look(model)


@pytest.mark.slow
def test_a_tower_whose_file_has_changed_is_not_loaded(seeing, tmp_path):
    folder = shutil.copytree(seeing, tmp_path / "model")
    with load(folder, **SEEING) as model:
        booked = LEDGER.booked
        with (folder / "model.safetensors").open("ab") as file:
            file.write(b" ")
        with pytest.raises(UnavailableError, match="files have changed"):
            look(model)
        assert booked == LEDGER.booked


def test_the_cache_leaves_room_for_a_draft_model(tiny, allow):
    weights = plan_of(tiny, skip_tokenizer_init=True)["weights"]
    allow(3 * weights)
    with load(tiny, draft_model=str(tiny)):
        assert LEDGER.booked <= LEDGER.limit


@pytest.mark.parametrize("family", sweep(FAMILIES, quick=["qwen3.5 moe"]))
def test_kept_weights_outlast_their_model_and_give_the_same_bits(tmp_path, family):
    model_type, settings = FAMILIES[family]
    write_random_model(tmp_path, model_type, **settings)
    ids, before = random_ids(40), LEDGER.booked
    options = LocalOptions(str(tmp_path), skip_tokenizer_init=True, max_num_batched_tokens=16)
    with load(tmp_path) as old:
        expected = all_logprobs(old, ids)
        opened = OpenedModel(options, "auto", [old.core])
    assert opened.kept
    with closing(load_opened(opened)) as new:
        assert np.array_equal(all_logprobs(new, ids), expected)
        assert new.weights_digest == old.weights_digest
    assert LEDGER.booked == before
