import json
import socket

import pytest

from gateway.server.origins import origin_pattern
from tests.support.models import random_ids
from tests.support.server import TEXT, Server, wait_until

CONFIG = """
[server]
log_format = "json"
open_metrics = true
allowed_origins = ["https://app.example"]

[[keys]]
name = "narrow"
key = "secret-narrow"
max_concurrency = 1

[[keys]]
name = "frugal"
key = "secret-frugal"
tokens_per_minute = 100
"""


def bearer(name):
    return {"Authorization": f"Bearer secret-{name}"}


@pytest.fixture(scope="module")
def locked(tiny_chat, tmp_path_factory):
    (config := tmp_path_factory.mktemp("locked") / "c.toml").write_text(CONFIG)
    with Server(
        tiny_chat, "--config", config, "--api-key", "secret-a", "--api-key", "secret-b"
    ) as running:
        yield running


def test_only_health_the_page_and_opened_metrics_need_no_key(locked):
    assert {locked.status(path) for path in ("/health", "/health/live", "/metrics", "/")} == {200}
    closed = (
        "/v1/models",
        "/v1/runtime",
        "/tokenizer_info",
        "/v1/streams/a",
        "/openapi.json",
        "/x",
    )
    assert {locked.status(path) for path in closed} == {401}
    for headers in ({}, bearer("wrong"), bearer("a") | {"Authorization": "Basic secret-a"}):
        assert locked.refusal(TEXT, 401, headers, prompt="a")["code"] == "invalid_api_key"
    assert locked.post(
        TEXT, {"Authorization": "bearer secret-a", "Host": "far.example"}, prompt="a"
    )


def test_the_key_is_checked_before_the_body_is_read(locked):
    with socket.create_connection(("127.0.0.1", locked.port), timeout=30) as connection:
        connection.sendall(
            b"POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Length: 99\r\n\r\n"
        )
        assert connection.recv(12) == b"HTTP/1.1 401"


def test_a_concurrency_limit_binds_only_its_key(locked):
    body = {"prompt": "a", "max_tokens": 32000, "ignore_eos": True, "stream": True}
    with locked.http.stream("POST", TEXT, json=body, headers=bearer("narrow")):
        assert "1 concurrent" in locked.refusal(TEXT, 429, bearer("narrow"), prompt="a")["message"]
        assert locked.post(TEXT, bearer("a"), prompt="a")
    wait_until(lambda: locked.send(TEXT, bearer("narrow"), prompt="a").status_code == 200)


def test_a_token_limit_says_when_to_return(locked):
    locked.post(TEXT, bearer("frugal"), prompt=random_ids(100), max_tokens=100, ignore_eos=True)
    response = locked.send(TEXT, bearer("frugal"), prompt="a")
    assert response.status_code == 429
    assert 30 < int(response.headers["retry-after"]) <= 61


def test_keys_share_neither_cached_prefixes_nor_streams(locked):
    replies = [locked.post(TEXT, bearer(name), prompt=random_ids(40, seed=3)) for name in "aba"]
    assert [r["usage"]["prompt_tokens_details"]["cached_tokens"] for r in replies] == [0, 0, 32]
    locked.stream(TEXT, bearer("a"), prompt="a", session_id="mine")
    for method, path in (("GET", "/v1/streams/mine"), ("POST", "/v1/cancel/mine")):
        statuses = [
            locked.http.request(method, path, headers=bearer(name)).status_code for name in "ab"
        ]
        assert statuses == [200, 404]


def test_one_json_line_a_request_without_prompt_or_key(locked):
    response = locked.send(
        TEXT, bearer("a") | {"X-Request-Id": "trace-1"}, prompt="telltale", max_tokens=2
    )
    assert response.headers["x-request-id"] == "trace-1"
    [line] = wait_until(lambda: [line for line in locked.log.splitlines() if "trace-1" in line])
    expected = {"status": 200, "key": "key-3", "route": TEXT, "completion_tokens": 2}
    assert expected.items() <= json.loads(line).items()
    assert "telltale" not in locked.log
    assert "secret-" not in locked.log


def test_cors_allows_only_the_configured_origin(locked, server):
    def allowed(target, origin):
        headers = {"Origin": origin, "Access-Control-Request-Method": "POST"}
        return target.http.options(TEXT, headers=headers).headers.get("access-control-allow-origin")

    assert allowed(locked, "https://app.example") == "https://app.example"
    assert (
        allowed(locked, "https://other.example") is allowed(server, "https://app.example") is None
    )


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "LocalHost:1"}, 200),
        ({"Host": "[::1]:8000"}, 200),
        ({"Host": "localhost:1", "Origin": "http://localhost:1"}, 200),
        ({"Host": "host.docker.internal:8000"}, 200),
        ({"Host": "host.docker.internal.example"}, 403),
        ({"Host": "rebound.example"}, 403),
        ({"Host": "127.0.0.1.example"}, 403),
    ],
)
def test_without_a_key_other_sites_are_kept_out(server, headers, status):
    assert server.http.get("/v1/models", headers=headers).status_code == status


@pytest.mark.parametrize(
    ("origin", "is_allowed"),
    [
        ("chrome-extension://abc", True),
        ("https://a.example.org", True),
        ("http://[::1]:80", True),
        ("https://a.example.org.other.test", False),
        ("https://aexample.org", False),
        ("", False),
    ],
)
def test_allowed_origins_take_the_value_of_ollama_origins(origin, is_allowed):
    pattern = origin_pattern(["chrome-extension://*, https://*.example.org", "http://[::1]:80"])
    assert bool(pattern.fullmatch(origin)) == is_allowed


def preflight(server, origin):
    asked = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "x-app"}
    return server.http.options(TEXT, headers={"Origin": origin} | asked)


@pytest.mark.parametrize(
    "origin",
    [
        "http://localhost:3000",
        "https://127.0.0.1",
        "http://[::1]:5173",
        "http://tauri.localhost",
        "app://obsidian.md",
        "tauri://localhost",
        "vscode-webview://1a2b3c",
        "file://",
    ],
)
def test_without_a_key_local_apps_are_let_in(server, locked, origin):
    for response in (
        preflight(server, origin),
        server.send(TEXT, {"Origin": origin}, prompt="a", max_tokens=1),
    ):
        assert response.status_code == 200
        assert response.headers["access-control-allow-origin"] == origin
    assert "access-control-allow-origin" not in preflight(locked, origin).headers


@pytest.mark.parametrize(
    "origin",
    [
        "null",
        "app",
        "https://other.example",
        "http://localhost.example",
        "http://127.0.0.1.example:3000",
        "http://192.168.1.5:3000",
        "http://[::1",
        "ipfs://localhost",
        "chrome-extension://abcdef",
    ],
)
def test_without_a_key_other_origins_are_kept_out(server, origin):
    for response in (preflight(server, origin), server.send(TEXT, {"Origin": origin}, prompt="a")):
        assert response.status_code == 403
        assert "access-control-allow-origin" not in response.headers
