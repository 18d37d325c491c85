import json
import os
import pty
import signal
import subprocess

import pytest
from PIL import Image

from tests.support.server import TIDEMILL, free_port, run_tidemill, wait_until

SMALL = ("--prompt-words", 12, "--max-tokens", 6)


def bench(url, *arguments, env=None):
    return run_tidemill("bench", "--url", url, *SMALL, *arguments, env=env)


def complaint(run):
    assert run.returncode != 0
    [line] = run.stderr.splitlines()
    return line


def test_both_sweeps_agree_with_the_servers_own_counts(server, tmp_path):
    before = server.metric("vllm:generation_tokens_total")
    files = ("--json", tmp_path / "out.json", "--plot", tmp_path / "out.png")
    run = bench(server.url, "--concurrency", "1,3", "--rate", 50, "--requests", 3, *files)
    assert run.returncode == 0, run.stderr
    results = json.loads((tmp_path / "out.json").read_text())["results"]
    assert [(each["load"]["kind"], each["load"]["level"]) for each in results] == [
        ("concurrency", 1),
        ("concurrency", 3),
        ("rate", 50),
    ]
    for result, label in zip(results, ("1 client", "3 clients", "50 req/s"), strict=True):
        assert (result["completed"], result["output_tokens"]) == (3, 18)
        assert 0 < result["first_token_ms"]["p50"] < result["end_to_end_ms"]["p50"]
        [row] = [line for line in run.stdout.splitlines() if label in line]
        assert f"{result['output_tokens_per_second']:.1f}" in row.split()
    # Nine measured requests and the warm-up.
    wait_until(lambda: server.metric("vllm:generation_tokens_total") - before == 60)
    with Image.open(tmp_path / "out.png") as plot:
        colours = {colour for _, colour in plot.convert("RGB").getcolors(1 << 24)}
    assert {(0x0B, 0x7A, 0x85), (0xC2, 0x57, 0x0C)} <= colours


def test_json_on_standard_output_stands_alone(server):
    options = ("--endpoint", "completions", "--shared-words", 8, "--concurrency", 2)
    run = bench(f"{server.url}/v1", *options, "--requests", 2, "--json", "-")
    [result] = json.loads(run.stdout)["results"]
    assert 40 <= result["prompt_tokens"] <= 44
    assert "2 clients" in run.stderr


def test_a_terminal_shows_progress_and_ctrl_c_keeps_what_is_finished(server, tmp_path):
    ours, theirs = pty.openpty()
    options = ("--concurrency", 2, "--rate", 0.01, "--requests", 2, "--json", tmp_path / "out.json")
    command = map(str, (TIDEMILL, "bench", "--url", server.url, *SMALL, *options))
    with subprocess.Popen(
        list(command),
        stderr=theirs,
        stdout=subprocess.PIPE,
        env=os.environ | {"TERM": "xterm"},
        # A test run in the background inherits an ignored SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        os.close(theirs)
        shown = b""
        while b"0.01 req/s" not in shown:
            shown += os.read(ours, 65536)
        process.send_signal(signal.SIGINT)
        table, _ = process.communicate(timeout=60)
    os.close(ours)
    assert b"2/2" in shown
    assert (process.returncode, b"2 clients" in table) == (130, True)
    assert len(json.loads((tmp_path / "out.json").read_text())["results"]) == 1


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("--model", "absent"), "HTTP 404"),
        (("--max-tokens", 10**6), "maximum context length"),
        (("--timeout", 0.000001), "--timeout"),
        (("--extra-body", '{"stream": false, "stream_options": null}'), "not an event stream"),
        (("--extra-body", "[]"), "--extra-body"),
        (("--concurrency", 8, "--requests", 2), "cannot keep 8 clients busy"),
        (("--plot", "plot.txt"), "--plot must end in"),
        (("--json", "no/such/folder.json"), "cannot write"),
        (("--api-key", "two\nlines"), "--api-key"),
    ],
)
def test_a_mistake_is_one_line(server, arguments, cause):
    assert cause in complaint(bench(server.url, *arguments))


def test_the_url_is_required_and_must_answer():
    assert "--url" in complaint(run_tidemill("bench"))
    assert "cannot connect" in complaint(bench(f"http://127.0.0.1:{free_port()}"))
