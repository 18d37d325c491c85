import ipaddress
import json

import psutil
import pytest

from tests.support.faults import write_wordy_model
from tests.support.server import TEXT, Server, wait_until


@pytest.fixture(scope="module")
def wordy(tmp_path_factory):
    return write_wordy_model(tmp_path_factory.mktemp("wordy"), max_position_embeddings=32768)


@pytest.fixture
def parallel(wordy):
    with Server(wordy, "--device", "cpu", "--tensor-parallel-size", 2) as server:
        [state] = server.http.get("/v1/runtime").json()["backends"]
        assert state["tensor_parallel_size"] == 2
        yield server, [psutil.Process(pid) for pid in state["rank_pids"]]


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.slow
def test_a_dead_rank_fails_health_and_the_open_requests(parallel):
    server, ranks = parallel
    body = {"prompt": [5], "max_tokens": 30000, "stream": True}
    with server.http.stream("POST", TEXT, json=body) as response:
        lines = (line[6:] for line in response.iter_lines() if line.startswith("data: {"))
        next(lines)
        ranks[1].kill()
        *_, last = lines
    assert "rank 1 has ended by signal 9" in json.loads(last)["error"]["message"]
    health = server.http.get("/health")
    assert (health.status_code, "rank 1 has ended" in health.text) == (503, True)
    assert "rank 1" in server.refusal(TEXT, 503, prompt=[5])["message"]
    wait_until(lambda: has_ended(ranks[0]))


@pytest.mark.slow
def test_ranks_listen_on_loopback_and_do_not_outlive_a_killed_server(parallel):
    server, ranks = parallel
    assert len(server.complete([5], max_tokens=4)["text"].split()) == 4
    sockets = [each for rank in ranks for each in rank.net_connections()]
    assert {ipaddress.ip_address(each.laddr.ip).is_loopback for each in sockets} == {True}
    server.process.kill()
    wait_until(lambda: all(map(has_ended, ranks)))
