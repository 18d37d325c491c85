"""Runs the GPU's own tests and benchmark in Triton's interpreter, without the server's packages."""

import hashlib
import json
import sys
from xml.etree import ElementTree

import numpy as np
import pytest

from backends.cuda import probe
from backends.weights.formats import FLOAT_FORMATS, KERNEL_FORMATS
from tests.support.cuda import DECODED_DIGESTS, random_blocks, run_interpreted

pytestmark = pytest.mark.triton

QUICK = "decode_as_gguf or each_format or test_sampler or inside_experts or drafted or vision_tower"
PYTEST = "pytest", "-m", "gpu", "-q", "--tb=short", "-p", "no:cacheprovider"


def count_passed(folder, chosen, **options):
    report = folder / "report.xml"
    result = run_interpreted(folder, *PYTEST, "-k", chosen, f"--junitxml={report}", **options)
    assert result.returncode == 0, result.stdout + result.stderr
    suite = ElementTree.parse(report).find("testsuite")
    assert suite.get("skipped") == "0"
    return int(suite.get("tests"))


@pytest.mark.parametrize(
    "chosen",
    [
        pytest.param(QUICK, id="quick"),
        pytest.param("test_families", id="families", marks=pytest.mark.slow),
        pytest.param(f"not (test_families or {QUICK})", id="rest", marks=pytest.mark.slow),
    ],
)
def test_the_gpu_tests_pass_and_none_is_skipped(tmp_path, chosen):
    assert count_passed(tmp_path, chosen) > 15


@pytest.mark.slow
def test_the_formats_that_need_the_gguf_package(tmp_path):
    names = [name for name, stored in KERNEL_FORMATS.items() if stored.has_grid]
    assert count_passed(tmp_path, " or ".join(names), hidden=()) == 2 * len(names)


def lines_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.mark.slow
def test_the_one_command_runs_to_its_end(tmp_path):
    from benchmarks.gpu.rates import CASES, MODELS

    out = tmp_path / "out"
    options = "--tiny", "--seconds", 2000, "-k", "test_sampler"
    result = run_interpreted(tmp_path, "benchmarks.gpu", out, *options)
    assert result.returncode == 0, [each.read_text() for each in out.iterdir()]
    assert "2 workers" in (out / "tests.log").read_text()
    rates = [each for each in lines_of(out / "rates.jsonl") if "case" in each]
    assert {each["model"] for each in rates} == {*MODELS}
    assert {each["case"] for each in rates} == {*CASES}
    assert all(each[key] > 0 for each in rates for key in ("tidemill", "transformers", "floor"))
    assert "eight streams" in (out / "scaling.txt").read_text()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("seconds", "hidden", "status"), [(0.1, (), "out of time"), (999, ("torch",), "failed")]
)
def test_a_part_that_goes_wrong_does_not_stop_the_next(tmp_path, seconds, hidden, status):
    options = "--tiny", "--seconds", seconds, "-k", "test_sampler"
    assert run_interpreted(tmp_path, "benchmarks.gpu", tmp_path, *options, hidden=hidden).returncode
    assert [each["status"] for each in lines_of(tmp_path / "parts.jsonl")[1:]] == [status] * 5


@pytest.mark.parametrize("layout", sorted(KERNEL_FORMATS.keys() - {*FLOAT_FORMATS}))
def test_the_digests_are_those_of_the_gguf_package(layout):
    values = random_blocks(layout, 40, 768).floats()
    assert hashlib.sha256((values + 0).tobytes()).hexdigest() == DECODED_DIGESTS[layout]


def test_the_noise_is_that_of_the_cpu():
    from backends.cpu.kernels.sampling import _uniform
    from backends.cuda.jobs import uniform

    keys, positions = np.array([(0, 1), (-(2**63), 70000), (2**63 - 1, 5), (-12345, 2)]).T
    assert uniform(keys.astype(np.uint64), positions).tolist() == [*map(_uniform, keys, positions)]


def test_without_a_driver_a_torch_for_cuda_is_not_imported(monkeypatch):
    def no_library(name):
        raise OSError(name)

    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr(probe.metadata, "version", lambda _: "2.13.0")
    monkeypatch.setattr(probe.ctypes, "CDLL", no_library)
    monkeypatch.setitem(sys.modules, "torch", None)
    assert "no NVIDIA driver" in probe.why_no_cuda()
