"""Rows are held in the engine by their length, and the engine's gauges tell how many run."""

import pytest

from gateway.serving import right_of_way
from tests.support.batches import answered, echoes, ended, parrot, row, submit, texts
from tests.support.models import QUICK
from tests.support.server import CHAT, TEXT, wait_until

pytestmark = pytest.mark.slow

RUNNING = "vllm:num_requests_running"
WAITING = "vllm:num_requests_waiting"


def gave_way(server):
    return server.metric("tidemill_http_responses_total", route=CHAT, status="499")


def test_all_rows_but_one_give_way_and_end_with_the_same_replies(serve, quick_backend, monkeypatch):
    rows = [row(number, seed=number, max_tokens=2000) for number in range(4)]
    with serve(quick_backend(QUICK, "max_num_seqs = 4")) as server:
        client = server.client
        undisturbed = texts(client, ended(client, submit(client, rows)))
        batch = submit(client, rows)
        wait_until(lambda: server.metric(RUNNING) == 4)
        monkeypatch.setattr(right_of_way, "_QUIET_SECONDS", 1000)
        server.complete(max_tokens=3)
        wait_until(lambda: server.metric(RUNNING) == 1)
        assert gave_way(server) == 3
        running = set()
        while answered(client, batch) < 4:
            running.add(server.metric(RUNNING))
        assert max(running) == 1
        batch = ended(client, batch)
        assert (texts(client, batch), batch.error_file_id) == (undisturbed, None)


def test_rows_fill_the_engine_again_once_the_server_is_quiet(serve, quick_backend, monkeypatch):
    monkeypatch.setattr(right_of_way, "_QUIET_SECONDS", 0.2)
    with serve(quick_backend(QUICK, "max_num_seqs = 4")) as server:
        submit(server.client, [row(number, max_tokens=8000) for number in range(20)])
        wait_until(lambda: server.metric(RUNNING) == 4)
        with server.open_socket(TEXT, prompt="tide", max_tokens=8000):
            wait_until(lambda: server.metric(RUNNING) == 2)
        wait_until(lambda: server.metric(RUNNING) == 4)


def test_rows_with_many_choices_leave_room_in_the_queue(serve, quick_backend):
    rows = [row(number, n=4, max_tokens=8000) for number in range(20)]
    with serve(quick_backend(QUICK, "max_num_seqs = 4\nmax_waiting = 8")) as server:
        submit(server.client, rows)
        wait_until(lambda: server.metric(RUNNING) == 4)
        assert {server.metric(WAITING) for _ in range(20)} == {0}
        assert len(server.post(TEXT, prompt="tide", n=4, max_tokens=3)["choices"]) == 4


def test_a_row_leaves_its_keys_only_place_to_a_live_request(serve):
    rows = [row(0, "tide " * 200), row(1)]
    keys = '[[keys]]\nkey = "none"\nmax_concurrency = 1\n'
    with serve(parrot(0.01) + keys, "open_metrics = true") as server:
        batch = submit(server.client, rows)
        # Each must be served, and one of them soon finds the row in its place.
        live = server.asking("polly", "none")
        wait_until(
            lambda: live.complete("ebb") and 'status="499"' in live.http.get("/metrics").text
        )
        assert texts(server.client, ended(server.client, batch)) == echoes(rows)


def test_a_batch_leaves_its_key_tokens_for_live_requests(serve):
    # Each row costs 100 tokens, and 20 are repaid in a second.
    rows = [row(number, "tide " * 50) for number in range(100)]
    with serve(parrot(0.001) + '[[keys]]\nkey = "none"\ntokens_per_minute = 1200\n') as server:
        batch = submit(server.client, rows)
        wait_until(lambda: answered(server.client, batch) >= 7)
        assert server.asking("polly", "none").complete("ebb")["text"] == "ebb "
        assert answered(server.client, batch) < 20
