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
from huggingface_hub import snapshot_download

from backends.contract.fingerprint import ARITHMETIC_VERSIONS
from backends.cpu.kernels.isa import ISAS, lacks_fma, supported_isas
from backends.models.families import MODEL_TYPES
from backends.runtime import cache_files
from backends.weights.formats import KERNEL_FORMATS
from tests.golden.models import FOLDERS, HEARING_FOLDERS, SEEING_FOLDERS, write_models
from tests.golden.replay import hashes_of
from tests.support.pictures import SMOL_VLM, SMOL_VLM_COMMIT

ROOT = Path(__file__).parents[2]
GOLDEN = json.loads((ROOT / "tests/golden/hashes.json").read_text())
# The hash of the first so many cases. A new version gets a line, and new cases a further seal.
SEALS = {
    (1, 1): {40: "39315d39062da44a", 43: "87af8faef572b4b1"},
    (2, 1): {
        43: "42243e26e39f4ca0",
        69: "ef5273bb692184c0",
        70: "977147b223dcfc72",
        75: "8b826c064102cf0c",
        76: "363ea380cbe4f4b5",
    },
}
REAL = "SmolVLM-256M-Instruct"
RANDOM = {name: hashes for name, hashes in GOLDEN.items() if name != REAL}
# Between them, these reach floats, both kinds of integer products, a recurrence and a tower.
FEW = ("Q4_K", "Q8_0", "qwen3.5 moe", "qwen3_vl picture")
# These only wrap or rename another family's language model.
ALIASES = {"qwen4_moe", "roberta"}

pytestmark = pytest.mark.skipif(lacks_fma(), reason="this processor has an arithmetic of its own")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    write_models(root := tmp_path_factory.mktemp("golden"), KERNEL_FORMATS)
    return root


@pytest.fixture(scope="module")
def real_case():
    """The real model is asked what colour the circle is."""
    path = snapshot_download(
        SMOL_VLM, revision=SMOL_VLM_COMMIT, allow_patterns=["*.json", "model.safetensors"]
    )
    prompt = {
        "before": [1, 11126, 42, 49189, 49152],
        "after": [49189, 1780, 7302, 314, 260, 7842, 47, 49279, 198, 9519, 9531, 42],
    }
    picture = {"size": [240, 320], "detail": "low", **prompt}
    return {"model": path, "max_model_len": 256, "picture": picture}


def require(name):
    if ISAS[name] not in supported_isas():
        pytest.skip(f"this processor lacks {name}")


def test_the_hashes_cannot_change_unless_a_version_does():
    seals = SEALS[ARITHMETIC_VERSIONS["cpu"], cache_files.VERSION]
    assert len(GOLDEN) in seals
    for count, seal in seals.items():
        assert sha256(json.dumps([*GOLDEN.items()][:count]).encode()).hexdigest()[:16] == seal


def test_every_family_and_tensor_type_has_a_hash():
    cases = [*FOLDERS.values(), *SEEING_FOLDERS.values(), *HEARING_FOLDERS.values()]
    families = {family.removesuffix("_text").replace("-", "_") for family, *_ in cases}
    assert families == set(MODEL_TYPES) - ALIASES
    assert GOLDEN.keys() == {*FOLDERS, *SEEING_FOLDERS, *HEARING_FOLDERS, *KERNEL_FORMATS, REAL}
    assert len({each["results"] for each in GOLDEN.values()}) >= len(GOLDEN) - 2


BEST = supported_isas()[0].name
SLOW_BUT_THE_BEST = [
    pytest.param(name, marks=() if name == BEST else pytest.mark.slow) for name in ISAS
]


@pytest.mark.parametrize("name", SLOW_BUT_THE_BEST)
def test_an_instruction_set_gives_the_golden_bits(folder, name):
    require(name)
    cases = json.loads((folder / "cases.json").read_text())
    assert {case: hashes_of(settings, name) for case, settings in cases.items()} == RANDOM


def test_a_narrower_instruction_set_gives_the_golden_bits_of_a_few(folder):
    name = "avx2" if BEST.startswith("avx512") else "portable"
    require(name)
    cases = json.loads((folder / "cases.json").read_text())
    for case in FEW:
        assert hashes_of(cases[case], name) == GOLDEN[case], case


@pytest.mark.parametrize("name", SLOW_BUT_THE_BEST)
def test_a_real_model_gives_the_golden_bits_about_a_picture(real_case, name):
    require(name)
    assert hashes_of(real_case, name) == GOLDEN[REAL]


@pytest.mark.arm
@pytest.mark.skipif(platform.machine() != "x86_64", reason="the other test has run them natively")
@pytest.mark.parametrize(
    ("processor", "features", "name"),
    [("neoverse-n1", "+neon,+dotprod", "neon-dotprod"), ("cortex-a72", "+neon", "portable")],
)
@pytest.mark.parametrize("weights", ["random", "real"])
def test_arm_gives_the_golden_bits(request, tmp_path, weights, processor, features, name):
    if weights == "random":
        cases = request.getfixturevalue("folder") / "cases.json"
        expected = RANDOM
    else:
        cases = tmp_path / "cases.json"
        cases.write_text(json.dumps({REAL: request.getfixturevalue("real_case")}))
        expected = {REAL: GOLDEN[REAL]}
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
    command = [*python, "-m", "tests.golden.replay", cases]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=5400)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == {"instruction_set": name, "hashes": expected}
