"""A refused request must be freed at once: in a cycle it would keep its body, and cost pauses."""

import contextlib
import gc

import httpx
import pytest

from backends.contract.errors import OverloadedError, RequestError, UnavailableError
from gateway.config.loading import load_config
from gateway.server.gateway import Gateway
from tests.support.plugin import install_parrot
from tests.support.server import TEXT

pytestmark = pytest.mark.in_process


@pytest.mark.parametrize("backends", [1, 2])
@pytest.mark.parametrize("refusal", [OverloadedError, UnavailableError, RequestError])
async def test_a_refusal_leaves_no_cycle(tmp_path, monkeypatch, backends, refusal):
    install_parrot(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "c.toml").write_text('[[backends]]\nkind = "parrot"\nmodel = "polly"\n' * backends)
    gateway = Gateway(load_config({"config": str(tmp_path / "c.toml")}, {}))
    await gateway.service.catalog.load()

    def refuse(request):
        raise refusal("a marked refusal")

    for entry in gateway.service.catalog.entries:
        monkeypatch.setattr(entry.backend, "generate", refuse)
    transport = httpx.ASGITransport(gateway.app)
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(gateway.close)
        client = await stack.enter_async_context(httpx.AsyncClient(transport=transport))
        gc.collect()
        gc.disable()
        stack.callback(gc.enable)
        response = await client.post(f"http://localhost{TEXT}", json={"prompt": "a"})
        assert response.status_code == refusal.status
        kept = [each for each in gc.get_objects() if type(each) is refusal]
        assert "a marked refusal" not in map(str, kept)
