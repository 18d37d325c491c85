"""Weights in torch's own format."""

import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from backends.contract.errors import StartupError
from tests.support.local import all_logprobs, load
from tests.support.models import random_ids

IDS = random_ids(20)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_they_give_the_bits_of_their_safetensors(tiny, tmp_path):
    tensors = load_file(tiny / "model.safetensors")
    # Views of one storage, as in a model that was saved from a flat buffer.
    flat = torch.cat([tensor.flatten() for tensor in tensors.values()])
    views = flat.split([tensor.numel() for tensor in tensors.values()])
    state = {name: view.view_as(tensors[name]) for name, view in zip(tensors, views, strict=True)}
    torch.save(
        state | {"model.position_ids": torch.arange(9)[None]}, tmp_path / "pytorch_model.bin"
    )
    shutil.copy(tiny / "config.json", tmp_path)
    with load(tmp_path, "cpu") as pickled, load(tiny) as plain:
        assert np.array_equal(all_logprobs(pickled, IDS), all_logprobs(plain, IDS))


def test_code_in_them_is_refused_and_never_run(tiny, tmp_path):
    torch.save({"weight": Trap(tmp_path / "sprung")}, tmp_path / "pytorch_model.bin")
    shutil.copy(tiny / "config.json", tmp_path)
    with pytest.raises(StartupError, match="holds more than weights"):
        load(tmp_path)
    assert not (tmp_path / "sprung").exists()
