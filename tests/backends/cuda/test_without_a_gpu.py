"""Runs the GPU's own tests and benchmark in Triton's interpreter, without the server's packages."""

import hashlib
import json
from xml.etree import ElementTree

import pytest

from tests.support.cuda import (
    DECODED_DIGESTS,
    SCALES_AT,
    random_blocks,
    run_without_server_packages,
)
from tests.support.models import AWKWARD_SIZES

pytestmark = pytest.mark.triton


QUICK = "test_kernels or after_each_kind or (logprobs_match and float32 and (smollm3 or routed))"


@pytest.mark.parametrize(
    "chosen", [QUICK, pytest.param(f"not ({QUICK})", marks=pytest.mark.slow)], ids=["quick", "rest"]
)
def test_the_gpu_tests_pass_and_none_is_skipped(tmp_path, chosen):
    report = tmp_path / "report.xml"
    options = "-q", "--tb=short", "-p", "no:cacheprovider", f"--junitxml={report}"
    alone = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "HF_HUB_OFFLINE": "1"}
    result = run_without_server_packages("pytest", "-m", "gpu", "-k", chosen, *options, env=alone)
    assert result.returncode == 0, result.stdout + result.stderr
    suite = ElementTree.parse(report).find("testsuite")
    assert (int(suite.get("tests")) > 15, suite.get("skipped")) == (True, "0")


@pytest.mark.slow
def test_the_benchmark_reports_all_rates(tmp_path):
    shape = json.dumps(AWKWARD_SIZES | {"head_dim": 16, "num_hidden_layers": 1})
    sizes = "--prompt", 2, "--tokens", 3, "--batch", 2, "--prefill", 5, "--repeats", 1
    result = run_without_server_packages(
        "backends.cuda.benchmark", "--shape", shape, *sizes, "--json", tmp_path / "rates.json"
    )
    assert result.returncode == 0, result.stderr
    rates = json.loads((tmp_path / "rates.json").read_text())["tokens_per_second"]
    assert {name: list(each) for name, each in rates.items()} == {
        "tidemill": ["decode", "batch", "prefill"],
        "transformers": ["decode", "batch", "prefill"],
        "bandwidth floor": ["decode", "batch"],
    }
    assert all(name in result.stdout for name in rates)


@pytest.mark.parametrize("layout", SCALES_AT)
def test_the_digests_are_those_of_the_gguf_package(layout):
    values = random_blocks(layout, 40, 768).floats()
    assert hashlib.sha256((values + 0).tobytes()).hexdigest() == DECODED_DIGESTS[layout]


def test_the_noise_is_that_of_the_cpu():
    from backends.cpu.kernels.sampling import _uniform
    from backends.cuda.sampler import uniform

    for key, position in ((0, 1), (-(2**63), 70000), (2**63 - 1, 5), (-12345, 2)):
        assert uniform(key, position) == _uniform(key, position)
