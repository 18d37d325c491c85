"""A GGUF file means what llama.cpp takes it to mean."""

import contextlib
import subprocess

import httpx
import numpy as np
import pytest

from backends.runtime.opening import open_source
from backends.runtime.options import LocalOptions
from tests.support.architectures import ARCHITECTURES, NEWER_ARCHITECTURES, gpt_oss
from tests.support.gguf_files import Type
from tests.support.gguf_parts import TOKENS, llama_cpp
from tests.support.local import all_logprobs, load
from tests.support.models import random_ids
from tests.support.server import free_port, wait_until

IDS = random_ids(150, below=len(TOKENS) - 1)
FILES = ARCHITECTURES | NEWER_ARCHITECTURES
LENGTHS = (1, 2, 5, 22, 40, 70, 150)


@contextlib.contextmanager
def llama_server(path, *more_flags):
    port, log = free_port(), path.with_suffix(".log")
    flags = f"--host 127.0.0.1 --port {port} --ctx-size 512 --parallel 1 --threads 1 --no-warmup"
    command = [llama_cpp("llama-server"), "--model", path, "--log-file", log, *flags.split()]
    command += more_flags
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with (
        subprocess.Popen(command, **quiet) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False) as client,
    ):

        def is_ready():
            assert process.poll() is None, log.read_text()[-1500:]
            with contextlib.suppress(httpx.TransportError):
                return client.get("/health").is_success

        try:
            wait_until(is_ready)
            yield client
        finally:
            process.kill()


def largest_difference(path):
    with load(path) as model:
        ours = all_logprobs(model, IDS)
    differences = []
    with llama_server(path) as client:
        for length in LENGTHS:
            body = {"prompt": IDS[:length], "n_predict": 1, "n_probs": 20, "cache_prompt": False}
            # Half a character would be held back, and its logprobs with it.
            reply = client.post("/completion", json=body | {"grammar": 'root ::= "a"'}).json()
            top = reply["completion_probabilities"][0]["top_logprobs"]
            differences += [ours[length - 1, each["id"]] - each["logprob"] for each in top]
    assert len(differences) == 20 * len(LENGTHS)
    return np.abs(differences).max()


@pytest.mark.parametrize("name", FILES)
def test_every_key_and_tensor_is_used(tmp_path, caplog, name):
    source = open_source(LocalOptions(str(FILES[name]().write(tmp_path / "model.gguf"))))
    assert source.decoder.vocabulary == len(TOKENS)
    assert not caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_top_logprobs_match(tmp_path, name):
    assert largest_difference(ARCHITECTURES[name]().write(tmp_path / "model.gguf")) < 0.1


@pytest.mark.slow
def test_mxfp4_experts_match(tmp_path):
    file = gpt_oss()
    # The two round activations differently, which would swap experts that score alike.
    file.keys["expert_used_count"] = file.keys["expert_count"]
    path = file.write(tmp_path / "model.gguf", {"_exps.weight": Type.MXFP4})
    assert largest_difference(path) < 0.1
