"""A real server process on loopback."""

import copy
import json
import os
import re
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import openai
from prometheus_client.parser import text_string_to_metric_families

TIDEMILL = str(Path(sys.executable).with_name("tidemill"))
CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
STORY = "The old ferryman pushed off from the bank and"
ASK = [{"role": "user", "content": "Write a long story about a ferryman."}]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return result


def environment_with(changes):
    return os.environ | (changes or {})


def run_tidemill(*arguments, env=None):
    command, environment = [TIDEMILL, *map(str, arguments)], environment_with(env)
    return subprocess.run(command, capture_output=True, text=True, env=environment, timeout=900)


def script_program(folder, script, launcher=()):
    """A program for `Server` that runs a script in place of `tidemill`."""
    program = folder / "tidemill"
    command = shlex.join([*launcher, sys.executable, "-P", str(script)])
    program.write_text(f'#!/bin/sh\nexec {command} "$@"\n')
    program.chmod(0o755)
    return program


def sse_data(text):
    """The payloads of a whole stream, which must end with [DONE]."""
    *payloads, last = re.findall(r"^data: (.*)$", text, re.MULTILINE)
    assert last == "[DONE]"
    return [json.loads(payload) for payload in payloads]


class Connection:
    """Clients for a server on loopback, and shorthands for asking it."""

    def __init__(self, port):
        self.port = port
        self.url = f"http://127.0.0.1:{port}"
        limits = httpx.Limits(max_connections=None)
        self.http = httpx.Client(base_url=self.url, timeout=300, limits=limits)
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0)
        self.headers = {}
        self._defaults = {}

    def close_clients(self):
        self.http.close()
        self.client.close()

    def asking(self, model, key=None):
        """The same server, with requests going to this model, and with this key."""
        view = copy.copy(self)
        view._defaults = {"model": model}
        view.headers = {"authorization": f"Bearer {key}"} if key else {}
        return view

    def status(self, path):
        try:
            return self.http.get(path).status_code
        except httpx.TransportError:
            return None

    def send(self, path, headers=None, **body):
        return self.http.post(
            path, json=self._defaults | body, headers=self.headers | (headers or {})
        )

    def post(self, path, headers=None, **body):
        response = self.send(path, headers, **body)
        assert response.status_code == 200, response.text
        return response.json()

    def complete(self, prompt=STORY, **body):
        """The first choice of a greedy completion."""
        return self.post(TEXT, prompt=prompt, **{"temperature": 0} | body)["choices"][0]

    def stream(self, path, headers=None, **body):
        response = self.send(path, headers, stream=True, **body)
        assert response.status_code == 200, response.text
        return sse_data(response.text)

    def refusal(self, path, status=400, headers=None, **body):
        response = self.send(path, headers, **body)
        assert response.status_code == status, response.text
        return response.json()["error"]

    def open_socket(self, path, **body):
        """Send a request, and leave it to the caller to read, stall or hang up."""
        payload = json.dumps(self._defaults | body).encode()
        connection = socket.create_connection(("127.0.0.1", self.port), timeout=60)
        connection.sendall(self.head(path, len(payload)) + payload)
        return connection

    def head(self, path, length):
        headers = {"host": "localhost", "content-length": length} | self.headers
        lines = (f"{name}: {value}\r\n" for name, value in headers.items())
        return f"POST {path} HTTP/1.1\r\n{''.join(lines)}\r\n".encode()

    def server_errors(self):
        return [line for line in self.http.get("/metrics").text.split("\n") if 'status="5' in line]

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = [each for family in families for each in family.samples if each.name == name]
        assert samples, f"no metric {name}"
        return sum(each.value for each in samples if labels.items() <= each.labels.items())

    def wait_until_idle(self):
        gauges = ("vllm:num_requests_running", "vllm:num_requests_waiting")
        wait_until(lambda: not any(map(self.metric, (*gauges, "vllm:kv_cache_usage_perc"))))


class Server(Connection):
    """`tidemill serve` with these arguments."""

    def __init__(self, *arguments, env=None, port=None, wait=True, program=TIDEMILL, cwd=None):
        super().__init__(port or free_port())
        self._wait = wait
        self._log = tempfile.NamedTemporaryFile("a")  # noqa: SIM115
        self.process = subprocess.Popen(
            [program, "serve", *map(str, arguments), "--port", str(self.port)],
            stdout=self._log,
            stderr=self._log,
            env=environment_with(env),
            cwd=cwd,
        )

    def __enter__(self):
        try:
            if self._wait:
                wait_until(lambda: self.status("/health") == 200 and "is ready" in self.log, 400)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.close_clients()
        self.process.terminate()
        try:
            self.process.wait(40)
        finally:
            self.process.kill()
            self._log.close()

    @property
    def log(self):
        return Path(self._log.name).read_text()

    def reload(self):
        """Send SIGHUP, wait for the outcome, and return what is logged."""
        start = len(self.log)
        self.process.send_signal(signal.SIGHUP)
        wait_until(lambda: "eloaded" in self.log[start:], 200)
        return self.log[start:]

    def status(self, path):
        assert self.process.poll() is None, self.log
        return super().status(path)
