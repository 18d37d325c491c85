import contextlib
import itertools
import json
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest

from tests.support.batches import echoes, ended, row, submit, texts, upload
from tests.support.server import STORY, TEXT, free_port, sse_data, wait_until
from tests.support.stack import name_server, nginx, nginx_for_compose

pytestmark = pytest.mark.deploy

REPLICA = "x-tidemill-backend"
SEEDED = {"prompt": STORY, "max_tokens": 24, "seed": 7, "temperature": 0.9, "logprobs": 3}


@pytest.fixture(scope="module")
def proxy(replicas, tmp_path_factory):
    with nginx(tmp_path_factory.mktemp("nginx"), replicas.ports) as http:
        yield http


@contextlib.contextmanager
def slow_stream(proxy, words=999, **body):
    """The replica's name, the first event, and the lines to come."""
    body |= {"model": "polly", "prompt": "a " * words, "stream": True}
    with proxy.stream("POST", TEXT, json=body) as response:
        lines = response.raise_for_status().iter_lines()
        first = next(line for line in lines if line.startswith("data: "))
        yield response.headers[REPLICA], json.loads(first[6:]), lines


@contextlib.contextmanager
def load(proxy, streams=True):
    """Eight clients. Any failure or wrong answer fails the test."""
    expected = proxy.post(TEXT, json=SEEDED).json()["choices"][0]["text"]
    served, stop = [], threading.Event()

    def client(number):
        for turn in itertools.takewhile(lambda _: not stop.wait(0.05), itertools.count()):
            stream = streams and number % 2 == 0
            headers = {"X-Session-Id": f"{id(served)}-{number}-{turn}"} if number < 3 else {}
            response = proxy.post(TEXT, json=SEEDED | {"stream": stream}, headers=headers)
            assert response.status_code == 200, response.text
            replies = sse_data(response.text) if stream else [response.json()]
            assert "".join(reply["choices"][0]["text"] for reply in replies) == expected
            served.append(response.headers[REPLICA])

    def wait_for(name):
        start = len(served)
        wait_until(lambda: served[start:].count(name) >= 20 or any(c.done() for c in clients))

    with ThreadPoolExecutor(8) as pool:
        clients = [pool.submit(client, number) for number in range(8)]
        try:
            yield wait_for
        finally:
            stop.set()
    for each in clients:
        each.result()
    print(f"\n{len(served)} requests, none lost: {dict(Counter(served))}")


def test_either_replica_gives_the_same_bits(proxy):
    responses = [proxy.post(TEXT, json=SEEDED) for _ in range(6)]
    assert {response.headers[REPLICA] for response in responses} == {"left", "right"}
    replies = [response.json() for response in responses]
    assert len({json.dumps([r["choices"], r["system_fingerprint"]]) for r in replies}) == 1


def test_events_are_not_held_back_and_a_disconnect_reaches_the_replica(proxy, replicas):
    # The whole of this stream would fit in one of nginx's buffers.
    with slow_stream(proxy, words=12) as (name, *_):
        assert replicas[name].metric("vllm:num_requests_running") == 1
    with slow_stream(proxy) as (name, *_):
        pass
    replicas[name].wait_until_idle()


def test_a_session_keeps_to_its_replica(proxy):
    homes = set()
    for number in range(24):
        body, headers = SEEDED | {"stream": True}, {"X-Session-Id": f"kept-{number}"}
        first = proxy.post(TEXT, json=body, headers=headers)
        again = proxy.post(TEXT, json=body, headers=headers | {"Last-Event-ID": "0"})
        by_path = proxy.get(f"/v1/streams/kept-{number}?last_event_id=0")
        assert sse_data(again.text) == sse_data(by_path.text) == sse_data(first.text)[1:]
        homes.add(first.headers[REPLICA])
    assert homes == {"left", "right"}


def test_ids_that_cannot_be_hashed_still_find_their_replica(proxy):
    for number, named in itertools.product(range(6), (True, False)):
        fields = {"session_id": f"in-body-{number}"} if named else {}
        with slow_stream(proxy, **fields) as (_, first, lines):
            name = fields.get("session_id", first["id"])
            assert proxy.post(f"/v1/cancel/{name}").json()["cancelled"]
            assert sse_data("\n".join(lines))[-1]["error"]["code"] == "cancelled"
        assert not named or sse_data(proxy.get(f"/v1/streams/{name}").text)[0] == first
    assert proxy.get("/v1/streams/nowhere").json()["error"]["code"] == "stream_not_found"


