"""Adapters, new weights and pauses, at a real server."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.adapters import write_adapter
from tests.support.models import rewrite
from tests.support.server import ASK, CHAT, TEXT, Server, run_tidemill, sse_data, wait_until

pytestmark = pytest.mark.slow

LOAD = "/v1/load_lora_adapter"
UPDATE = "/update_weights_from_disk"
SCORED = {"prompt": "The tide " * 20, "max_tokens": 8, "logprobs": 1, "temperature": 0}
LONG = SCORED | {"max_tokens": 3000, "ignore_eos": True}


@pytest.fixture(scope="module")
def folder(tiny_chat, tmp_path_factory):
    folder = tmp_path_factory.mktemp("lora")
    for seed, name in enumerate(("red", "green", "blue")):
        write_adapter(folder / name, tiny_chat, seed)
    for name, factor in (("step-1", 1.5), ("step-2", 0.5)):
        trained = shutil.copytree(tiny_chat, folder / name)
        scale_mlps(trained, factor)
        shutil.copytree(trained, folder / f"{name}-whole")
        (trained / "tokenizer.json").unlink()
    return folder


def scale_mlps(model, factor):
    rewrite(model, lambda all_: {name: all_[name] * factor for name in all_ if "mlp" in name})


@pytest.fixture
def server(tiny_chat, folder, tmp_path):
    config = tmp_path / "tidemill.toml"
    config.write_text('[[keys]]\nkey = "boss"\nadmin = true\n[[keys]]\nkey = "user"\n')
    flags = "--config", config, "-a", "base", "--lora-dir", folder, "--open-metrics"
    modules = "--lora-modules", f"red={folder / 'red'}", f"green={folder / 'green'}"
    with Server(tiny_chat, *flags, *modules) as server:
        server.headers = {"authorization": "Bearer boss"}
        yield server


def scores(server, model, **body):
    reply = server.post(TEXT, model=model, **SCORED | body)
    return reply["choices"][0]["logprobs"]["token_logprobs"]


def listed(server):
    models = server.http.get("/v1/models", headers=server.headers).json()["data"]
    return {model["id"]: model for model in models}


def running(server, pool, **body):
    """Start a long stream, and return its future once it runs."""
    future = pool.submit(server.send, TEXT, stream=True, **LONG | body)
    wait_until(lambda: server.metric("vllm:num_requests_running"))
    return future


def streamed_scores(response):
    choices = [choice for chunk in sse_data(response.text) for choice in chunk["choices"]]
    return [each for choice in choices for each in choice["logprobs"]["token_logprobs"]]


def test_every_api_names_an_adapter_as_its_model(server):
    models = listed(server)
    assert {name: model.get("parent") for name, model in models.items()} == {
        "base": None,
        "red": "base",
        "green": "base",
    }
    assert len({model["identity"] for model in models.values()}) == 3
    assert len({str(scores(server, name)) for name in models}) == 3
    for path, body in {
        CHAT: {"model": "red", "messages": ASK, "max_tokens": 2},
        "/v1/messages": {"model": "red", "messages": ASK, "max_tokens": 2},
        "/v1/responses": {"model": "red", "input": "Hi", "max_output_tokens": 16},
        "/api/chat": {"model": "red", "messages": ASK, "options": {"num_predict": 2}},
        "/completion": {"model": "red", "prompt": "Hi", "n_predict": 2},
        "/generate": {"lora_path": "red", "text": "Hi", "sampling_params": {"max_new_tokens": 2}},
    }.items():
        response = server.send(path, **body)
        assert response.headers["x-tidemill-identity"] == models["red"]["identity"], response.text
        assert "adapter_version" in response.text, path
    for path in ("/api/tags", "/api/ps", "/v1/runtime", "/openapi.json", "/health"):
        assert server.http.get(path, headers=server.headers).status_code == 200
    assert server.post("/api/show", model="red")["details"]


def test_a_running_request_ends_on_the_adapter_that_was_replaced(server):
    old = scores(server, "red", **LONG)
    with ThreadPoolExecutor(1) as pool:
        stream = running(server, pool, model="red")
        assert server.send(LOAD, lora_name="red", lora_path="green").status_code == 200
        assert not stream.done()
        assert scores(server, "red") == scores(server, "green") != old[:8]
        assert streamed_scores(stream.result()) == old


def test_adapters_come_and_go_and_outlast_a_reload(server, folder):
    booked = server.metric("tidemill_model_memory_bytes")
    reply = server.post("/load_lora_adapter", lora_name="blue", lora_path=str(folder / "blue"))
    assert set(reply["loaded_adapters"]) == {"red", "green", "blue"}
    assert server.metric("tidemill_model_memory_bytes") > booked
    before = scores(server, "blue")
    assert "Reloaded" in server.reload()
    assert scores(server, "blue") == before
    assert server.send("/v1/unload_lora_adapter", lora_name="blue").status_code == 200
    server.refusal(TEXT, 404, model="blue", **SCORED)
    server.refusal("/unload_lora_adapter", 404, lora_name="base")
    wait_until(lambda: server.metric("tidemill_model_memory_bytes") == booked)


def test_an_unloaded_adapter_of_the_config_stays_away(server):
    server.post("/unload_lora_adapter", lora_name="red")
    server.post("/load_lora_adapter", lora_name="green", lora_path="blue")
    server.post("/unload_lora_adapter", lora_name="green")
    server.post(UPDATE, model_path="step-1")
    assert list(listed(server)) == ["base"]
    assert "Reloaded" in server.reload()
    assert list(listed(server)) == ["base"]
    server.post("/load_lora_adapter", lora_name="red", lora_path="red")
    assert "Reloaded" in server.reload()
    assert list(listed(server)) == ["base", "red"]


def test_keep_alive_does_not_unload_a_pinned_adapter(server):
    server.post("/load_lora_adapter", lora_name="blue", lora_path="blue", pinned=True)
    response = server.send("/api/generate", model="blue", keep_alive=0)
    assert response.headers["x-tidemill-ignored"] == "keep_alive"
    assert server.post("/api/generate", model="red", keep_alive=0)["done_reason"] == "unload"
    wait_until(lambda: not server.metric("tidemill_backend_loaded", model_name="red"))
    assert server.metric("tidemill_backend_loaded", model_name="blue") == 1


def test_only_an_admin_changes_anything_and_only_from_the_folder(server, folder, tmp_path):
    user = {"authorization": "Bearer user"}
    for path in (
        LOAD,
        "/v1/unload_lora_adapter",
        "/load_lora_adapter",
        UPDATE,
        "/pause",
        "/resume",
    ):
        assert server.refusal(path, 403, user)["code"] == "admin_key_required"

    outside = shutil.copytree(folder / "blue", tmp_path / "outside")
    (folder / "link").symlink_to(outside)
    shutil.copytree(outside, folder / "links", copy_function=os.symlink)
    templates = shutil.copytree(outside, folder / "nested") / "additional_chat_templates"
    templates.mkdir()
    (templates / "tool_use.jinja").symlink_to(outside / "adapter_config.json")
    relative = os.path.relpath(outside, folder)
    for path in (str(outside), relative, "link", "links", "nested", "missing", "/missing", "a\0b"):
        assert "inside lora_dir" in server.refusal(LOAD, lora_name="x", lora_path=path)["message"]
        assert "inside lora_dir" in server.refusal(UPDATE, model_path=path)["message"]

    before = scores(server, "red")
    assert "name of a model" in server.refusal(LOAD, lora_name="Base", lora_path="red")["message"]
    assert "printable" in server.refusal(LOAD, lora_name="a\nb", lora_path="red")["message"]
    assert "adapter_config" in server.refusal(LOAD, lora_name="red", lora_path="step-1")["message"]
    server.refusal(LOAD, lora_name="red", lora_path="blue", load_inplace=False)
    assert scores(server, "red") == before


def test_an_update_is_whole_and_no_reply_mixes_versions(server, folder):
    with Server(folder / "step-1-whole", "--lora-modules", f"red={folder / 'red'}") as fresh:
        expected = [scores(fresh, name) for name in (None, "red")]
        identities = [model["identity"] for model in listed(fresh).values()]
        assert fresh.send(LOAD, lora_name="blue", lora_path="blue").status_code == 404
    old = scores(server, "base", **LONG)
    with ThreadPoolExecutor(1) as pool:
        stream = running(server, pool, model="base")
        assert server.post(UPDATE, model_path="step-1")["weight_version"] == "1"
        assert streamed_scores(stream.result()) == old
    assert {chunk["weight_version"] for chunk in sse_data(stream.result().text)} == {"0"}
    assert [scores(server, name) for name in ("base", "red")] == expected
    assert [listed(server)[name]["identity"] for name in ("base", "red")] == identities

    broken = shutil.copytree(folder / "step-2", folder / "broken")
    scale_mlps(broken, float("nan"))
    server.refusal(UPDATE, model_path="broken")
    assert "adapter" in server.refusal(UPDATE, model_path="blue")["message"]
    server.reload()
    assert scores(server, "base") == expected[0]
    assert server.post(TEXT, **SCORED)["weight_version"] == "1"

    server.post(UPDATE, model_path="step-2", weight_version="late")
    assert server.post(TEXT, model="red", **SCORED)["weight_version"] == "late"


def test_a_version_keeps_its_weights_when_its_folder_changes(tiny_chat, folder, tmp_path):
    latest = shutil.copytree(folder / "step-1", tmp_path / "latest")
    with Server(tiny_chat, "--lazy", "--lora-dir", tmp_path) as server:
        server.post(UPDATE, model_path="latest")
        first = scores(server, None)
        scale_mlps(latest, 0.5)
        assert "Reloaded" in server.reload()
        assert scores(server, None) == first

        server.post("/api/generate", model=next(iter(listed(server))), keep_alive=0)
        wait_until(lambda: not server.metric("tidemill_model_memory_bytes"))
        assert (
            "no longer has the weights of version 1"
            in server.refusal(TEXT, 503, **SCORED)["message"]
        )
        assert server.post(UPDATE, model_path="latest")["weight_version"] == "2"
        second = scores(server, None)
        shutil.rmtree(latest)
        assert "Reloaded" in server.reload()
        assert scores(server, None) == second != first


def test_an_update_reaches_every_backend_of_a_model(tiny_chat, folder, tmp_path):
    config = tmp_path / "tidemill.toml"
    paths = tiny_chat, shutil.copytree(tiny_chat, tmp_path / "copy")
    table = '[[backends]]\nmodel = "{}"\nserved_model_name = ["base"]\n'
    config.write_text("".join(map(table.format, paths)))
    with Server("--config", config, "--lora-dir", folder) as server:
        server.post(UPDATE, model_path="step-1")
        first, second = server.http.get("/v1/runtime").json()["backends"]
        assert first["versions"] == second["versions"] == {"weight_version": "1"}
        assert first["weights_digest"] == second["weights_digest"]


def test_a_pause_holds_new_requests_until_the_weights_are_new(server):
    with ThreadPoolExecutor(2) as pool:
        stream = running(server, pool)
        server.post("/pause?mode=wait")
        assert not server.metric("vllm:num_requests_running")
        assert len(streamed_scores(stream.result())) == LONG["max_tokens"]
        held = pool.submit(server.post, TEXT, **SCORED)
        server.post(UPDATE, model_path="step-1")
        assert server.http.get("/is_paused", headers=server.headers).json() == {"is_paused": True}
        assert not held.done()
        server.post("/resume")
        assert held.result()["weight_version"] == "1"

        stream = running(server, pool)
        server.post("/pause")
        assert '"code":"paused"' in stream.result().text
    server.refusal("/pause?mode=nap")


def test_idle_adapters_make_way(tiny_chat, tmp_path):
    for seed in range(4):
        write_adapter(tmp_path / str(seed), tiny_chat, seed, rank=256, spread=0.02)
    flags = tiny_chat, "--kv-cache-memory", "1MiB", "--lora-dir", tmp_path
    with Server(*flags) as server:
        base = server.metric("tidemill_model_memory_bytes")
        server.send(LOAD, lora_name="0", lora_path="0")
        one = server.metric("tidemill_model_memory_bytes") - base
    limit = int(base + 2.5 * one)
    with Server(*flags, "--memory-limit", limit) as server:
        expected = {}
        for name in "0123":
            server.post("/load_lora_adapter", lora_name=name, lora_path=name, pinned=name == "0")
            expected[name] = scores(server, name)
            assert server.metric("tidemill_model_memory_bytes") <= limit
        loaded = [server.metric("tidemill_backend_loaded", model_name=name) for name in "0123"]
        assert loaded == [1, 0, 0, 1]
        assert {name: scores(server, name) for name in "0123"} == expected


def test_an_adapter_loads_and_unloads_with_a_lazy_base(tiny_chat, folder):
    with Server(tiny_chat, "--keep-alive", 1, "--lora-modules", f"red={folder / 'red'}") as server:
        first = scores(server, "red")
        wait_until(lambda: not server.metric("tidemill_model_memory_bytes"))
        assert scores(server, "red") == first


def test_an_adapter_that_cannot_load_stops_the_start(tiny_chat, folder):
    done = run_tidemill("serve", tiny_chat, "--port", 0, "--lora-modules", f"a={folder / 'step-1'}")
    assert done.returncode == 1
    assert "cannot serve a" in done.stderr
