import json
import resource
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

import pytest

from backends.contract.errors import StartupError
from gateway.streams.store import StreamStore
from tests.support.plugin import install_parrot
from tests.support.server import ASK, CHAT, TEXT, Server, sse_data, wait_until

ENDLESS = {"prompt": "a", "max_tokens": 32000, "ignore_eos": True, "stream": True}


def read(server, method, path, count=None, last=None, **body):
    """(id, data) pairs; hangs up after `count` of them."""
    events, name = [], None
    headers = {"Last-Event-ID": last} if last else {}
    with server.http.stream(method, path, json=body or None, headers=headers) as response:
        assert response.status_code == 200, response.read()
        for line in response.iter_lines():
            if line.startswith("id: "):
                name = line[4:]
            elif line.startswith("data: "):
                events.append((name, line[6:]))
                name = None
                if len(events) == count:
                    break
    return events


def comparable(events):
    """Without what differs between two runs of one request, in the same hour."""
    *chunks, last = (data for _, data in events)
    chunks = [json.loads(chunk) | {"id": 0, "created": 0, "timings": 0} for chunk in chunks]
    for chunk in chunks:
        chunk.get("usage", {}).pop("prompt_tokens_details", None)
        if date := chunk.get("receipt", {}).get("date"):
            chunk["receipt"]["date"] = date.partition(":")[0]
    return [int(name.partition(":")[2]) for name, _ in events], chunks, last


def test_a_stream_cut_at_any_event_resumes_without_gap_or_repeat(quick):
    options = {"include_usage": True, "continuous_usage_stats": True}
    body = {
        "messages": ASK,
        "max_tokens": 5,
        "n": 2,
        "seed": 1,
        "stream": True,
        "stream_options": options,
    }
    whole = read(quick, "POST", CHAT, session_id="whole", **body)
    assert [name for name, _ in whole] == [f"whole:{index}" for index in range(14)]
    before = quick.metric("vllm:generation_tokens_total")
    for cut in range(1, len(whole) + 1):
        body["session_id"] = name = f"cut-{cut}"
        first = read(quick, "POST", CHAT, cut, **body)
        rest = [
            lambda last, name=name: read(quick, "GET", f"/v1/streams/{name}", last=last),
            lambda last: read(quick, "POST", CHAT, last=last, **body),
            lambda last: read(quick, "POST", f"{CHAT}?last_event_id={last}", **body),
        ][cut % 3](first[-1][0])
        assert comparable(first + rest) == comparable(whole)
    assert quick.metric("vllm:generation_tokens_total") - before == 10 * len(whole)


def test_other_streams_have_no_ids(quick):
    assert {name for name, _ in read(quick, "POST", TEXT, prompt="a", stream=True)} == {None}


def test_misuse_is_named(quick):
    body = {"prompt": "a", "max_tokens": 1, "stream": True}
    assert quick.refusal(TEXT, session_id="taken", **body | {"prompt": [-1]})["param"] == "prompt"
    quick.send(TEXT, {"X-Session-Id": "taken"}, **body)
    conflict = quick.refusal(TEXT, 409, {"Last-Event-ID": "0"}, session_id="taken", **body, seed=1)
    assert conflict["code"] == "session_conflict"
    for last in ("other:0", "taken:99", "soon"):
        quick.refusal(TEXT, 400, {"Last-Event-ID": last}, session_id="taken", **body)
    quick.refusal(TEXT, 404, {"Last-Event-ID": "lost:3"}, session_id="lost", **body)
    assert quick.http.get("/v1/streams/lost").status_code == 404
    assert quick.http.post("/v1/cancel/lost").status_code == 404


def test_an_id_means_its_newest_stream(quick):
    body = {"max_tokens": 3, "stream": True, "session_id": "talk"}
    first = read(quick, "POST", TEXT, prompt="a", **body)
    assert read(quick, "POST", TEXT, prompt="a", **body) == first
    second = read(quick, "POST", CHAT, messages=ASK, **body)
    assert json.loads(second[0][1])["object"] == "chat.completion.chunk"
    assert read(quick, "GET", "/v1/streams/talk") == second


