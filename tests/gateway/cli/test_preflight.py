import hashlib
import json
import os
import signal
import subprocess

import psutil
import pytest

from gateway.cli.preflight.plan import Combination, plan_waves
from tests.support.faults import write_wordy_model
from tests.support.models import PINNED_SMOL
from tests.support.server import TIDEMILL, run_tidemill, wait_until

CPU = "--device", "cpu"


@pytest.fixture(scope="module")
def wordy(tmp_path_factory):
    return write_wordy_model(tmp_path_factory.mktemp("wordy"))


def read(path):
    return json.loads(path.read_text())


def checked_files(out):
    command = ["sha256sum", "--strict", "-c", "SHA256SUMS"]
    lines = subprocess.run(command, cwd=out, capture_output=True, text=True, check=True).stdout
    return {line.removesuffix(": OK") for line in lines.splitlines()}


def pretend_gpus(folder, users=""):
    """An nvidia-smi that sees two GPUs. `users` is a command that lists their processes."""
    program = folder / "nvidia-smi"
    listing = r"0, GPU-a, 580.1, 1, NVIDIA H100\n1, GPU-b, 580.1, 1, NVIDIA H100\n"
    program.write_text(f'#!/bin/sh\ncase $1 in *apps*) {users} ;; *) printf "{listing}" ;; esac\n:')
    program.chmod(0o755)
    return {"PATH": f"{folder}{os.pathsep}{os.environ['PATH']}", "CUDA_VISIBLE_DEVICES": "0,1"}


@pytest.mark.slow
def test_each_run_leaves_evidence_and_a_failure_fails_the_whole(wordy, tmp_path):
    grid = "--tensor-parallel-size", "1,3", "--max-num-seqs", 8
    settings = "--no-enable-prefix-caching", "--max-model-len", 64
    result = run_tidemill("preflight", wordy, *CPU, *grid, *settings, "--out", tmp_path)
    assert result.returncode == 1, result.stderr
    rows = [line.split()[:2] for line in result.stdout.splitlines()[1:3]]
    assert rows == [["tp1_mns8", "passed"], ["tp3_mns8", "failed"]]
    assert "does not divide" in read(tmp_path / "runs/tp3_mns8/status.json")["error"]
    [state] = read(tmp_path / "runs/tp1_mns8/runtime.json")["backends"]
    assert (state["context_length"], state["scheduler"]["max_num_seqs"]) == (64, 8)
    assert state["scheduler"]["enable_prefix_caching"] is False
    report, weights = read(tmp_path / "report.json"), (wordy / "model.safetensors").read_bytes()
    assert report["model_sha256"]["model.safetensors"] == hashlib.sha256(weights).hexdigest()
    assert {"tidemill", "torch"} < set(report["versions"])
    files = {str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*") if path.is_file()}
    assert checked_files(tmp_path) == files - {"SHA256SUMS"} > {"runs/tp3_mns8/server.log"}


@pytest.mark.slow
def test_a_real_model_passes(smol, tmp_path):
    flags = (*CPU, "--max-num-seqs", "8,16", "--out", tmp_path)
    result = run_tidemill("preflight", *PINNED_SMOL, *flags)
    assert result.returncode == 0, result.stdout + result.stderr
    assert [run["status"] for run in read(tmp_path / "report.json")["runs"]] == ["passed"] * 2
    assert len(checked_files(tmp_path)) == 9


def test_a_wave_gets_its_own_gpus_and_ctrl_c_leaves_no_process(wordy, tmp_path):
    out, environment = tmp_path / "out", os.environ | pretend_gpus(tmp_path)
    command = [TIDEMILL, "preflight", wordy, "--max-num-seqs", "8,16,32", "--out", out]
    with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL) as process:
        try:
            parent = psutil.Process(process.pid)

            def both_servers():
                if len(list(out.glob("runs/*/server.log"))) == 2:
                    found = [each for each in parent.children() if "serve" in each.cmdline()]
                    return found if len(found) == 2 else None

            servers = wait_until(both_servers)
            assert {each.environ()["CUDA_VISIBLE_DEVICES"] for each in servers} == {
                "GPU-a",
                "GPU-b",
            }
        finally:
            process.send_signal(signal.SIGINT)
    assert process.returncode == 130
    assert not any(each.is_running() for each in servers)
    assert [run["status"] for run in read(out / "report.json")["runs"]] == ["interrupted"] * 3
    assert "report.json" in checked_files(out)


def test_a_busy_gpu_is_refused(wordy, tmp_path):
    environment = pretend_gpus(tmp_path, "echo GPU-b, 4242")
    result = run_tidemill("preflight", wordy, "--out", tmp_path / "out", env=environment)
    assert result.returncode == 1
    assert "not idle: GPU 1 (1 MiB in use, processes 4242)" in result.stderr


@pytest.mark.slow
def test_a_gpu_that_stays_busy_and_a_slow_start_are_failures(wordy, tmp_path):
    out = tmp_path / "out"
    environment = pretend_gpus(tmp_path, f"test -d {out}/runs && echo GPU-a, 4242")
    result = run_tidemill("preflight", wordy, "--timeout", 0, "--out", out, env=environment)
    assert result.returncode == 1
    assert "not idle afterwards: GPU 0" in result.stdout
    assert "not ready within 0 s" in result.stdout


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [(("--max-num-seqs", "8,x"), "takes positive numbers"), ((), "is not empty")],
)
def test_bad_arguments_are_named(wordy, tmp_path, arguments, cause):
    (tmp_path / "old").touch()
    result = run_tidemill("preflight", wordy, *CPU, *arguments, "--out", tmp_path)
    assert (result.returncode, cause in result.stderr) == (1, True)


def test_waves_fill_the_gpus_without_sharing_one():
    combinations = [Combination(size, count) for size in (1, 2, 4) for count in (8, 16)]
    waves = plan_waves(combinations, ["a", "b", "c"])
    gpus = [["".join(each.gpus) for each in wave] for wave in waves]
    assert gpus == [["a", "b"], ["ab"], ["ab"], ["abc"], ["abc"]]
    assert [len(wave) for wave in plan_waves(combinations, list("abcd"))] == [3, 1, 1, 1]
    assert [len(wave) for wave in plan_waves(combinations, [])] == [1] * 6
