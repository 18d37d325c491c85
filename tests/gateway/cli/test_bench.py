import json
import os
import pty
import signal
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from PIL import Image

from tests.support.plugin import install_parrot
from tests.support.server import TIDEMILL, Server, free_port, run_tidemill, wait_until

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
        (("--prompt-words", 10**4), "maximum context length"),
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


def test_a_key_and_a_choice_of_models(tmp_path):
    (config := tmp_path / "config.toml").write_text(
        '[[backends]]\nkind = "parrot"\nserved_model_name = ["polly", "[/kea]"]'
    )
    with Server("--config", config, "--api-key", "sesame", env=install_parrot(tmp_path)) as locked:
        assert "HTTP 401" in complaint(bench(locked.url))
        assert "polly, [/kea]" in complaint(bench(locked.url, "--api-key", "sesame"))
        options = ("--model", "[/kea]", "--concurrency", 2)
        run = bench(locked.url, *options, env={"TIDEMILL_BENCH_API_KEY": "sesame"})
    assert (run.returncode, "[/kea]" in run.stdout, "16/16" in run.stdout) == (0, True, True)


class Unreliable(BaseHTTPRequestHandler):
    """Hangs up on a connection's second request, sends no usage, and runs out of answers."""

    protocol_version = "HTTP/1.1"
    answered = False

    def do_POST(self):
        self.rfile.read(int(self.headers["content-length"]))
        if self.answered:
            self.close_connection = True
            return
        self.answered, status = True, next(self.server.statuses, 429)
        stream = b'data: {"choices": [{"text": "a"}]}\n\n' * 2 + b"data: [DONE]\n\n"
        body = stream if status == 200 else b'{"error": "too busy"}'
        self.send_response(status)
        self.send_header("content-type", "text/event-stream")
        self.send_header("content-length", len(body))
        self.end_headers()
        self.wfile.write(body)


def test_failures_are_counted_and_a_closed_connection_is_not_one(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Unreliable) as flaky:
        flaky.statuses = iter([200] * 4)
        threading.Thread(target=flaky.serve_forever).start()
        options = ("--model", "m", "--concurrency", "1,2", "--requests", 4)
        try:
            url = f"http://127.0.0.1:{flaky.server_port}"
            run = bench(url, *options, "--plot", tmp_path / "out.svg")
        finally:
            flaky.shutdown()
    assert "5 of 8 requests failed" in complaint(run)
    assert "1 client: 1 failed: HTTP 429: too busy" in run.stdout
    assert "reports no usage" in run.stdout
    assert "1 client, 1 failed" in (tmp_path / "out.svg").read_text()
