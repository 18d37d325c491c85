"""A real server on the CUDA runner, in Triton's interpreter, with faults injected."""

import json
import os
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from backends.contract.errors import StartupError
from tests.support.faults import faulty_program, write_wordy_model
from tests.support.local import generate, load
from tests.support.models import random_ids
from tests.support.server import TEXT, Server

pytestmark = pytest.mark.triton

TOKENS = 12
PROMPTS = [random_ids(2 + n % 3, n) for n in range(8)]
SAMPLING = [{"temperature": n % 2, "seed": n, "presence_penalty": 1.0} for n in range(8)]
# This stream repeats itself, which makes the server draft ahead.
PROMPTS[0], SAMPLING[0] = [7] * 4, {"temperature": 0, "logit_bias": {7: 100}}
CUDA = "--device", "cuda", "--kv-cache-memory", "1MiB", "--served-model-name", "wordy"


@pytest.fixture(scope="module")
def wordy(tmp_path_factory):
    return write_wordy_model(tmp_path_factory.mktemp("wordy"), num_hidden_layers=1)


@pytest.fixture(scope="module")
def expected(wordy):
    """Both backends draw with the same noise, so a switch at any point leaves these words."""
    with load(wordy, device="cpu") as model:
        pairs = zip(PROMPTS, SAMPLING, strict=True)
        answers = [generate(model, ids, max_tokens=TOKENS, **each)[0] for ids, each in pairs]
    return [[f"w{token}" for token in answer] for answer in answers]


def eight_streams(server, when_all_have_a_token=lambda: None):
    started = threading.Barrier(len(PROMPTS), when_all_have_a_token, timeout=200)

    def read(prompt, sampling):
        body = {"prompt": prompt, "max_tokens": TOKENS, "stream": True, **sampling}
        with server.http.stream("POST", TEXT, json=body) as response:
            lines = (line[6:] for line in response.iter_lines() if line.startswith("data: "))
            first = next(lines)
            started.wait()
            *payloads, last = first, *lines
        assert last == "[DONE]"
        return [json.loads(payload) for payload in payloads]

    with ThreadPoolExecutor(len(PROMPTS)) as pool:
        return list(pool.map(read, PROMPTS, SAMPLING))


def words(chunks):
    return "".join(chunk["choices"][0]["text"] for chunk in chunks).split()


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["load", "prefill", "decode"])
def test_eight_streams_get_whole_answers_from_the_cpu(wordy, expected, tmp_path, fault):
    def inject(*faults):
        if fault in faults:
            (tmp_path / "gpu").write_text(fault)

    inject("load")
    with Server(wordy, *CUDA, "--cpu-fallback", **faulty_program(tmp_path)) as server:
        assert server.metric("tidemill_cpu_fallback") == (fault == "load")
        inject("prefill")
        streams = eight_streams(server, lambda: inject("decode"))
        assert [words(chunks) for chunks in streams] == expected
        for chunks in streams:
            assert len({(chunk["id"], chunk["model"]) for chunk in chunks}) == 1
            assert ("-cuda-" in chunks[0]["system_fingerprint"]) == (fault == "decode")
        last = [chunks[-1] for chunks in streams if "compute_mode" in chunks[-1]]
        assert {(c["compute_mode"], "-cpu-" in c["system_fingerprint"]) for c in last} == {
            ("cpu-fallback", True)
        }
        # The GPU would work again, but the fuse has blown.
        (tmp_path / "gpu").unlink()
        assert server.post(TEXT, prompt=[5], max_tokens=1)["compute_mode"] == "cpu-fallback"
        health = server.http.get("/health")
        assert health.status_code == 200
        assert "injected gpu fault" in health.json()["models"]["wordy"]["fallback_reason"]
        assert server.http.get("/v1/runtime").json()["backends"][0]["device"] == "cpu"
        assert server.metric("tidemill_cpu_fallback") == 1
        assert server.log.count("Falling back to the CPU: RuntimeError: injected gpu fault") == 1
        server.wait_until_idle()


