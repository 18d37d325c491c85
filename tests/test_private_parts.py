"""The private parts of libraries that we build on. Raise a bound in pyproject.toml only when these
pass, along with the tests of stalled connections and of damaged GGUF files."""

import asyncio
import inspect
import tomllib

import gguf
import pytest
import uvicorn
from packaging.requirements import Requirement
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle
from uvicorn.server import ServerState

from backends.weights.gguf.reader import _Reader
from gateway.config.schema import Limits
from gateway.dialects.openai.dialect import DIALECT
from gateway.server.protocol import guarded_protocol
from gateway.server.serve import _Server


@pytest.mark.parametrize(
    ("ours", "theirs", "overridden"),
    [
        (_Reader, gguf.GGUFReader, ["_get", "_get_field_parts"]),
        (_Server, uvicorn.Server, ["capture_signals", "on_tick"]),
        (
            guarded_protocol(Limits(), DIALECT),
            HttpToolsProtocol,
            [
                "data_received",
                "on_headers_complete",
                "on_body",
                "on_message_complete",
                "send_400_response",
                "pause_writing",
            ],
        ),
    ],
)
def test_what_we_override_is_still_there(ours, theirs, overridden):
    for name in overridden:
        own, base = (inspect.signature(vars(each)[name]).parameters for each in (ours, theirs))
        assert list(own) == list(base), name


async def test_uvicorns_protocol_has_the_state_that_we_read():
    config = uvicorn.Config(lambda *_: None, log_config=None)
    protocol = HttpToolsProtocol(config=config, server_state=ServerState(), app_state={})
    assert protocol.loop is asyncio.get_running_loop()
    assert {"cycle", "transport", "parser", "headers"} <= vars(protocol).keys()
    assert "response_complete" in RequestResponseCycle.__init__.__code__.co_names


@pytest.mark.parametrize("name", ["gguf", "uvicorn"])
def test_the_library_has_an_upper_bound(pytestconfig, name):
    project = tomllib.loads((pytestconfig.rootpath / "pyproject.toml").read_text())["project"]
    [needed] = [each for each in map(Requirement, project["dependencies"]) if each.name == name]
    assert "<" in {each.operator for each in needed.specifier}