@pytest.mark.parametrize(
    "value", ["ses.1:a@b", "a/b", "two words", "é", pytest.param("x" * 5000, id="long")]
)
def test_any_header_names_a_stream(quick, value):
    response = quick.send(TEXT, {"X-Session-Id": value.encode()}, prompt="a", stream=True)
    name = response.text.split("\n")[0].removeprefix("id: ").removesuffix(":0")
    assert len(name) <= 128
    for spelling in {name} if "/" in value else {name, value}:
        rest = read(quick, "GET", f"/v1/streams/{quote(spelling)}", last=f"{name}:0")
        assert [json.loads(data) for _, data in rest[:-1]] == sse_data(response.text)[1:]


def test_the_header_may_be_empty_or_differ_from_the_field(quick):
    assert quick.stream(TEXT, {"X-Session-Id": ""}, prompt="a", max_tokens=1)
    quick.stream(TEXT, {"X-Session-Id": "header"}, prompt="a", max_tokens=1, session_id="field")
    assert [quick.status(f"/v1/streams/{name}") for name in ("field", "header")] == [200, 404]


@pytest.fixture(scope="module")
def patient(tiny_chat, tmp_path_factory):
    """Never stops a stream for being unread. Its key may run two requests at once."""
    folder = tmp_path_factory.mktemp("patient")
    (folder / "c.toml").write_text('[[keys]]\nkey = "k"\nmax_concurrency = 2')
    flags = "--config", folder / "c.toml", "--session-db", folder / "s.db"
    with Server(tiny_chat, *flags, "--session-idle-seconds", 9999) as running:
        running.http.headers["authorization"] = "Bearer k"
        yield running
        assert running.metric("tidemill_stream_persistence") == 1


def endless(server, name, **fields):
    return server.http.stream("POST", TEXT, json=ENDLESS | fields, headers={"X-Session-Id": name})


def test_streams_of_one_id_run_side_by_side(patient):
    def ask(seed):
        body = {"prompt": "a", "max_tokens": 200, "ignore_eos": True, "seed": seed}
        chunks = patient.stream(TEXT, {"X-Session-Id": "pair"}, **body)
        text = "".join(chunk["choices"][0]["text"] for chunk in chunks)
        return text == patient.post(TEXT, **body)["choices"][0]["text"]

    with ThreadPoolExecutor(2) as pool:
        assert all(pool.map(ask, range(6)))
    assert patient.metric("tidemill_streams") == 1


def test_an_older_stream_runs_until_its_reader_leaves(patient):
    with endless(patient, "older") as response:
        lines = response.iter_lines()
        next(lines)
        newer = patient.stream(TEXT, {"X-Session-Id": "older"}, prompt="b", max_tokens=2)
        assert patient.metric("vllm:num_requests_running") == 1
    patient.wait_until_idle()
    assert sse_data(patient.http.get("/v1/streams/older").text) == newer


def test_an_abandoned_stream_gives_its_place_to_the_next_of_its_id(patient):
    def requests_ended():
        return patient.log.count("abandoning")

    with endless(patient, "neighbour"):
        body = ENDLESS | {"session_id": "left"}
        with patient.http.stream("POST", TEXT, json=body, headers={"X-Request-Id": "abandoning"}):
            pass
        wait_until(requests_ended)
        assert patient.stream(TEXT, prompt="b", max_tokens=2, session_id="left")
        assert patient.metric("vllm:num_requests_running") == 1
        patient.post("/v1/cancel/neighbour")
    patient.wait_until_idle()


def test_a_cancel_ends_all_streams_of_the_id_and_a_retry_starts_afresh(patient):
    with endless(patient, "both", seed=1) as first, endless(patient, "both", seed=2) as second:
        patient.post("/v1/cancel/both")
        for response in (first, second):
            assert sse_data(response.read().decode())[-1]["error"]["code"] == "cancelled"
    with endless(patient, "both", seed=2):
        assert patient.post("/v1/cancel/both")["cancelled"]
    patient.wait_until_idle()


@pytest.fixture(scope="module")
def hasty(tiny_chat):
    flags = "--session-idle-seconds", 0.5, "--session-keep-seconds", 3
    with Server(tiny_chat, *flags, "--session-total-bytes", 20_000_000) as running:
        yield running


