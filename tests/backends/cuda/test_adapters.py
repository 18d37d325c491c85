"""Adapters beside their base, on a GPU or in Triton's interpreter."""

from dataclasses import astuple

import numpy as np
import pytest

from backends.models.source import open_folder
from backends.weights.lora.adapter import open_adapter
from backends.weights.open_files import OpenFiles
from tests.support.adapters import packed, write_adapter
from tests.support.cuda import DTYPES, distributions, on_gpu, request, running
from tests.support.families import FAMILIES
from tests.support.models import random_ids, write_random_model
from tests.support.runs import run_to_end

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("gpu")]


@pytest.mark.parametrize(("family", "settings"), [("llama", {}), FAMILIES["phi3"]], ids=str)
def test_an_adapter_gives_what_it_gives_merged(tmp_path, family, settings):
    base = tmp_path / "base"
    write_random_model(base, family, dtype="float32", **settings)
    folder = write_adapter(tmp_path / "adapter", base, 0)
    adapter = open_adapter(folder, OpenFiles())
    merged = open_folder(base, trust_remote_code=False, with_tokenizer=False, adapter=adapter)
    ids = random_ids(5)
    with running(merged.decoder, dtype="float32") as loaded:
        expected = distributions(loaded, ids)
    with on_gpu(base, dtype="float32") as loaded:
        assert np.abs(distributions(loaded, ids) - expected).max() > 0.1
        found = distributions(loaded, ids, adapter=packed(folder, base))
    np.testing.assert_allclose(found, expected, atol=0.001)


def test_other_adapters_in_the_step_change_no_bit(tmp_path):
    base = tmp_path / "base"
    write_random_model(base, "llama", num_hidden_layers=1)
    adapters = [
        packed(write_adapter(tmp_path / "wide", base, 0, rank=9), base),
        None,
        packed(write_adapter(tmp_path / "narrow", base, 1, rank=2, only="v_proj"), base),
    ]

    def replies(chosen):
        contexts = [{"logprobs": 3, "adapter": adapter} for adapter in chosen]
        requests = [request(random_ids(3), max_tokens=2, context=each) for each in contexts]
        return [list(map(astuple, reply.tokens)) for reply in run_to_end(loaded, requests)]

    with on_gpu(base, dtype=DTYPES[-1]) as loaded:
        alone = [replies([adapter])[0] for adapter in adapters]
        assert replies(adapters) == alone
    assert alone[0] != alone[1] != alone[2]
