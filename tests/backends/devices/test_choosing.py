"""Where a model goes when a GPU is at hand."""

import logging

import pytest

from backends.contract.errors import StartupError
from tests.support.local import load


@pytest.fixture(autouse=True)
def _with_a_gpu(monkeypatch):
    monkeypatch.setattr("backends.devices.choosing.why_no_cuda", lambda *_: None)


@pytest.mark.parametrize("name", ["threads", "kv_cache_dir"])
def test_a_setting_of_the_cpu_chooses_the_cpu_and_says_so(tiny, tmp_path, caplog, name):
    setting = {"threads": 1, "kv_cache_dir": str(tmp_path)}[name]
    with caplog.at_level(logging.INFO, "tidemill"), load(tiny, **{name: setting}) as model:
        assert model.info.details["device"] == "cpu"
    assert f"Using the CPU: {name} is for the CPU" in caplog.text


def test_a_gpu_that_was_asked_for_refuses_it(tiny):
    with pytest.raises(StartupError, match="threads is for the CPU"):
        load(tiny, device="cuda", threads=1)