@pytest.mark.slow
def test_lack_of_memory_shrinks_the_step_and_a_failed_fallback_names_both_causes(wordy, tmp_path):
    with Server(wordy, *CUDA, "--cpu-fallback", **faulty_program(tmp_path)) as server:
        [state] = server.http.get("/v1/runtime").json()["backends"]
        assert (state["device"], state["dtype"]) == ("cuda", "float32")
        assert state["graph_sizes"] == [1, 2, 4, 8, *range(16, 256, 16), *range(256, 513, 32)]
        request = {"prompt": random_ids(9), "max_tokens": 2, "temperature": 0}
        whole = server.post(TEXT, **request)
        (tmp_path / "gpu").write_text("rows 3")
        shrunk = server.post(TEXT, **request)
        assert (shrunk["choices"], shrunk.get("compute_mode")) == (whole["choices"], None)
        (tmp_path / "gpu").write_text("rows 0")
        (tmp_path / "cpu").write_text("load")
        for _ in range(2):
            message = server.refusal(TEXT, 503, **request)["message"]
            assert "injected lack of memory" in message
            assert "injected cpu fault" in message
        assert server.status("/health") == 503


@pytest.mark.slow
def test_without_a_fallback_a_broken_gpu_turns_work_away(wordy, tmp_path):
    with Server(wordy, *CUDA, **faulty_program(tmp_path)) as server:
        request = {"prompt": [5], "max_tokens": 1}
        for statuses in ((500, 500), (500, 500, 503)):
            server.post(TEXT, **request)
            (tmp_path / "gpu").write_text("prefill")
            for status in statuses:
                assert "injected gpu fault" in server.refusal(TEXT, status, **request)["message"]
            (tmp_path / "gpu").unlink()
        assert "3 steps in a row" in server.refusal(TEXT, 503, **request)["message"]
        assert server.status("/health") == 503


@pytest.mark.slow
def test_if_both_fail_at_the_start_the_error_names_both(wordy, tmp_path):
    for name in ("gpu", "cpu"):
        (tmp_path / name).write_text("load")
    faulty = faulty_program(tmp_path)
    command = [faulty["program"], "serve", wordy, *CUDA, "--cpu-fallback", "--port", "0"]
    result = subprocess.run(
        command, env=os.environ | faulty["env"], capture_output=True, text=True, timeout=200
    )
    assert result.returncode == 1
    assert all(
        f"injected {name} fault" in result.stderr.splitlines()[-1] for name in ("gpu", "cpu")
    )


@pytest.fixture
def no_cuda(monkeypatch):
    monkeypatch.setattr("backends.devices.choosing.why_no_cuda", lambda _: "the driver is too old")


@pytest.mark.usefixtures("no_cuda")
@pytest.mark.parametrize(
    ("kind", "options", "cause"),
    [
        ("auto", {"device": "CUDA"}, "CUDA is not available: the driver is too old"),
        ("cuda", {}, "CUDA is not available"),
        ("cpu", {"device": "cuda"}, "CUDA is not available"),
        ("auto", {"dtype": "float16"}, "dtype float16 is for a GPU.*the driver is too old"),
        ("cpu", {"gpu_memory_utilization": 0.5}, "gpu_memory_utilization is for a GPU"),
    ],
)
def test_what_needs_a_gpu_is_refused_without_one(tiny, kind, options, cause):
    with pytest.raises(StartupError, match=cause):
        load(tiny, kind, **options)


@pytest.mark.usefixtures("no_cuda")
def test_the_cpu_says_why_it_was_taken(tiny):
    with load(tiny) as model:
        assert model.info.details["device_reason"] == "the driver is too old"
        assert model.info.fallback_reason is None
    with load(tiny, "cuda", cpu_fallback=True, dtype="float16", tensor_parallel_size=2) as model:
        assert model.info.fallback_reason == "CUDA is not available: the driver is too old"
