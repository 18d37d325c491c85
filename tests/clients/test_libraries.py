"""Agent libraries, given only an address, a key and a model. They pin versions of their own, so
`make test-clients` installs them apart, and each program runs in its own process."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support.models import EMBEDDER, RERANKER
from tests.support.server import Server

pytestmark = pytest.mark.clients

PROGRAMS, INSTALLED = (
    Path(__file__).with_name("programs"),
    Path(__file__).parents[2] / ".venv/clients",
)
KEY = "a-key"
CONFIG = f"""
[server]
api_key = "{KEY}"

[[backends]]
model = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
quantization = "q8_0"
served_model_name = "chat"
sampling = {{ temperature = 0 }}
max_tokens_cap = 200

[[backends]]
model = "{EMBEDDER}"
served_model_name = "embed"

[[backends]]
model = "{RERANKER}"
served_model_name = "rerank"
"""
NO_TELEMETRY = {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LANGSMITH_TRACING": "false",
    "OTEL_SDK_DISABLED": "true",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    (config := tmp_path_factory.mktemp("clients") / "tidemill.toml").write_text(CONFIG)
    with Server("--config", config) as running:
        yield running


def run(served, program, *arguments):
    is_node = program.endswith(".mjs")
    settings = {
        **dict.fromkeys(("OPENAI_API_KEY", "ANTHROPIC_API_KEY", "COHERE_API_KEY"), KEY),
        "OPENAI_BASE_URL": f"{served.url}/v1",
        "ANTHROPIC_BASE_URL": served.url + "/v1" * is_node,
        "CO_API_URL": served.url,
        "PATH": os.environ["PATH"],
    }
    # Node looks for packages beside the program.
    command = (
        ["node", shutil.copy(PROGRAMS / program, INSTALLED)]
        if is_node
        else [INSTALLED / "bin/python", PROGRAMS / program]
    )
    done = subprocess.run(
        [*command, *arguments],
        env=settings | NO_TELEMETRY,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout.splitlines()[-1])


@pytest.mark.parametrize(
    ("command", "route"),
    [
        ("with_openai_agents.py", "/v1/responses"),
        ("with_pydantic_ai.py openai:chat", "/v1/responses"),
        ("with_pydantic_ai.py anthropic:chat", "/v1/messages"),
        ("with_litellm.py openai/chat", "/v1/chat/completions"),
        ("with_litellm.py anthropic/chat", "/v1/messages"),
        ("with_ai_sdk.mjs openai", "/v1/responses"),
        ("with_ai_sdk.mjs anthropic", "/v1/messages"),
    ],
)
def test_a_forced_tool_loop_and_a_structured_output(served, command, route):
    logged = len(served.log)
    result = run(served, *command.split())
    assert result["called"] == ["Brest"]
    assert re.search("(16|4):20", result["answer"])
    assert result["object"] in ({"harbour": "Brest"}, {"harbour": "Dover"})
    assert served.log[logged:].count(f"route={route} status=200") >= 3
    assert "status=4" not in served.log[logged:]


def test_langchain_embeds_a_folder_reranks_and_answers(served, tmp_path):
    notes = {
        "mill.txt": "The tide mill at Eling was rebuilt in 1785, after a storm.",
        "moon.txt": "The moon's gravity causes two tides a day.",
        "bread.txt": "A mill grinds wheat into flour for bread.",
        "herons.txt": "Herons fish in the creek at low water.",
    }
    for name, text in notes.items():
        (tmp_path / name).write_text(text)
    result = run(served, "with_langchain.py", tmp_path, "When was the mill rebuilt?")
    assert (result["best"], "1785" in result["answer"]) == ("mill.txt", True)
