import numpy as np
import pytest
import torch

from backends.contract.errors import StartupError
from tests.support.local import all_logprobs, generate, load
from tests.support.models import random_ids, write_random_model

FAMILIES = {
    "gemma2": {"head_dim": 12, "sliding_window": 8},
    "phi3": {"pad_token_id": None},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "mamba": {},
}


@pytest.mark.parametrize("family", FAMILIES)
def test_other_architectures_run_on_transformers(tmp_path, family):
    reference, ids = write_random_model(tmp_path, family, **FAMILIES[family]), random_ids(30)
    with load(tmp_path) as model:
        assert not model.info.exact
        [tokens] = generate(model, ids, max_tokens=10, temperature=0)
        scores = all_logprobs(model, ids + tokens)
    with torch.inference_mode():
        expected = reference(torch.tensor([ids + tokens])).logits[0].log_softmax(-1)
    assert tokens == expected[len(ids) - 1 : -1].argmax(-1).tolist()
    np.testing.assert_allclose(scores, expected, atol=1e-3)


def test_the_cpu_kind_does_not_fall_back(tmp_path):
    write_random_model(tmp_path, "gemma2", **FAMILIES["gemma2"])
    with pytest.raises(StartupError, match="architecture 'gemma2'"):
        load(tmp_path, "cpu")
