"""One server: start it, ask for a token, save what it resolved, and end all its processes."""

from __future__ import annotations

import contextlib
import os
import re
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx

from backends.contract.errors import one_line
from gateway.cli.preflight.evidence import write_json
from gateway.cli.preflight.plan import Combination

_SERVE = [sys.executable, "-P", "-c", "from gateway.cli.main import main; main()", "serve"]
_READY = re.compile(r"is ready at (http://127\.0\.0\.1:\d+)\s")
_POLL_SECONDS = 0.1
_STOP_SECONDS = 15


class _RunError(Exception):
    pass


@dataclass(frozen=True)
class RunSettings:
    """What all runs have in common."""

    model: str
    flags: tuple[str, ...]
    environment: Mapping[str, str]
    timeout: float
    out: Path


@dataclass
class Outcome:
    name: str
    arguments: list[str]
    gpus: tuple[str, ...]
    status: str = "interrupted"
    error: str | None = None
    ready_seconds: float | None = None
    device: str | None = None
    kv_tokens: int | None = None


class Run:
    def __init__(
        self, settings: RunSettings, combination: Combination, stop: threading.Event
    ) -> None:
        self._settings = settings
        self._stop = stop
        self._folder = settings.out / "runs" / combination.name
        arguments = [
            *settings.flags,
            f"--tensor-parallel-size={combination.tensor_parallel_size}",
            f"--max-num-seqs={combination.max_num_seqs}",
            "--host=127.0.0.1",
            "--port=0",
            "--",
            settings.model,
        ]
        self.outcome = Outcome(combination.name, arguments, combination.gpus)
        self._process: subprocess.Popen[bytes] | None = None

    def perform(self) -> None:
        self._folder.mkdir(parents=True)
        try:
            url = self._start()
            self._check(url)
            self.outcome.status = "passed"
        except (_RunError, httpx.HTTPError, OSError) as error:
            if not self._stop.is_set():
                self.outcome.status = "failed"
                self.outcome.error = one_line(error)
        finally:
            self._end()
            write_json(self._folder / "status.json", vars(self.outcome))

    def send_signal(self, number: int) -> None:
        """Signal the server and its ranks, which have a process group of their own."""
        if process := self._process:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, number)

    def _start(self) -> str:
        """Start the server, and return its URL once it is ready."""
        path = self._folder / "server.log"
        environment = dict(self._settings.environment)
        if self.outcome.gpus:
            environment["CUDA_VISIBLE_DEVICES"] = ",".join(self.outcome.gpus)
        started = time.monotonic()
        with path.open("ab") as log:
            self._process = process = subprocess.Popen(
                [*_SERVE, *self.outcome.arguments],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=environment,
                start_new_session=True,
            )
        while not self._stop.wait(_POLL_SECONDS):
            status = process.poll()
            text = path.read_text(errors="replace")
            if status is not None:
                errors = re.findall(r"^tidemill: error: (.*)", text, re.MULTILINE)
                raise _RunError(errors[-1] if errors else f"the server exited with status {status}")
            if ready := _READY.search(text):
                self.outcome.ready_seconds = round(time.monotonic() - started, 1)
                return ready[1]
            if time.monotonic() - started > self._settings.timeout:
                raise _RunError(f"the server was not ready within {self._settings.timeout:g} s")
        raise _RunError("interrupted")

    def _check(self, url: str) -> None:
        with httpx.Client(base_url=url, timeout=self._settings.timeout, trust_env=False) as client:
            request = {"prompt": "Hello", "max_tokens": 1, "temperature": 0}
            reply = self._saved("completion.json", client.post("/v1/completions", json=request))
            [backend] = self._saved("runtime.json", client.get("/v1/runtime"))["backends"]
        self.outcome.device = backend.get("device_name") or backend.get("device")
        self.outcome.kv_tokens = backend.get("kv_tokens")
        if reply["usage"]["completion_tokens"] != 1:
            raise _RunError("the server did not generate a token")
        if reason := backend.get("fallback_reason"):
            raise _RunError(f"the server fell back to the CPU: {reason}")

    def _saved(self, name: str, response: httpx.Response) -> Any:
        """Save a reply in the run's folder, and return its JSON."""
        (self._folder / name).write_bytes(response.content)
        if response.is_error:
            raise _RunError(
                f"{response.url.path} gave {response.status_code}: {response.text:.300}"
            )
        return response.json()

    def _end(self) -> None:
        if process := self._process:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_STOP_SECONDS)
            self.send_signal(signal.SIGKILL)
            process.wait()
            self._process = None
