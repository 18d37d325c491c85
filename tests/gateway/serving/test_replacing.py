"""A reload replaces a local model, in memory that has no room for two whole copies."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.models import random_ids, write_random_model
from tests.support.server import TEXT, Server, wait_until
from tests.support.variants import edit_json, tune

# About 48 MiB of weights, and 34 MiB of cache for one context.
SIZES = {"hidden_size": 768, "intermediate_size": 2048, "num_hidden_layers": 4}
CONTEXT = 8192
ASKED = {"prompt": random_ids(40), "max_tokens": 8, "seed": 1, "logprobs": 1}
ENDLESS = {"prompt": [5], "max_tokens": 8000, "n": 16, "stream": True}
READING = "Reading the weights"


class Rig:
    def __init__(self, folder):
        self.model, self.config = folder / "model", folder / "c.toml"
        write_random_model(self.model, "llama", max_position_embeddings=CONTEXT, **SIZES)
        self.write()
        self.server = Server("--config", self.config, "--memory-limit", "150MiB")

    def write(self, **settings):
        usual = {"model": str(self.model), "served_model_name": "m", "skip_tokenizer_init": True}
        table = usual | {"max_num_seqs": 1} | settings
        lines = (f"{name} = {json.dumps(value)}\n" for name, value in table.items())
        self.config.write_text("[[backends]]\n" + "".join(lines))

    def reload(self, **settings):
        self.write(**settings)
        return self.server.reload()

    def ask(self, **more):
        """Returns the choice and the identity that it was made under."""
        reply = self.server.send(TEXT, **ASKED | more)
        assert reply.status_code == 200, reply.text
        return reply.json()["choices"][0], reply.headers["x-tidemill-identity"]

    @property
    def context(self):
        return self.server.http.get("/v1/models").json()["data"][0]["max_model_len"]


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    rig = Rig(tmp_path_factory.mktemp("replacing"))
    with rig.server:
        yield rig


@pytest.fixture
def rig(running):
    assert "Reloaded" in running.reload()
    return running


COLD = {"sampling.temperature": 0.1}


def test_new_settings_keep_the_weights_the_cache_and_the_context(rig):
    server = rig.server
    warm, identity = rig.ask()
    cold, _ = rig.ask(temperature=0.1)
    assert cold != warm
    memory = server.metric("tidemill_model_memory_bytes")
    assert READING not in rig.reload(**COLD)
    assert rig.context == CONTEXT
    assert server.metric("tidemill_model_memory_bytes") == memory
    assert server.post(TEXT, **ASKED)["usage"]["prompt_tokens_details"]["cached_tokens"] == 32
    reply, new_identity = rig.ask()
    assert (reply, new_identity != identity) == (cold, True)
    rig.reload()
    assert rig.ask() == (warm, identity)


def test_a_running_reply_ends_as_it_began(rig):
    server, before = rig.server, rig.ask()
    with ThreadPoolExecutor(1) as pool:
        # It has the only seat, so the other reply outlasts the reload.
        with server.open_socket(TEXT, **ENDLESS):
            wait_until(lambda: server.metric("vllm:num_requests_waiting") == 15)
            reply = pool.submit(rig.ask, max_tokens=50)
            queued = ("vllm:num_requests_waiting", "vllm:num_requests_running")
            wait_until(lambda: sum(map(server.metric, queued)) == 17)
            assert "Reloaded" in rig.reload(max_tokens_cap=8, **COLD)
            assert not reply.done()
        choice, identity = reply.result()
    assert identity == before[1]
    assert choice["logprobs"]["token_logprobs"][:8] == before[0]["logprobs"]["token_logprobs"]
    assert len(choice["logprobs"]["token_logprobs"]) == 50


def test_a_model_that_becomes_lazy_keeps_its_weights_until_it_expires(rig):
    before = rig.ask()
    assert READING not in rig.reload(keep_alive="1h")
    assert rig.server.metric("tidemill_backend_loaded") == 1
    assert rig.ask() == before
    rig.reload(keep_alive=0)
    wait_until(lambda: rig.server.metric("tidemill_model_memory_bytes") == 0)


@pytest.mark.parametrize(
    "settings",
    [
        {"max_num_seqs": 4, "max_waiting": 9, "threads": 1, "logits_chunk_size": 2},
        {"max_model_len": 1000, "max_num_batched_tokens": 16},
        # Only once the old cache is gone is there room for this one.
        {"kv_cache_memory": "90MiB"},
    ],
    ids=["queue", "context", "cache"],
)
def test_a_new_engine_takes_over_the_weights(rig, settings):
    expected, _ = rig.ask()
    logged = rig.reload(**settings)
    assert "Reloaded" in logged
    assert READING not in logged
    assert rig.context == settings.get("max_model_len", CONTEXT)
    # The old engine's going must leave the weights alone.
    cache = rig.server.http.get("/v1/runtime").json()["backends"][0]
    held = cache["weight_bytes"] + cache["kv_cache_bytes"]
    wait_until(lambda: rig.server.metric("tidemill_model_memory_bytes") == held)
    assert rig.ask()[0] == expected


def test_a_successor_that_needs_the_room_takes_the_requests_that_waited(rig):
    server, (expected, _) = rig.server, rig.ask(temperature=0.1)
    start = len(server.log)
    with ThreadPoolExecutor(2) as pool:
        with server.open_socket(TEXT, **ENDLESS):
            wait_until(lambda: server.metric("vllm:num_requests_running"))
            reload = pool.submit(rig.reload, activation_bits=16, **COLD)
            wait_until(lambda: "Requests for m wait" in server.log[start:] or reload.done())
            reply = pool.submit(rig.ask)
            wait_until(lambda: server.metric("tidemill_requests_awaiting_load") == 1)
        assert "Reloaded" in reload.result()
        assert reply.result()[0] == expected
    assert rig.context == CONTEXT


def test_a_model_comes_back_if_its_successor_fails_after_the_hand_over(rig):
    before = rig.ask()
    logged = rig.reload(kv_cache_dir=str(rig.config), kv_cache_memory="90MiB", **COLD)
    assert "Requests for m wait" in logged
    assert "cannot use" in logged
    assert "the old ones go on" in logged
    assert (rig.ask(), rig.context) == (before, CONTEXT)


@pytest.mark.parametrize("settings", [{"kv_cache_memory": "1GiB"}, {"chat_template": "absent"}])
def test_a_model_does_not_make_way_in_vain(rig, settings):
    logged = rig.reload(**settings)
    assert "the old ones go on" in logged
    assert "Unloading" not in logged


def test_new_weights_under_the_same_path_are_loaded(rig):
    before, identity = rig.ask()
    kept = shutil.copy(rig.model / "model.safetensors", rig.model.parent)
    tune(rig.model)
    assert READING in rig.reload()
    after, new_identity = rig.ask()
    assert (after != before, new_identity != identity, rig.context) == (True, True, CONTEXT)
    shutil.copy(kept, rig.model)
    rig.reload()
    assert rig.ask() == (before, identity)


def test_a_new_generation_config_is_read_without_the_weights(rig):
    cold, _ = rig.ask(temperature=0.1)
    path = rig.model / "generation_config.json"
    kept = path.read_text()
    edit_json(path, temperature=0.1, do_sample=True)
    try:
        assert READING not in rig.reload()
        assert rig.ask()[0] == cold
    finally:
        path.write_text(kept)


@pytest.mark.slow
def test_a_new_engine_keeps_the_context_though_a_later_model_took_the_spare_memory(rig, tmp_path):
    def configure(first_setting=""):
        table = '[[backends]]\nmodel = "{}"\nserved_model_name = "{}"\nskip_tokenizer_init = true\n'
        tables = table.format(rig.model, "first"), first_setting, table.format(other, "second")
        (tmp_path / "c.toml").write_text("\n".join(tables))

    def contexts():
        return [model["max_model_len"] for model in server.http.get("/v1/models").json()["data"]]

    other = shutil.copytree(rig.model, tmp_path / "other")
    configure()
    with Server("--config", tmp_path / "c.toml", "--memory-limit", "150MiB") as server:
        before = contexts()
        assert before[0] == CONTEXT > before[1]
        configure("max_waiting = 9")
        assert "Reloaded" in server.reload()
        assert contexts() == before
