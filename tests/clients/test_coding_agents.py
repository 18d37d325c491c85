"""Real coding agents, with the settings that docs/clients.md gives, against a scripted model.

An agent shares a network namespace with the server and can reach nothing else. Its home holds only
those settings, and it inherits no environment.
"""

import os
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from pathlib import Path

import pytest
from PIL import Image

from tests.support.namespace import loopback_only
from tests.support.pdfs import pdf_of
from tests.support.scripted import scripted_server, xml_call
from tests.support.server import wait_until

pytestmark = pytest.mark.clients

ROOT = Path(__file__).parents[2]
INSTALLED = ROOT / ".venv/agents"
NO_TELEMETRY = {
    "DO_NOT_TRACK": "1",
    "OTEL_SDK_DISABLED": "true",
    "OPENCODE_DISABLE_AUTOUPDATE": "1",
    "OPENCODE_DISABLE_MODELS_FETCH": "1",
    "AIDER_CHECK_UPDATE": "false",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
}


@dataclass(frozen=True)
class Agent:
    # A pattern under `INSTALLED`. The packages' own launchers need their install scripts.
    program: str
    # The arguments before the user's words, in a first turn and in a later one.
    start: str
    resume: str
    # The tool that reads a file, and the name of its argument. Codex uses its shell.
    reader: tuple[str, str] | None = None


AGENTS = {
    "Claude Code": Agent(
        "node_modules/@anthropic-ai/claude-code-linux-*/claude",
        start="--print",
        resume="--continue --print",
        reader=("Read", "file_path"),
    ),
    "Codex": Agent("node_modules/.bin/codex", start="exec", resume="exec resume --last"),
    "opencode": Agent(
        "node_modules/opencode-linux-*/bin/opencode",
        start="run",
        resume="run --continue",
        reader=("read", "filePath"),
    ),
    "qwen-code": Agent(
        "node_modules/.bin/qwen",
        start="--prompt",
        resume="--continue --prompt",
        reader=("read_file", "file_path"),
    ),
    "aider": Agent(
        "bin/aider",
        start="--yes-always tides.txt --message",
        resume="--yes-always tides.txt --restore-chat-history --message",
    ),
}


def documented_settings(name):
    """The files in the agent's section of the docs, by their paths in a home."""
    page = (ROOT / "docs/clients.md").read_text()
    section = re.search(rf"^### {name}\n(.*?)^##", page, re.MULTILINE | re.DOTALL)[1]
    return dict(re.findall(r"In `~/(\S+)`:\n\n```\w+\n(.*?)```", section, re.DOTALL))


class Conversation:
    """One agent, in a new home and a new project."""

    def __init__(self, name, served, folder):
        self._agent = AGENTS[name]
        self._served = served
        self._log_start = len(served.log)
        self._has_started = False
        self.home = folder / "home"
        self.project = folder / "project"
        for path, text in documented_settings(name).items():
            (self.home / path).parent.mkdir(parents=True, exist_ok=True)
            (self.home / path).write_text(text)
        (folder / "tmp").mkdir()
        self.environment = NO_TELEMETRY | {
            "HOME": str(self.home),
            "TMPDIR": str(folder / "tmp"),
            "PATH": f"{ROOT / '.venv/node/bin'}:{os.environ['PATH']}",
        }
        self.project.mkdir()
        (self.project / "tides.txt").write_text("High water is at 16:20.\n")
        self._run("git", "init")

    def say(self, words, *options):
        """Run one turn to its end, and return what the agent prints."""
        arguments = self._agent.resume if self._has_started else self._agent.start
        self._has_started = True
        return self.command(*options, *arguments.split(), words)

    def command(self, *arguments):
        return self._run(min(INSTALLED.glob(self._agent.program)), *arguments)

    def reading(self, name):
        """The call with which a model has this agent read a file of the project."""
        if self._agent.reader is None:
            return xml_call("exec_command", cmd=f"cat {name}")
        tool, argument = self._agent.reader
        return xml_call(tool, **{argument: self.project / name})

    @property
    def failed_requests(self):
        log = self._served.log[self._log_start :]
        return re.findall(r"^.*route=/\S+ status=[45].*$", log, re.MULTILINE)

    def _run(self, *command):
        # In a namespace of processes too, so that no helper of the agent outlives it.
        alone = ["unshare", "--pid", "--mount-proc", "--kill-child"]
        done = subprocess.run(
            [*self._served.launcher, *alone, *command],
            cwd=self.project,
            env=self.environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=300,
        )
        assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-2000:]
        return done.stdout


@pytest.fixture(scope="module")
def served(smol, tmp_path_factory):
    folder = tmp_path_factory.mktemp("agents")
    with loopback_only() as launcher:
        # The namespace's ports are all free, and cannot be asked from here.
        options = {"launcher": launcher, "port": 8000, "wait": False}
        flags = ["--ping-seconds", "0.2"]
        with scripted_server(folder, smol, ["coder"], flags=flags, **options) as server:
            wait_until(lambda: "is ready" in server.log or server.process.poll(), 400)
            assert server.process.poll() is None, server.log
            server.launcher = launcher
            yield server


def first_prompt_with(served, words):
    """Agents make other requests on the side, such as for a title. Those have no tools."""
    prompts = [each for each in served.script.prompts if "<tools>" in each["text"]]
    return next(each for each in prompts if words in each["text"])


