"""Where a model goes when a GPU is at hand."""

import logging
import sys

import pytest

from backends.contract.errors import StartupError
from backends.devices import verdicts
from tests.support.local import load


@pytest.fixture(autouse=True)
def _with_a_gpu(monkeypatch):
    monkeypatch.setattr("backends.devices.choosing.why_no_cuda", lambda *_: None)


@pytest.mark.parametrize("name", ["threads", "kv_cache_dir"])
def test_a_setting_of_the_cpu_chooses_the_cpu_and_says_so(tiny, tmp_path, caplog, name):
    setting = {"threads": 1, "kv_cache_dir": str(tmp_path)}[name]
    with caplog.at_level(logging.INFO, "tidemill"), load(tiny, **{name: setting}) as model:
        assert model.info.details["device"] == "cpu"
    assert f"Using the CPU: {name} is for the CPU" in caplog.text


def test_a_gpu_that_was_asked_for_refuses_it(tiny):
    with pytest.raises(StartupError, match="threads is for the CPU"):
        load(tiny, device="cuda", threads=1)


@pytest.fixture
def self_test(monkeypatch, tmp_path):
    """Puts a line of Python in its place. Returns a function that counts its runs."""
    runs = tmp_path / "runs"
    runs.touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))

    def replace(code):
        counting = f"open({str(runs)!r}, 'a').write('x'); {code}"
        monkeypatch.setattr(verdicts, "_COMMAND", (sys.executable, "-c", counting))
        return lambda: len(runs.read_text())

    return replace


def test_auto_leaves_a_gpu_that_fails_its_self_test_and_remembers_that(tiny, self_test):
    runs = self_test("""print('"its logprobs differ"')""")
    for _ in range(2):
        with load(tiny) as model:
            assert model.info.details["device"] == "cpu"
            assert "self-test: its logprobs differ" in model.info.details["device_reason"]
    assert runs() == 1


def test_a_verdict_holds_for_one_card(self_test, monkeypatch):
    runs = self_test("print('null')")
    assert [verdicts.why_not_trusted(), verdicts.why_not_trusted(), runs()] == [None, None, 1]
    monkeypatch.setattr(verdicts, "_card", lambda: "another card")
    assert (verdicts.why_not_trusted(), runs()) == (None, 2)


def test_a_self_test_that_cannot_run_is_tried_again_next_time(self_test):
    self_test("raise RuntimeError('Failed to find C compiler')")
    assert "Failed to find C compiler" in verdicts.why_not_trusted()
    self_test("print('null')")
    assert verdicts.why_not_trusted() is None
