import asyncio
import random
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.models import random_ids
from tidemill import Engine, RequestError, UnavailableError

GREEDY = {"max_new_tokens": 40, "temperature": 0, "ignore_eos": True}
LONG = {"max_new_tokens": 4000, "ignore_eos": True}
IDS = [random_ids(5, seed=seed) for seed in range(4)]
OPTIONS = {"skip_tokenizer_init": True, "max_num_seqs": 4, "speculation": False}


@pytest.fixture(scope="module")
def engine(tiny):
    with Engine(tiny, **OPTIONS) as loaded:
        yield loaded


def outputs(results):
    return [result["output_ids"] for result in results]


def stats(engine):
    return engine._current().model.stats()


def steps_when_idle(engine):
    deadline = time.monotonic() + 60
    while stats(engine).running or stats(engine).waiting:
        assert time.monotonic() < deadline
        time.sleep(0.005)
    return stats(engine).steps


def check_stream(items, wanted):
    for place, whole in enumerate(wanted):
        *growing, last = (item for item in items if item["index"] == place)
        assert last["output_ids"] == whole["output_ids"]
        assert last["text"] == whole["text"]
        assert last["meta_info"]["finish_reason"] == whole["meta_info"]["finish_reason"]
        for item in growing:
            assert item["meta_info"]["finish_reason"] is None
            assert item["output_ids"] == whole["output_ids"][: len(item["output_ids"])]


async def test_streams_and_tasks_give_the_same_results(engine):
    # More choices than the window of eight.
    arguments = {"input_ids": IDS, "sampling_params": {"max_new_tokens": 9, "seed": 1, "n": 3}}
    wanted = engine.generate(**arguments)
    check_stream(list(engine.generate(**arguments, stream=True)), wanted)
    stream = await engine.async_generate(**arguments, stream=True)
    check_stream([item async for item in stream], wanted)
    assert outputs(await engine.async_generate(**arguments)) == outputs(wanted)
    with pytest.raises(RequestError, match=r"token id 999.*index 1 of 2"):
        await engine.async_generate(input_ids=[[1], [999]])


def test_leaving_a_stream_stops_it(engine):
    before = steps_when_idle(engine)
    for item in engine.generate(input_ids=IDS[0], sampling_params=LONG, stream=True):
        assert item["meta_info"]["finish_reason"] is None
        break
    assert 0 < steps_when_idle(engine) - before < 4000


@pytest.mark.slow
@pytest.mark.parametrize("seconds", [0, 0.0005, 0.002, 0.05])
async def test_cancelling_a_task_stops_it(engine, seconds):
    before = steps_when_idle(engine)
    task = asyncio.create_task(engine.async_generate(input_ids=IDS * 3, sampling_params=LONG))
    await asyncio.sleep(seconds)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    await asyncio.sleep(0.1)
    assert steps_when_idle(engine) - before < 4000


@pytest.mark.slow
async def test_leaving_an_async_stream_stops_it(engine):
    before = steps_when_idle(engine)
    async for _ in await engine.async_generate(None, LONG, IDS[0], stream=True):
        break
    assert await asyncio.to_thread(steps_when_idle, engine) - before < 4000


@pytest.mark.slow
async def test_tasks_and_threads_share_steps(engine):
    params = GREEDY | {"max_new_tokens": 1000}
    wanted = outputs(engine.generate(None, params, IDS))
    before = steps_when_idle(engine)
    results = await asyncio.gather(*(engine.async_generate(None, params, ids) for ids in IDS))
    between = steps_when_idle(engine)
    assert outputs(results) == wanted
    assert between - before < 2000
    with ThreadPoolExecutor(4) as pool:
        assert outputs(pool.map(lambda ids: engine.generate(None, params, ids), IDS)) == wanted
    assert steps_when_idle(engine) - between < 2000


