"""The package asks for no version that the tests have not run with."""

import json
import os
import shutil
import subprocess
import sys
import tomllib
from importlib import metadata

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version


def test_each_lower_bound_is_the_tested_version(pytestconfig):
    root = pytestconfig.rootpath
    pins = (line.split("==") for line in (root / "constraints.txt").read_text().splitlines())
    tested = {canonicalize_name(pin[0]): Version(pin[-1]) for pin in pins if len(pin) == 2}
    tested["torch"] = Version(Version(metadata.version("torch")).public)
    project = tomllib.loads((root / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    del extras["dev"]
    wanted = [*project["dependencies"], *(each for extra in extras.values() for each in extra)]
    for requirement in map(Requirement, wanted):
        [lowest] = (each.version for each in requirement.specifier if each.operator == ">=")
        assert Version(lowest) == tested[canonicalize_name(requirement.name)], requirement


OPEN = """
import pathlib, sys
from backends.models.source import open_folder
source = open_folder(pathlib.Path(sys.argv[1]), trust_remote_code=False, with_tokenizer=True)
print(source.tokenizer.fast.encode("Hello world").tokens)
"""


@pytest.mark.slow
def test_mistral_common_is_left_alone(tmp_path, smol, pytestconfig):
    packages = tmp_path / "packages"
    # Apart from our own environment, since it asks for an older NumPy.
    wanted = [
        "mistral_common==1.13.1",
        "pycountry==26.2.16",
        "pydantic_extra_types==2.11.1",
        "tiktoken==0.14.0",
    ]
    install = [sys.executable, "-m", "pip", "install", "--no-deps", "--target", packages]
    subprocess.run([*install, *wanted], check=True)
    shutil.copy(packages / "mistral_common/data/tekken_240911.json", tmp_path / "tekken.json")
    shutil.copy(f"{smol}/tokenizer.json", tmp_path)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "mistral"}))
    env = os.environ | {"PYTHONPATH": f"{pytestconfig.rootpath}:{packages}"}
    ended = subprocess.run([sys.executable, "-c", OPEN, tmp_path], env=env, capture_output=True)
    assert ended.stdout.decode() == "['Hello', 'Ġworld']\n", ended.stderr.decode()
