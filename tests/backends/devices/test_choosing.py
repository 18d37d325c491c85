"""Where a model goes whose ops have no CUDA kernel."""

import logging

import pytest

from backends.contract.errors import StartupError
from backends.cuda.coverage import lacking, widened
from backends.runtime.opening import open_source
from backends.runtime.options import LocalOptions
from tests.support.architectures import ARCHITECTURES, plain
from tests.support.gguf_files import Type
from tests.support.local import load

ON_CUDA = ("llama", "smollm3", "qwen2", "qwen3", "qwen3moe")


def decoder_of(path):
    return open_source(LocalOptions(str(path))).decoder


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_what_lacks_a_kernel_is_known(tmp_path, name):
    file = ARCHITECTURES[name]()
    missing = lacking(decoder_of(file.write(tmp_path / "model.gguf")))
    assert bool(missing) == (file.architecture not in ON_CUDA)


def test_cuda_refuses_and_auto_says_why(tmp_path, monkeypatch, caplog):
    path = ARCHITECTURES["gpt-oss"]().write(tmp_path / "model.gguf")
    monkeypatch.setattr("backends.devices.choosing.why_no_cuda", lambda *_: None)
    with pytest.raises(StartupError, match="no CUDA kernel yet: attention sinks"):
        load(path, device="cuda")
    with caplog.at_level(logging.INFO, "tidemill"), load(path) as model:
        assert (model.info.exact, model.info.details["device"]) == (True, "cpu")
    assert "Using the CPU: this model needs what has no CUDA kernel yet" in caplog.text


def test_types_that_only_the_cpu_reads_are_widened_aloud(tmp_path, caplog):
    path = plain("llama").write(
        tmp_path / "model.gguf", {"ffn_up": Type.Q4_1, "ffn_down": Type.Q4_0}
    )
    assert {each.format for each in widened(decoder_of(path)).tensors} == {"F32", "F16", "Q4_0"}
    assert "No CUDA kernel reads Q4_1, so 4 tensors are widened" in caplog.text