def test_the_replicas_see_the_clients_host(proxy):
    assert proxy.get("/v1/models", headers={"Host": "llm.example.com"}).status_code == 200
    assert proxy.get("/v1/models", headers={"Host": "other.example.com"}).status_code == 403
    own_page = {"Origin": str(proxy.base_url).rstrip("/")}
    assert proxy.post(TEXT, json=SEEDED, headers=own_page).status_code == 200


def test_the_proxys_own_errors_have_openais_shape(proxy, tmp_path):
    assert proxy.post(TEXT, content=json.dumps(SEEDED) + " " * (8 << 20)).status_code == 200
    with nginx(tmp_path, [free_port(), free_port()]) as alone:
        responses = {
            404: proxy.get("/metrics"),
            413: proxy.post(TEXT, content=b" " * (33 << 20)),
            503: alone.post(TEXT, json=SEEDED),
        }
    for status, response in responses.items():
        assert response.status_code == status
        assert response.json()["error"].keys() == {"message", "type", "param", "code"}


def test_restarting_each_replica_in_turn_loses_no_request(proxy, replicas):
    with load(proxy) as wait_for:
        for name in replicas:
            wait_for(name)
            for _ in range(50):
                with slow_stream(proxy, words=12) as (home, _, lines):
                    if home == name:
                        replicas[name].process.terminate()
                        last = sse_data("\n".join(lines))[-1]
                        assert last["choices"][0]["finish_reason"] == "stop"
                        break
            assert replicas[name].process.wait(40) == 0
            replicas.start(name)
        wait_for(name)


def test_after_kill_9_only_that_replicas_open_streams_fail(proxy, replicas):
    with contextlib.ExitStack() as stack:
        streams = [stack.enter_context(slow_stream(proxy)) for _ in range(6)]
        assert {name for name, *_ in streams} == {"left", "right"}
        with load(proxy, streams=False) as wait_for:
            wait_for("left")
            replicas["left"].process.kill()
            wait_for("right")
        for name, first, lines in streams:
            if name == "left":
                with pytest.raises(httpx.RemoteProtocolError, match="incomplete chunked read"):
                    list(lines)
            else:
                assert proxy.post(f"/v1/cancel/{first['id']}").json()["cancelled"]
                assert sse_data("\n".join(lines))[-1]["error"]["code"] == "cancelled"
    replicas.start("left")


def test_the_files_for_compose_follow_a_container_to_its_new_address(tmp_path, replicas):
    # A replica listens on 127.0.0.1 alone, so nothing answers at the old address.
    addresses = dict.fromkeys(("router-1", "router-2"), "127.0.0.2")
    with (
        name_server(addresses) as resolver,
        nginx_for_compose(tmp_path, replicas.ports[0], resolver) as proxy,
    ):
        assert proxy.post(TEXT, json=SEEDED).json()["error"]["code"] == "no_replica"
        addresses["router-2"] = "127.0.0.1"
        wait_until(lambda: proxy.post(TEXT, json=SEEDED).status_code == 200)


def test_a_stored_response_is_found_on_whichever_replica_has_it(proxy):
    name, served = None, set()
    for _ in range(6):
        body = {"model": "polly", "input": "tide", "previous_response_id": name}
        response = proxy.post("/v1/responses", json=body).raise_for_status()
        name = response.json()["id"]
        served.add(response.headers[REPLICA])
        assert proxy.get(f"/v1/responses/{name}").json() == response.json()
    assert len(served) == 1


def test_a_keys_batches_keep_to_one_replica_and_are_found_on_any(proxy, replicas):
    rows = [row(0, model="polly")]
    with openai.OpenAI(base_url=f"{proxy.base_url}/v1", api_key="a", max_retries=0) as client:
        large = upload(client, bytes(33 << 20))
        batches = [submit(client, rows) for _ in range(4)]
        assert [batch.id for batch in client.batches.list()] == [each.id for each in batches[::-1]]
        assert client.files.delete(large.id).deleted
        for replica in replicas.values():
            batch = ended(client, submit(replica.client, rows))
            assert texts(client, batch) == echoes(rows)