def test_cancelling_by_session_or_completion_id(hasty):
    for fields in ({"session_id": "doomed"}, {}):
        with hasty.http.stream("POST", TEXT, json=ENDLESS | fields) as response:
            lines = response.iter_lines()
            first = json.loads(next(line for line in lines if line.startswith("data"))[6:])
            assert hasty.post(f"/v1/cancel/{fields.get('session_id', first['id'])}")["cancelled"]
            assert sse_data("\n".join(lines))[-1]["error"]["code"] == "cancelled"
        hasty.wait_until_idle()


def test_an_unread_stream_stops_and_later_expires(hasty):
    read(hasty, "POST", TEXT, 1, session_id="unread", **ENDLESS)
    hasty.wait_until_idle()
    *_, (_, error), _ = read(hasty, "GET", "/v1/streams/unread")
    assert json.loads(error)["error"]["code"] == "abandoned"
    wait_until(lambda: hasty.metric("tidemill_stream_bytes") == 0)
    assert hasty.status("/v1/streams/unread") == 404


def test_the_oldest_finished_stream_makes_room(hasty):
    for index in range(6):
        read(
            hasty,
            "POST",
            TEXT,
            prompt="a",
            stream=True,
            session_id=f"big{index}",
            user="x" * 4_000_000,
        )
    assert hasty.metric("tidemill_stream_bytes") <= 20_000_000
    assert [hasty.status(f"/v1/streams/big{index}") for index in (0, 5)] == [404, 200]


CONFIG = """
[[backends]]
model = "{model}"
chat_template = "{template}"
{more}
[[backends]]
kind = "parrot"
served_model_name = "polly"
pause = 0.2
"""


@pytest.mark.slow
def test_streams_continue_after_kill_9(tiny_chat, tmp_path):
    def start(zone, more=""):
        """Another time zone stands in for another day."""
        template = "It is {{ strftime_now('%H') }}. {{ messages[-1].content }}"
        (tmp_path / "chat.jinja").write_text(template)
        config = CONFIG.format(model=tiny_chat, template=tmp_path / "chat.jinja", more=more)
        (tmp_path / "c.toml").write_text(config)
        flags = "--config", tmp_path / "c.toml", "--session-db", tmp_path / "s.db"
        return Server(*flags, env=plugin | {"TZ": zone})

    plugin = install_parrot(tmp_path)
    long = {
        "messages": ASK,
        "max_tokens": 4000,
        "ignore_eos": True,
        "stream": True,
        "logprobs": True,
    }
    with start("UTC0") as server:
        whole = read(server, "POST", CHAT, session_id="whole", seed=5, **long)
        parrot = read(
            server,
            "POST",
            TEXT,
            2,
            session_id="polly",
            model="polly",
            prompt="a " * 99,
            stream=True,
        )
        unseeded = read(server, "POST", CHAT, 200, session_id="unseeded", **long)
        seeded = read(server, "POST", CHAT, 200, session_id="seeded", seed=5, **long)
        server.process.kill()
    with start("UTC0", 'dtype = "float32"') as server:
        *stored, (_, error), _ = read(server, "GET", "/v1/streams/seeded")
        assert json.loads(error)["error"]["code"] == "not_resumable"
        assert stored == (seeded + stored[200:])[: len(stored)]
    with start("FAR-9", 'instruction_set = "portable"') as server:
        rest = read(server, "POST", CHAT, last=seeded[-1][0], session_id="seeded", seed=5, **long)
        assert comparable(seeded + rest) == comparable(whole)
        assert server.metric("vllm:generation_tokens_total") < 4000 - 50
        again = read(server, "GET", "/v1/streams/unseeded")
        assert (again[:200], len(again)) == (unseeded, len(whole))
        assert read(server, "GET", "/v1/streams/whole") == whole
        *stored, (_, error), _ = read(server, "GET", "/v1/streams/polly")
        assert stored[:1] == parrot[:1]
        assert "not exact" in error