@pytest.mark.parametrize("name", ["Claude Code", "Codex", "opencode", "qwen-code"])
def test_a_call_its_result_and_a_second_turn_from_the_cache(served, tmp_path, name):
    conversation = Conversation(name, served, tmp_path)
    replies = {
        "And low water": "About six hours later.",
        "is at 16:20": "At twenty past four.",
        "<tools>": conversation.reading("tides.txt"),
    }
    served.script.says("Tides", when=replies)
    assert "At twenty past four." in conversation.say("When is high water?")
    assert "About six hours later." in conversation.say("And low water?")
    assert not conversation.failed_requests
    for words in ("is at 16:20", "And low water"):
        prompt = first_prompt_with(served, words)
        assert prompt["cached"] >= 0.95 * prompt["tokens"]
    assert "At twenty past four." in prompt["text"]


def test_aider_applies_an_edit_and_goes_on(served, tmp_path):
    """It has no tools: the model writes its edits as text."""
    conversation = Conversation("aider", served, tmp_path)
    edit = (
        "<<<<<<< SEARCH\nHigh water is at 16:20.\n=======\nHigh water is at 17:10.\n>>>>>>> REPLACE"
    )
    replies = {
        "And low water": "About six hours later.",
        "commit message": "Move high water",
        "Make it ten past five": f"tides.txt\n```\n{edit}\n```",
    }
    served.script.says("Tides", when=replies)
    conversation.say("Make it ten past five.")
    assert (conversation.project / "tides.txt").read_text() == "High water is at 17:10.\n"
    assert "About six hours later." in conversation.say("And low water?")
    assert not conversation.failed_requests


@pytest.mark.parametrize("name", ["Claude Code", "opencode"])
def test_the_model_gets_the_text_of_a_pdf_that_the_agent_reads(served, tmp_path, name):
    conversation = Conversation(name, served, tmp_path)
    (conversation.project / "tides.pdf").write_bytes(pdf_of("Springs reach 7.4 metres."))
    replies = {
        "(?s)Springs reach 7.4 metres.*And neaps": "The file does not say.",
        "Springs reach 7.4 metres": "Over seven metres.",
        "<tool_response>": "No text came.",
        "<tools>": conversation.reading("tides.pdf"),
    }
    served.script.says("Tides", when=replies)
    assert "Over seven metres." in conversation.say("How high are the springs?")
    assert "The file does not say." in conversation.say("And neaps?")
    assert not conversation.failed_requests


@pytest.mark.parametrize("name", ["Claude Code", "Codex"])
def test_the_conversation_outlives_reading_a_picture(served, tmp_path, name):
    """The other agents send none to a model that their settings do not call a vision model."""
    file = "chart.png"
    conversation = Conversation(name, served, tmp_path)
    Image.new("RGB", (64, 64), "blue").save(conversation.project / file)
    call = xml_call("view_image", path=file) if name == "Codex" else conversation.reading(file)
    replies = {
        "And low water": "About six hours later.",
        "this model cannot read it": "I cannot see it.",
        "<tool_response>": "No note came.",
        "<tools>": call,
    }
    served.script.says("Tides", when=replies)
    assert "I cannot see it." in conversation.say("What does the chart show?")
    assert "About six hours later." in conversation.say("And low water?")
    assert not conversation.failed_requests


def test_claude_code_loads_its_web_search_from_the_cache_and_is_told_that_it_fails(
    served, tmp_path
):
    conversation = Conversation("Claude Code", served, tmp_path)
    replies = {
        "does not run hosted tools": "I cannot search.",
        "(?s)<function=WebSearch>.*<tool_response>": "The search seemed to work.",
        "You can now call this function": xml_call("WebSearch", query="tides at Brest"),
        "<tools>": xml_call("ToolSearch", query="select:WebSearch", max_results=1),
    }
    served.script.says("Made-up results", when=replies)
    assert "I cannot search." in conversation.say("When is high water?", "--allowedTools=WebSearch")
    first = first_prompt_with(served, "When is high water?")
    loaded = first_prompt_with(served, "You can now call this function")
    assert loaded["cached"] > first["tokens"] - 16


def test_codex_waits_for_a_prompt_that_takes_longer_than_its_idle_timeout(served, tmp_path):
    conversation = Conversation("Codex", served, tmp_path)
    served.script.says("At twenty past four.")
    impatient = [
        f"--config=model_providers.tidemill.{setting}"
        for setting in ("stream_idle_timeout_ms=3000", "stream_max_retries=0")
    ]
    with ThreadPoolExecutor(1) as pool, served.script.held():
        turn = pool.submit(conversation.say, "When is high water?", *impatient)
        wait([turn], timeout=12)
    assert "At twenty past four." in turn.result()


def test_codex_shortens_a_history_that_has_outgrown_the_context(served, tmp_path):
    """Its request for a summary is the one that does not fit."""
    conversation = Conversation("Codex", served, tmp_path)
    # Each digit is a token, which is four times what Codex expects.
    (conversation.project / "tides.txt").write_text("7" * 30_000)
    replies = {
        "We read the tides": "At twenty past four.",
        "CONTEXT CHECKPOINT": "We read the tides.",
        "<tools>": conversation.reading("tides.txt"),
    }
    served.script.says("Tides", when=replies)
    log_start = len(served.log)
    assert "At twenty past four." in conversation.say("When is high water?")
    assert "context_length_exceeded" in served.log[log_start:]


def test_each_agent_takes_the_documented_context_length(served, tmp_path):
    served.script.says("Fine.")
    claude, codex, opencode, qwen, aider = (
        Conversation(name, served, tmp_path / name) for name in AGENTS
    )
    assert '"contextWindow":65536' in claude.say("Hello.", "--output-format=json")
    assert '"context": 65536' in opencode.command("models", "tidemill", "--verbose")
    assert "Context window: 65.5k" in qwen.say("/context")
    assert "65,536 tokens max" in aider.say("/tokens")
    codex.say("Hello.")
    [transcript] = codex.home.rglob("rollout-*.jsonl")
    # It keeps 5% back.
    assert '"model_context_window":62259' in transcript.read_text()
