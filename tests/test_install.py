"""The package works away from the checkout, installed the ways that users install it."""

import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.support.models import PINNED_SMOL
from tests.support.server import ASK, CHAT, Server

pytestmark = pytest.mark.slow


def call(*command, **options):
    return subprocess.run(command, check=True, capture_output=True, text=True, **options).stdout


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_answers(source, tmp_path, pytestconfig, smol):
    root, venv = pytestconfig.rootpath, tmp_path / "venv"
    requirement = f"git+file://{root}"
    if source == "wheel":
        call("git", "clone", root, tmp_path / "clone")
        call(sys.executable, "-m", "build", "--outdir", tmp_path, tmp_path / "clone")
        [requirement] = tmp_path.glob("*.whl")
    call(sys.executable, "-m", "venv", venv)
    python = venv / "bin/python"
    call(python, "-m", "pip", "install", "--no-deps", requirement)
    # Dependencies are borrowed, to spare gigabytes. A path line does not run the editable hook.
    packages = Path(sysconfig.get_path("purelib", vars={"base": venv}))
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    assert str(venv) in call(python, "-c", "import gateway; print(gateway.__file__)", cwd=tmp_path)
    with Server(*PINNED_SMOL, program=venv / "bin/tidemill", cwd=tmp_path) as server:
        assert server.post(CHAT, messages=ASK, max_tokens=4)["choices"][0]["message"]["content"]
