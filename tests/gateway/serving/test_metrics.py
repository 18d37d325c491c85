import asyncio
import contextlib

import pytest

from backends.local.backend import LocalBackend
from tests.support.families import FAMILIES
from tests.support.in_process import InProcessServer
from tests.support.models import random_ids, write_random_model
from tests.support.server import TEXT, Server, wait_until

MODELS = {"recurrent": "qwen3.5", "sliding": "gpt-oss"}


@pytest.fixture(scope="module")
def two_kinds(tmp_path_factory):
    folder, tables = tmp_path_factory.mktemp("kinds"), []
    for name, case in MODELS.items():
        family, settings = FAMILIES[case]
        write_random_model(folder / name, family, max_position_embeddings=32768, **settings)
        tables.append(
            f'[[backends]]\nmodel = "{folder / name}"\nserved_model_name = "{name}"\n'
            'skip_tokenizer_init = true\nkv_cache_memory = "64MiB"\n'
        )
    (config := folder / "tidemill.toml").write_text("".join(tables))
    with Server("--config", config) as running:
        yield running


@pytest.mark.parametrize(
    ("name", "gauge", "most"),
    [
        ("recurrent", "tidemill_states_in_use", 16),
        # A window of 21 and a step of 512 tokens; the prompt alone has 125 blocks.
        ("sliding", "tidemill_window_blocks_in_use", 35),
    ],
)
def test_state_is_counted_while_it_is_held(two_kinds, name, gauge, most):
    server, prompt = two_kinds.asking(name), random_ids(2000)
    with server.open_socket(TEXT, prompt=prompt, max_tokens=30000, stream=True):
        wait_until(lambda: server.metric("vllm:generation_tokens_total", model_name=name))
        assert 0 < server.metric(gauge, model_name=name) <= most
    server.wait_until_idle()
    assert server.metric(gauge) == 0
    has_snapshots = server.metric("tidemill_state_snapshots", model_name=name) > 0
    assert has_snapshots == (name == "recurrent")
    usage = server.post(TEXT, prompt=[*prompt, 7, 8], max_tokens=1)["usage"]
    assert usage["prompt_tokens_details"]["cached_tokens"] >= 1984


def test_prefill_is_counted_though_a_busy_loop_hears_of_the_admission_late(
    tiny, tmp_path, monkeypatch
):
    generate = LocalBackend.generate

    @contextlib.asynccontextmanager
    async def heard_of_late(backend, request):
        async with generate(backend, request) as deltas:
            await asyncio.sleep(0.3)
            yield deltas

    monkeypatch.setattr(LocalBackend, "generate", heard_of_late)
    config = tmp_path / "tidemill.toml"
    config.write_text(f'[[backends]]\nmodel = "{tiny}"\nskip_tokenizer_init = true\n')
    with InProcessServer(config) as server:
        server.complete([5], max_tokens=2)
        waited = server.metric("vllm:request_queue_time_seconds_sum")
        assert waited + server.metric("vllm:request_prefill_time_seconds_sum") > 0.29


def test_prefill_and_decode_times_add_up(two_kinds):
    def sums():
        names = "request_prefill_time", "request_decode_time", "request_time_per_output_token"
        return [
            server.metric(f"vllm:{name}_seconds_sum") for name in (*names, "e2e_request_latency")
        ]

    server = two_kinds.asking("sliding")
    server.complete([5], max_tokens=2)
    before = sums()
    server.complete(random_ids(100, seed=1), max_tokens=21)
    prefill, decode, each, whole = (new - old for new, old in zip(sums(), before, strict=True))
    assert 0 < prefill < prefill + decode <= whole
    assert each == pytest.approx(decode / 20)
