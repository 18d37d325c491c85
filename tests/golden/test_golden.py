"""Every instruction set must give the recorded bits.

`hashes.json` belongs to the versions that it names. To change a bit on purpose, raise the version
of the arithmetic, or that of the cache's files, and record what the failing test shows.
"""

import json
import os
import platform
import subprocess
from hashlib import sha256
from pathlib import Path

import pytest

from backends.contract.fingerprint import ARITHMETIC_VERSIONS
from backends.cpu.kernels.isa import ISAS, lacks_fma, supported_isas
from backends.models.families import MODEL_TYPES
from backends.runtime import cache_files
from backends.weights.tensors import KERNEL_FORMATS
from tests.golden.models import FOLDERS, write_models
from tests.golden.replay import hashes_of

ROOT = Path(__file__).parents[2]
GOLDEN = json.loads((ROOT / "tests/golden/hashes.json").read_text())
# A line is added for each new version. New cases are left out of the lines that came before them.
SEALS = {(1, 1): (40, "39315d39062da44a")}
# These only wrap or rename another family's language model.
ALIASES = {"gemma4_unified", "idefics3", "mistral3", "qwen3_vl", "roberta"}

pytestmark = pytest.mark.skipif(lacks_fma(), reason="this processor has an arithmetic of its own")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    write_models(root := tmp_path_factory.mktemp("golden"), KERNEL_FORMATS)
    return root


def test_the_hashes_cannot_change_unless_a_version_does():
    count, seal = SEALS[ARITHMETIC_VERSIONS["cpu"], cache_files.VERSION]
    assert sha256(json.dumps([*GOLDEN.items()][:count]).encode()).hexdigest()[:16] == seal


def test_every_family_and_tensor_type_has_a_hash():
    families = {each.removesuffix("_text").replace("-", "_") for each, *_ in FOLDERS.values()}
    assert families == set(MODEL_TYPES) - ALIASES
    assert GOLDEN.keys() == {*FOLDERS, *KERNEL_FORMATS}
    assert len({each["results"] for each in GOLDEN.values()}) >= len(GOLDEN) - 2


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(n, marks=() if n == supported_isas()[0].name else pytest.mark.slow)
        for n in ISAS
    ],
)
def test_an_instruction_set_gives_the_golden_bits(folder, name):
    if ISAS[name] not in supported_isas():
        pytest.skip(f"this processor lacks {name}")
    cases = json.loads((folder / "cases.json").read_text())
    assert {case: hashes_of(settings, name) for case, settings in cases.items()} == GOLDEN


@pytest.mark.arm
@pytest.mark.skipif(platform.machine() != "x86_64", reason="the other test has run them natively")
@pytest.mark.parametrize(
    ("processor", "features", "name"),
    [("neoverse-n1", "+neon,+dotprod", "neon-dotprod"), ("cortex-a72", "+neon", "portable")],
)
def test_arm_gives_the_golden_bits(folder, processor, features, name):
    arm = ROOT / ".venv/arm"
    environment = {
        "PATH": os.environ["PATH"],
        "PYTHONPATH": f"{ROOT}:{arm}/packages",
        # LLVM would read the host's /proc/cpuinfo.
        "NUMBA_CPU_NAME": processor,
        "NUMBA_CPU_FEATURES": features,
        "NUMBA_CACHE_DIR": f"{arm}/kernels/{processor}",
        "OPENBLAS_NUM_THREADS": "1",
    }
    python = ["qemu-aarch64", "-cpu", processor, "-L", arm / "root", arm / "root/usr/bin/python3"]
    command = [*python, "-m", "tests.golden.replay", folder / "cases.json"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=5400)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == {"instruction_set": name, "hashes": GOLDEN}
