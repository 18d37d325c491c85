import threading
from concurrent.futures import ThreadPoolExecutor

from backends.contract.request import GenerationRequest
from backends.contract.sampling import SamplingParams
from tests.support.local import load, run
from tests.support.plugin import install_parrot
from tests.support.server import TEXT, Server, sse_data, wait_until


def parrot_server(folder, *flags):
    (folder / "c.toml").write_text('[[backends]]\nkind = "parrot"\nmodel = "polly"\npause = 0.25')
    return Server("--config", folder / "c.toml", *flags, env=install_parrot(folder))


def test_sigterm_lets_short_requests_finish_and_ends_long_ones_visibly(tmp_path):
    with parrot_server(tmp_path, "--drain-seconds", 4) as server, ThreadPoolExecutor(3) as pool:
        short = pool.submit(server.stream, TEXT, prompt="a " * 8)
        long = pool.submit(server.stream, TEXT, prompt="a " * 999)
        plain = pool.submit(server.refusal, TEXT, 503, prompt="a " * 999)
        wait_until(lambda: server.metric("vllm:num_requests_running") == 3)
        server.process.terminate()
        wait_until(lambda: server.status("/health") == 503)
        assert server.refusal(TEXT, 503, prompt="a")["code"] == "shutting_down"
        assert server.status("/health/live") == 200
        assert short.result()[-1]["choices"][0]["finish_reason"] == "stop"
        assert long.result()[-1]["error"]["code"] == plain.result()["code"] == "shutting_down"
        assert server.process.wait(30) == 0


def test_idle_streams_get_pings_unless_they_are_off(tmp_path):
    for seconds in (0.05, 0):
        (folder := tmp_path / str(seconds)).mkdir()
        with parrot_server(folder, "--ping-seconds", seconds) as server:
            text = server.send(TEXT, prompt="a b", stream=True).text
        pieces = [chunk["choices"][0]["text"] for chunk in sse_data(text)]
        assert "".join(pieces) == "a b "
        assert (len(pieces) > 3) == bool(seconds)


def test_the_watchdog_reports_a_step_that_hangs(tiny, monkeypatch):
    with load(tiny, watchdog_seconds=0.2) as model, ThreadPoolExecutor(1) as pool:
        release, execute = threading.Event(), model.loaded.runner.execute
        monkeypatch.setattr(
            model.loaded.runner, "execute", lambda step: release.wait() and execute(step)
        )
        reply = pool.submit(run, model, GenerationRequest([[1]], SamplingParams(max_tokens=1)))
        try:
            assert "no step has finished" in wait_until(model.problem)
        finally:
            release.set()
        assert reply.result()[0].finish_reason == "length"
        wait_until(lambda: model.problem() is None)
