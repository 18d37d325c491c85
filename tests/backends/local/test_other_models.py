import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.server import ASK, CHAT, STORY, TEXT, Server, wait_until

pytestmark = pytest.mark.slow

GPT2 = "openai-community/gpt2"
CONFIG = f"""
[[backends]]
model = "{GPT2}"

[[backends]]
model = "{{tiny}}"
served_model_name = "late"
lazy = true

[[backends]]
model = "./nowhere"
served_model_name = "broken"
lazy = true
"""


@pytest.fixture(scope="module")
def mixed(tiny_chat, tmp_path_factory):
    config = tmp_path_factory.mktemp("mixed") / "tidemill.toml"
    config.write_text(CONFIG.format(tiny=tiny_chat))
    with Server("--config", config) as running:
        yield running


def test_gpt2_streams_the_same_greedy_text_as_transformers(mixed):
    tokenizer = AutoTokenizer.from_pretrained(GPT2)
    model = AutoModelForCausalLM.from_pretrained(GPT2, dtype=torch.float32)
    inputs = tokenizer(STORY, return_tensors="pt")
    expected = tokenizer.decode(model.generate(**inputs, max_new_tokens=20, do_sample=False)[0])
    chunks = mixed.stream(TEXT, prompt=STORY, max_tokens=20, temperature=0)
    assert len(chunks) == 21
    assert STORY + "".join(chunk["choices"][0]["text"] for chunk in chunks) == expected


def test_it_says_that_it_is_slower_and_not_exact(mixed):
    described = mixed.http.get("/v1/models").json()["data"][0]
    assert described["exact"] is False
    assert "slower" in described["backend"]
    assert "context 1024, not exact" in mixed.log
    assert "no chat template" in mixed.refusal(CHAT, messages=ASK)["message"]


def test_it_stops_when_the_client_leaves(mixed):
    before = mixed.metric("vllm:generation_tokens_total")
    with mixed.open_socket(TEXT, prompt="a", max_tokens=1000, ignore_eos=True):
        wait_until(lambda: mixed.metric("vllm:num_requests_running"))
    mixed.wait_until_idle()
    assert mixed.metric("vllm:generation_tokens_total") - before < 1000


def test_lazy_models_load_at_first_use(mixed):
    assert mixed.http.get("/health").json()["models"]["late"] == {"status": "idle"}
    assert mixed.post(TEXT, model="late", prompt="a")["model"] == "late"
    assert "does not exist" in mixed.refusal(TEXT, 503, model="broken", prompt="a")["message"]
    health = mixed.http.get("/health")
    assert health.status_code == 200
    assert health.json()["models"]["late"] == {"status": "ready", "context_length": 32768}
    assert "does not exist" in health.json()["models"]["broken"]["error"]
