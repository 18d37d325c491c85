import asyncio
import re
import socket

import openai
import psutil
import pytest

from tests.support.models import SMOL, SMOL_COMMIT
from tests.support.plugin import install_parrot
from tests.support.server import ASK, CHAT, TEXT, Server, run_tidemill, wait_until
from tests.support.stores import empty_stores

CONFIG = """
[[backends]]
kind = "cpu"
model = "{model}"
revision = "{commit}"
served_model_name = ["smol", "alias"]
max_model_len = 96

[[backends]]
kind = "parrot"
served_model_name = "polly"
pause = 0.05
loads_when_present = "{gate}"
"""


@pytest.fixture(scope="module")
def pair(smol, tmp_path_factory):
    folder = tmp_path_factory.mktemp("pair")
    config = CONFIG.format(model=SMOL, commit=SMOL_COMMIT, gate=folder / "gate")
    (folder / "tidemill.toml").write_text(config)
    environment = install_parrot(folder) | {"HF_HUB_OFFLINE": "1"}
    with Server("--config", folder / "tidemill.toml", env=environment, wait=False) as running:
        wait_until(lambda: running.status("/health/live") == 200)
        running.while_loading = (
            running.status("/health"),
            running.send(TEXT, model="polly", prompt="a"),
        )
        (folder / "gate").touch()
        wait_until(lambda: "is ready" in running.log, 300)
        running.idle_bytes = psutil.Process(running.process.pid).memory_info().rss
        yield running


def test_a_loading_server_is_live_but_not_healthy(pair):
    health, reply = pair.while_loading
    assert (health, reply.status_code, pair.status("/health")) == (503, 503, 200)


def test_an_idle_server_is_small(pair):
    import torch

    # Importing a CUDA build takes that much more than importing a CPU build.
    assert pair.idle_bytes < 900e6 + (300e6 if torch.version.cuda else 0)


def test_the_banner_says_how_to_call_it(pair):
    assert f"curl {pair.url}/v1/chat/completions" in pair.log
    assert "smol: cpu (" in pair.log


def test_a_start_says_what_it_is_doing(pair):
    assert "Loading smol" in pair.log


def test_the_path_of_a_404_is_logged(pair):
    assert pair.status("/v1/v1/models%0A?key=secret") == 404
    line = wait_until(lambda: re.search(r".*/v1/v1/models.*", pair.log))[0]
    assert "404" in line
    assert "secret" not in pair.log


async def test_two_models_stream_at_once_one_through_a_plugin(pair):
    order, texts = [], {"smol": "", "polly": ""}

    async def listen(client, model, prompt):
        options = {"max_tokens": 60, "extra_body": {"ignore_eos": True}} if model == "smol" else {}
        stream = await client.completions.create(model=model, prompt=prompt, stream=True, **options)
        async for chunk in stream:
            order.append(chunk.model)
            texts[model] += chunk.choices[0].text

    async with openai.AsyncOpenAI(base_url=f"{pair.url}/v1", api_key="none") as client:
        await asyncio.gather(listen(client, "smol", "Once"), listen(client, "polly", "ahoy " * 40))
    assert texts["polly"] == "ahoy " * 40
    assert texts["smol"]
    assert order not in (sorted(order), sorted(order, reverse=True))
    assert pair.metric("vllm:generation_tokens_total", model_name="polly") == 40


def test_absent_model_and_max_tokens_mean_the_first_model_and_its_whole_context(pair):
    reply = pair.post(CHAT, messages=ASK, ignore_eos=True)
    assert (reply["model"], reply["usage"]["total_tokens"]) == ("smol", 96)
    assert [model.id for model in pair.client.models.list()] == ["smol", "alias", "polly"]


def test_a_failure_mid_stream_reaches_the_client_as_an_error(pair):
    stream = pair.client.completions.create(model="polly", prompt="one crash", stream=True)
    assert next(stream).choices[0].text == "one "
    with pytest.raises(openai.APIError, match="internal error"):
        next(stream)
    assert pair.refusal(TEXT, 500, model="polly", prompt="crash")["type"] == "server_error"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "no model"),
        (["./nowhere"], "'./nowhere' does not exist"),
        (["nobody/nothing"], "the hub did not supply it"),
        (["m", "--config", "nowhere.toml"], "cannot read nowhere.toml"),
        (["m", "--threads", "many"], "'--threads'"),
        (["m", "--no-such-flag"], "--no-such-flag"),
    ],
)
def test_a_bad_start_is_one_line(arguments, cause, tmp_path):
    environment = empty_stores(tmp_path) | {"HF_HUB_OFFLINE": "1"}
    done = run_tidemill("serve", *arguments, "--port", 0, env=environment)
    [line] = done.stderr.splitlines()
    assert done.returncode != 0
    assert cause in line


def test_a_busy_port_is_one_line():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        done = run_tidemill("serve", SMOL, "--port", port)
    expected = f"tidemill: error: cannot listen on 127.0.0.1 port {port}: Address already in use\n"
    assert (done.returncode, done.stderr) == (1, expected)
