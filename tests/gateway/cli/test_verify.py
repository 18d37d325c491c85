import json
import math
import shutil

import pytest
from safetensors.torch import load_file, save_file

from backends.contract.errors import StartupError
from backends.offline.verify.baseline import Baseline, Outcome
from backends.offline.verify.check import TRIALS, Report
from backends.offline.verify.corpus import read_corpus
from tests.support.server import run_tidemill


@pytest.fixture(scope="module")
def baseline(tiny_chat, tmp_path_factory):
    path = tmp_path_factory.mktemp("verify") / "baseline.json"
    done = run_tidemill(
        "verify", "record", tiny_chat, "--out", path, "--samples", 6, "--max-length", 50
    )
    assert done.returncode == 0, done.stderr
    return path


def test_a_check_passes_on_the_same_model(baseline):
    done = run_tidemill("verify", "check", baseline)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count(" ok\n") == len(TRIALS) == 12


@pytest.mark.slow
def test_a_check_fails_on_one_perturbed_weight_and_names_another_fingerprint(
    baseline, tiny_chat, tmp_path
):
    shutil.copytree(tiny_chat, tmp_path / "model")
    weights = load_file(tiny_chat / "model.safetensors")
    weights["model.layers.0.mlp.up_proj.weight"][3, 5] += 0.01
    save_file(weights, tmp_path / "model/model.safetensors")
    other = tmp_path / "other.json"
    other.write_text(json.dumps(json.loads(baseline.read_text()) | {"fingerprint": "elsewhere"}))
    done = run_tidemill("verify", "check", other, "--model", tmp_path / "model")
    assert (done.returncode, done.stdout.count("FAILED")) == (1, 12)
    assert "Cause: the fingerprint was elsewhere" in done.stdout


def test_nan_or_nothing_compared_is_no_pass():
    report = Report(TRIALS[0], "")
    assert not report.passed
    same = Outcome([1], [[1, 2]], [[-1.0, -2.0]])
    report.compare(same, same, scored=True)
    assert report.passed
    report.compare(Outcome([1], [[1, 2]], [[-1.0, math.nan]]), same, scored=True)
    assert not report.passed


def test_version_1_baselines_open(tmp_path):
    (path := tmp_path / "one.json").write_text(
        '{"format": "tidemill-verify", "version": 1, "options": {"model": "m"}, "fingerprint": "f",'
        '"samples": [{"prompt": [1, 2], "score_from": 1, "seed": 3, "new_tokens": 1}],'
        '"outcomes": [{"tokens": [4], "ids": [[2], [4]], "logprobs": [[-0.5], [-1.5]]}]}'
    )
    assert Baseline.read(path).outcomes == [Outcome([4], [[2], [4]], [[-0.5], [-1.5]])]
    path.write_text(path.read_text().replace('"version": 1', '"version": 9'))
    with pytest.raises(StartupError, match="version 9"):
        Baseline.read(path)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "one\r\ntwo"),
        ("a.JSONL", '{"Text": "one\\ntwo"}\r\n\r\n'),
        ("a.jsonl", '{"messages": [{"content": "one"}, {"content": "two"}]}'),
        ("a.json", '[{"conversations": [{"from": "human", "value": "one"}, {"value": "two"}]}]'),
    ],
)
def test_corpus_formats(tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode("utf-8-sig"))
    assert read_corpus(tmp_path / name) == ["one\ntwo"]
