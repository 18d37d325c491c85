"""SmolVLM's real weights as a GGUF pair, and towers that a server loads late."""

import io
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import psutil
import pytest
from PIL import Image

from backends.weights.gguf.reader import read_gguf
from tests.backends.weights.test_llama_cpp import llama_server
from tests.support.pictures import SMOL_VLM, image_part, lettering, user
from tests.support.projectors import in_floats, question, write_pair, write_safetensors
from tests.support.server import CHAT, Server, run_tidemill

pytestmark = pytest.mark.slow
MIB = 1 << 20
GREEDY = {"temperature": 0, "max_tokens": 12, "logprobs": True}
MEMORY = "tidemill_model_memory_bytes"


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    model = tmp_path_factory.mktemp("pair") / "SmolVLM-Q8_0.gguf"
    done = run_tidemill("quantize", SMOL_VLM, "--type", "q8_0", "--out", model)
    assert done.returncode == 0, done.stderr
    return model, model.with_name("mmproj-SmolVLM-Q8_0.gguf")


@pytest.fixture(scope="module")
def questions():
    """Each with a word of the right answer."""
    from matplotlib.cbook import get_sample_data

    with get_sample_data("grace_hopper.jpg") as file:
        portrait = Image.open(io.BytesIO(file.read())).resize((512, 512))
    sign = lettering("TIDE MILL", size=(512, 512))
    return {
        "flag": user(image_part(portrait), "What is behind the person?"),
        "tide mill": user(image_part(sign), "What is written here?"),
    }


def reply(server, message):
    [choice] = server.post(CHAT, messages=[message], **GREEDY)["choices"]
    return choice["message"]["content"], [each["logprob"] for each in choice["logprobs"]["content"]]


def test_the_pair_answers_as_the_safetensors_and_loads_its_tower_late(pair, questions):
    with Server(SMOL_VLM, "--quantization", "q8_0") as server:
        expected = {word: reply(server, message) for word, message in questions.items()}
    with Server(pair[0]) as server:
        process = psutil.Process(server.process.pid)
        text = reply(server, user("What is a mill?"))
        resident, booked = process.memory_info().rss, server.metric(MEMORY)
        with ThreadPoolExecutor(2) as pool:
            replies = list(pool.map(lambda message: reply(server, message), questions.values()))
        tower_bytes = pair[1].stat().st_size
        assert process.memory_info().rss - resident > 0.9 * tower_bytes
        assert server.metric(MEMORY) - booked == pytest.approx(tower_bytes + 256 * MIB, rel=0.01)
        assert server.log.count("Loading the vision tower") == 1
        assert reply(server, user("What is a mill?")) == text
    for (word, (content, logprobs)), ours in zip(expected.items(), replies, strict=True):
        assert word in content.lower()
        assert ours == (content, pytest.approx(logprobs, abs=0.05))


def test_llama_cpp_answers_alike_with_the_pair(pair, questions, tmp_path):
    # It would scale the picture up to 17 tiles, and this build takes minutes for one in F16.
    file = read_gguf(pair[1])
    keys = file.metadata | {"clip.vision.preproc_image_size": 512}
    projector = in_floats(replace(file, path=tmp_path / "mmproj.gguf", metadata=keys))
    flags = ("--mmproj", projector, "--jinja", "--flash-attn", "off", "--threads", "2")
    with llama_server(pair[0], *flags) as client:
        body = {"messages": [questions["tide mill"]], "temperature": 0, "max_tokens": 12}
        [choice] = client.post(CHAT, json=body, timeout=300).json()["choices"]
    assert "tide mill" in choice["message"]["content"].lower()


@pytest.mark.parametrize(("flag", "status"), [("-mm", 200), ("--no-mmproj", 400)])
def test_llama_servers_flags_choose_the_projector(tmp_path, flag, status):
    folder = write_safetensors(tmp_path / "model", "idefics3")
    model, projector = write_pair(folder, tmp_path / "m.gguf")
    named = [projector.rename(tmp_path / "tower.bin")] if flag == "-mm" else []
    with Server(model, flag, *named) as server:
        assert server.send(CHAT, messages=[question("idefics3")], **GREEDY).status_code == status


def test_an_idle_model_makes_way_for_a_tower_that_can_fit(tmp_path):
    model, _ = write_pair(write_safetensors(tmp_path / "model", "qwen3_vl"), tmp_path / "m.gguf")
    other = tmp_path / "other"
    write_pair(tmp_path / "model", other / "m.gguf")
    table = '[[backends]]\nmodel = "{}"\nserved_model_name = "{}"\nkv_cache_memory = "16MiB"\n'
    seeing = table + "lazy = true\n[backends.media]\ncache_bytes = {}\n"
    config = tmp_path / "config.toml"
    config.write_text(
        seeing.format(model, "ebb", 16 * MIB) + seeing.format(other, "flood", 64 * MIB)
    )
    with Server("--config", config, "--memory-limit", "40MiB") as server:

        def loaded():
            return {each["name"] for each in server.http.get("/api/ps").json()["models"]}

        for name in ("ebb", "flood"):
            reply(server.asking(name), user("The mill"))
        for _ in range(6):
            refusal = server.asking("flood").refusal(CHAT, 503, messages=[question("qwen3_vl")])
        assert "no room for pictures" in refusal["message"]
        assert reply(server.asking("flood"), user("The mill"))
        assert loaded() == {"ebb", "flood"}
        assert reply(server.asking("ebb"), question("qwen3_vl"))
        assert loaded() == {"ebb"}
        assert server.metric(MEMORY) <= 40 * MIB
