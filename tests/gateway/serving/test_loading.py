"""Lazy models, which share memory by turns."""

import contextlib
import shutil
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support.models import random_ids, write_random_model
from tests.support.server import TEXT, Server, wait_until

MIB = 1 << 20
NAMES = ("ebb", "flood", "neap")
# About 48 MiB of weights.
SIZES = {"hidden_size": 768, "intermediate_size": 2048, "num_hidden_layers": 4}
TABLE = """
[[backends]]
model = "{path}"
served_model_name = "{name}"
keep_alive = "{keep}"
skip_tokenizer_init = true
kv_cache_memory = "32MiB"
"""
ASKED = {"prompt": random_ids(20), "max_tokens": 4, "logprobs": 1}
ENDLESS = {"prompt": [5], "max_tokens": 4000, "n": 16, "stream": True, "ignore_eos": True}


@pytest.fixture(scope="module")
def crowded(tmp_path_factory):
    """There is room for one model at a time."""
    folder = tmp_path_factory.mktemp("crowded")
    write_random_model(folder / "model", "llama", max_position_embeddings=8192, **SIZES)
    tables = [TABLE.format(path=folder / "model", name=name, keep="1h") for name in NAMES]
    tables += [TABLE.format(path=folder / "model", name="brief", keep="200ms")]
    tables += [TABLE.format(path=folder / "late", name="late", keep="1h")]
    (config := folder / "c.toml").write_text("[limits]\nunload_seconds = 2\n" + "".join(tables))
    with Server("--config", config, "--memory-limit", "120MiB") as running:
        running.folder, running.first_log = folder, running.log
        yield running


def loaded(server):
    return {each["name"] for each in server.http.get("/api/ps").json()["models"]}


def resident(server):
    return psutil.Process(server.process.pid).memory_info().rss


@pytest.mark.slow
@pytest.mark.parametrize("rounds", [2, 20])
def test_models_that_do_not_fit_together_answer_in_turn_with_flat_memory(crowded, rounds):
    expected, sizes = crowded.asking("ebb").complete(**ASKED), []
    before = crowded.metric("vllm:generation_tokens_total")
    for name in NAMES * rounds:
        assert crowded.asking(name).complete(**ASKED) == expected
        assert loaded(crowded) == {name}
        sizes.append(resident(crowded))
    assert 80 * MIB < crowded.metric("tidemill_model_memory_bytes") <= 120 * MIB
    assert max(sizes) - max(sizes[:3]) < 16 * MIB
    assert crowded.metric("vllm:generation_tokens_total") - before == 4 * 3 * rounds


def test_requests_for_all_of_them_at_once_are_all_answered(crowded):
    with ThreadPoolExecutor(9) as pool:
        first, *rest = pool.map(lambda name: crowded.asking(name).complete(**ASKED), NAMES * 3)
    assert rest == [first] * 8


def test_an_idle_model_gives_its_memory_back(crowded):
    crowded.asking("ebb").complete(**ASKED)
    with_one = resident(crowded)
    crowded.asking("brief").complete(**ASKED)
    wait_until(lambda: crowded.metric("tidemill_model_memory_bytes") == 0)
    assert loaded(crowded) == set()
    wait_until(lambda: resident(crowded) < with_one - 40 * MIB)


def test_a_model_in_use_stays(crowded):
    with crowded.asking("brief").open_socket(TEXT, **ENDLESS):
        wait_until(lambda: loaded(crowded) == {"brief"})
        refusal = crowded.asking("ebb").refusal(TEXT, 503, **ASKED)
        assert "needs the memory of brief" in refusal["message"]
        assert crowded.metric("vllm:num_requests_running", model_name="brief") > 0
    crowded.asking("ebb").complete(**ASKED)


def test_a_missing_path_is_reported_at_the_start_and_tried_again(crowded):
    assert "Cannot load late: the model" in crowded.first_log
    assert "does not exist" in crowded.asking("late").refusal(TEXT, 503, **ASKED)["message"]
    shutil.copytree(crowded.folder / "model", crowded.folder / "late")
    assert crowded.asking("late").complete(**ASKED) == crowded.asking("ebb").complete(**ASKED)


@pytest.fixture(scope="module")
def patient(crowded):
    """As `crowded`, but a load waits long for its room. `rewrite` changes each model's table."""
    config = crowded.folder / "patient.toml"

    def rewrite(more="", names=NAMES):
        tables = (TABLE.format(path=crowded.folder / "model", name=n, keep="1h") for n in names)
        config.write_text("".join(table + more for table in tables))

    rewrite()
    with Server("--config", config, "--memory-limit", "120MiB") as running:
        running.rewrite = rewrite
        yield running


@contextlib.contextmanager
def contention(server, pool):
    """While "ebb" is busy, a load of "flood" waits for it, and so a new request to "ebb" waits."""
    with server.asking("ebb").open_socket(TEXT, **ENDLESS):
        wait_until(lambda: server.metric("vllm:num_requests_running", model_name="ebb"))
        start = len(server.log)
        with server.asking("flood").open_socket(TEXT, **ASKED) as for_flood:
            wait_until(lambda: "Unloading ebb once it is idle" in server.log[start:])
            for_ebb = pool.submit(server.asking("ebb").complete, **ASKED)
            wait_until(lambda: server.metric("tidemill_requests_awaiting_load") == 2)
            yield for_flood, for_ebb


def test_a_load_that_no_one_waits_for_holds_up_no_one(patient):
    expected = patient.asking("ebb").complete(**ASKED)
    with ThreadPoolExecutor(1) as pool, contention(patient, pool) as (for_flood, for_ebb):
        assert patient.metric("vllm:num_requests_running", model_name="flood") == 0
        for_flood.close()
        assert for_ebb.result(60) == expected
        assert loaded(patient) == {"ebb"}
        assert patient.metric("vllm:num_requests_running", model_name="ebb") > 0
    assert patient.asking("flood").complete(**ASKED) == expected


@pytest.mark.parametrize(
    "change",
    [{"more": "max_tokens_cap = 4000\n"}, {"more": "max_num_seqs = 64\n"}, {"names": ["neap"]}],
    ids=["settings", "engine", "removed"],
)
def test_requests_that_wait_for_a_load_outlast_a_reload(patient, change):
    patient.rewrite()
    patient.reload()
    expected = patient.asking("ebb").complete(**ASKED)
    with ThreadPoolExecutor(2) as pool:
        with contention(patient, pool) as (_, for_ebb):
            for_flood = pool.submit(patient.asking("flood").complete, **ASKED)
            wait_until(lambda: patient.metric("tidemill_requests_awaiting_load") == 3)
            patient.rewrite(**change)
            assert "Reloaded" in patient.reload()
        assert [for_ebb.result(), for_flood.result()] == [expected, expected]
    if "names" in change:
        wait_until(lambda: patient.metric("tidemill_model_memory_bytes") == 0)