@pytest.mark.slow
def test_a_long_batch_holds_up_no_other_call(engine):
    before = steps_when_idle(engine)
    stream = engine.generate(None, LONG, IDS * 2, stream=True)
    next(stream)
    assert len(engine.generate(None, GREEDY, IDS[0])["output_ids"]) == 40
    stream.close()
    assert steps_when_idle(engine) - before < 4000


@pytest.mark.slow
async def test_seeds_follow_the_order_of_calls_and_the_loop_goes_on(tiny):
    may_read = threading.Event()

    class SlowIds:
        def tolist(self):
            assert may_read.wait(30)
            return [1]

    params = {"max_new_tokens": 20}
    series = random.Random(3)
    with Engine(tiny, random_seed=3, **OPTIONS) as engine:
        seeded = [params | {"seed": series.getrandbits(63)} for _ in range(4)]
        wanted = outputs(engine.generate(None, seeded, [[1]] * 4))
        prompts = [SlowIds(), [1], [1], [1]]
        tasks = [asyncio.create_task(engine.async_generate(None, params, ids)) for ids in prompts]
        await asyncio.sleep(0)
        tasks.pop(1).cancel()
        await asyncio.sleep(0.05)
        may_read.set()
        assert outputs(await asyncio.gather(*tasks)) == [wanted[0], *wanted[2:]]


@pytest.mark.slow
async def test_a_chat_streams_and_keeps_its_engine_alive(tiny_chat):
    ask = [{"role": "user", "content": "Why are there tides?"}]
    options = {"kv_cache_memory": "16MiB", "max_model_len": 512}
    items = list(Engine(tiny_chat, **options).chat(ask, GREEDY, stream=True))
    with Engine(tiny_chat, **options) as engine:
        whole = await engine.async_chat(ask, GREEDY)
        stream = await engine.async_chat(ask, GREEDY, stream=True)
        check_stream([item async for item in stream], [whole])
    check_stream(items, [whole])
    assert all(whole["text"].startswith(item["text"]) for item in items)


@pytest.mark.slow
def test_shutdown_ends_a_stream_with_an_error(tiny):
    with Engine(tiny, **OPTIONS) as engine:
        stream = engine.generate(None, LONG, IDS[0], stream=True)
        next(stream)
    with pytest.raises(UnavailableError):
        list(stream)


FORKING = """
import gc, os, sys
import pytest
from tidemill import Engine, UnavailableError

engine = Engine(sys.argv[1], kv_cache_memory="16MiB", max_model_len=4096)
digits = {"regex": "[0-9]{5}", "seed": 1}
before = engine.generate("Count", digits)["text"]
stream = engine.generate("Go", {"max_new_tokens": 3000, "ignore_eos": True}, stream=True)
next(stream)
for ending in ("exit", "collect", "shutdown"):
    if not os.fork():
        for use in (lambda: engine.generate("Go"), lambda: engine.embed("Go"), stream.__next__):
            with pytest.raises(UnavailableError, match="forked child"):
                use()
        if ending == "collect":
            del engine, stream
            gc.collect()
        elif ending == "shutdown":
            engine.shutdown()
        sys.exit()
    assert os.wait()[1] == 0
assert engine.generate("Count", digits)["text"] == before
assert engine.generate("Count", {"regex": "high|low"})["text"] in ("high", "low")
assert len(list(stream)[-1]["output_ids"]) == 3000

# A child that outlives the engine, as a DataLoader's worker may.
reader, writer = os.pipe()
if not os.fork():
    os.close(writer)
    os.read(reader, 1)
    os._exit(0)
engine.shutdown()
os.close(writer)
os.wait()
"""


@pytest.mark.slow
def test_a_forked_child_is_refused_and_leaves_the_parents_engine_alone(tiny_chat):
    command = [sys.executable, "-c", FORKING, str(tiny_chat)]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    assert ended.returncode == 0, ended.stderr
    assert "Killing" not in ended.stderr
    assert "Traceback" not in ended.stderr