@pytest.mark.slow
def test_a_stream_that_a_shutdown_cut_short_continues(tiny_chat, tmp_path):
    flags = "--session-db", tmp_path / "s.db", "--drain-seconds", 0
    body = ENDLESS | {"session_id": "s", "max_tokens": 5000}
    with Server(tiny_chat, *flags) as server:
        read(server, "POST", TEXT, 1, **body)
        with server.http.stream("GET", "/v1/streams/s") as response:
            server.process.terminate()
            *before, last = sse_data(response.read().decode())
        assert (last["error"]["code"], server.process.wait(30)) == ("shutting_down", 0)
    with Server(tiny_chat, *flags, wait=False) as server:
        wait_until(lambda: server.status("/health/live") == 200)
        while (response := server.http.get("/v1/streams/s")).status_code == 503:
            wait_until(lambda: server.status("/health") == 200)
        whole = sse_data(response.text)
        assert server.metric("vllm:generation_tokens_total") <= 5001 - len(before)
    assert whole[: len(before)] == before
    assert whole[-1]["choices"][0]["finish_reason"] == "length"


@pytest.mark.slow
def test_a_stream_of_the_first_arithmetic_is_replayed_and_not_continued(
    tiny_chat, tiny_server, tmp_path
):
    body = {"prompt": "a", "max_tokens": 9, "stream": True}
    whole = tiny_server("plain").stream(TEXT, prompt="a", max_tokens=9, seed=7)
    stored = VERSION_1.replace("7b7d", json.dumps(body).encode().hex())
    stored = stored.replace("x'61'", f"x'{f'data: {json.dumps(whole[0])}'.encode().hex()}0a0a'")
    stored = stored.replace("'f'", "'tidemill-0.1.0-cpu-avx-vnni-bf16-tp1'").replace("5.0", "9e9")
    with Server(tiny_chat, "--session-db", database(tmp_path / "s.db", stored)) as server:
        resumed = sse_data(server.http.get("/v1/streams/s").text)
    first, last = resumed
    assert (first, last["error"]["code"]) == (whole[0], "not_resumable")


@pytest.mark.slow
def test_a_full_disk_turns_persistence_off_and_serving_goes_on(tiny_chat, tmp_path):
    with Server(tiny_chat, "--session-db", tmp_path / "s.db") as server:
        assert server.http.get("/health").json()["persistence"] == "on"
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (100_000, 100_000))
        for name in ("first", "second"):
            events = read(server, "POST", TEXT, session_id=name, **ENDLESS | {"max_tokens": 900})
            assert json.loads(events[-2][1])["choices"][0]["finish_reason"] == "length"
        wait_until(lambda: server.metric("tidemill_stream_persistence") == 0)
        health = server.http.get("/health")
        assert (health.status_code, health.json()["persistence"][:4]) == (200, "off:")
        assert "no longer stored" in server.log


VERSION_1 = """
PRAGMA application_id = 1953064045; PRAGMA user_version = 1;
CREATE TABLE streams (owner, id, finished, updated_at, route, body, seed, reply_id, created,
    prompt_ids, fingerprint, PRIMARY KEY (owner, id));
CREATE TABLE events (owner, id, number, data);
INSERT INTO streams VALUES ('', 's', 0, 5.0, '/v1/completions', x'7b7d', 7, 'cmpl-1', 4,
    '[1, 2]', 'f');
INSERT INTO events VALUES ('', 's', 0, x'61');
"""


def database(path, script):
    connection = sqlite3.connect(path)
    connection.executescript(script)
    connection.close()
    return str(path)


def test_a_version_1_store_opens_for_one_server_at_a_time(tmp_path):
    store = StreamStore(path := database(tmp_path / "s.db", VERSION_1))
    [stream] = store.load()
    with pytest.raises(StartupError, match="in use by another server"):
        StreamStore(path)
    store.close()
    [resolution] = stream.origin.resolutions
    assert (stream.id, stream.events) == ("s", [b"a"])
    assert (resolution.seed, resolution.prompt_ids) == (7, [1, 2])


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        (VERSION_1 + "PRAGMA user_version = 4", "version 4"),
        ("CREATE TABLE t (a)", "another program"),
    ],
    ids=["newer", "foreign"],
)
def test_a_store_that_is_not_ours_is_left_alone(tmp_path, script, cause):
    path = database(tmp_path / "s.db", script)
    before = (tmp_path / "s.db").read_bytes()
    with pytest.raises(StartupError, match=cause):
        StreamStore(path)
    assert (tmp_path / "s.db").read_bytes() == before
