"""What input at a tenth of each limit and at the limit costs: python -m benchmarks.limits

The models are tiny, so that the cost is the server's own. Needs Linux.
"""

import contextlib
import json
import statistics
import sys
import tempfile
import threading
import time
from pathlib import Path

import psutil
from PIL import Image
from transformers import AutoTokenizer

from backends.runtime.options import LocalOptions
from backends.vision.limits import MediaLimits
from gateway.config.schema import Limits
from tests.support.hostile import constrained
from tests.support.models import SMOL, write_random_model
from tests.support.pictures import disc, file_of, image_part, user, video_of, video_part
from tests.support.qwen_vl import write_qwen_vl
from tests.support.server import ASK, CHAT, TEXT, Server

LIMITS = vars(Limits()) | vars(MediaLimits()) | {"grammar_bytes": LocalOptions.grammar_bytes}
ONE = {"prompt": "a", "max_tokens": 1}
LONG = {"prompt": "a", "max_tokens": 500, "ignore_eos": True}
RUNS = 3


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


def seen(*parts):
    return CHAT, {"model": "sees", "messages": [user(*parts)], "max_tokens": 1}


def padded(data, size):
    return data + bytes(size - len(data))


def tools(count):
    functions = ({"name": f"t{n}", "parameters": {"properties": {}}} for n in range(count))
    return [{"type": "function", "function": function} for function in functions]


def scored(count):
    probes = {"token_ids_logprob": list(range(1023)), "sampling_params": {"max_new_tokens": 0}}
    body = {"input_ids": [5] * (count // 1024), "return_logprob": True, "logprob_start_len": 0}
    return "/generate", body | probes


def choice_of(size, run):
    return constrained(choice=[f"{run} item {number:06}" for number in range(size // 17 - 9)])


def schema_of(size, run):
    fields = {f"{run}field{number:05}": {"type": "integer"} for number in range(size // 51 - 9)}
    return constrained(json={"properties": fields, "required": list(fields)})


# Each makes a request from a size and the number of the run, which keeps caches out of it.
CASES = {
    "header_bytes": lambda size, _: (TEXT, ONE, "a" * (size - 200)),
    "body_bytes": lambda size, _: (TEXT, json.dumps(ONE).ljust(size)),
    "json_values": lambda size, _: (TEXT, ONE | {"other": [{"a": 0}] * (size // 2 - 9)}),
    "json_values, as content parts": lambda size, _: (
        "/tokenize",
        {"messages": [user(*["a"] * (size // 3 - 9))]},
    ),
    "json_depth": lambda size, _: (TEXT, ONE | {"other": nested(size - 1)}),
    "text_bytes": lambda size, _: ("/tokenize", {"prompt": "tide " * (size // 5 - 9)}),
    "prompt_tokens": lambda size, _: ("/tokenize", {"prompt": "1" * size}),
    "messages": lambda size, _: ("/tokenize", {"messages": ASK * size}),
    "tools": lambda size, run: (
        CHAT,
        {"messages": ASK, "max_tokens": 1, "tools": tools(size - run)},
    ),
    "choices": lambda size, _: (TEXT, LONG | {"n": size, "max_tokens": 50}),
    "top_logprobs": lambda size, _: (TEXT, LONG | {"logprobs": size}),
    "scores": lambda size, _: scored(size),
    "stop_strings": lambda size, _: (TEXT, LONG | {"stop": [f"e{n}~~" for n in range(size)]}),
    "stop_string_length": lambda size, _: (TEXT, LONG | {"stop": "e" * size}),
    "bias_entries": lambda size, _: (TEXT, LONG | {"logit_bias": dict.fromkeys(range(size), 1)}),
    "grammar_bytes, as choices": lambda size, run: (TEXT, choice_of(size, run)),
    "grammar_bytes, as a schema": lambda size, run: (TEXT, schema_of(size, run)),
    "images": lambda size, run: seen(*(image_part(disc((run, n, 0))) for n in range(size))),
    "image_bytes": lambda size, _: seen(image_part(padded(file_of(disc("red")), size))),
    "pixels": lambda size, run: seen(
        image_part(Image.new("RGB", (int(size**0.5),) * 2, (run, 0, 0)), detail="low")
    ),
    "video_frames": lambda size, run: seen(
        video_part(video_of([disc((run * 50, 9 * n, 0)) for n in range(size)]))
    ),
}


def resident(process):
    return sum(member.memory_info().rss for member in [process, *process.children(recursive=True)])


def cost(server, path, body, note=""):
    """Send a request. Return its seconds, and the most MiB that the server's processes grew by."""
    process = psutil.Process(server.process.pid)
    done = threading.Event()
    content = body if isinstance(body, str) else json.dumps(body)
    samples = [resident(process)]

    def watch():
        while not done.wait(0.02):
            with contextlib.suppress(psutil.Error):
                samples.append(resident(process))

    watcher = threading.Thread(target=watch)
    watcher.start()
    started = time.perf_counter()
    response = server.http.post(path, content=content, headers={"x-note": note})
    seconds = time.perf_counter() - started
    done.set()
    watcher.join()
    assert response.is_success, response.text
    return seconds, (max(samples) - samples[0]) / 2**20


def typical_cost(server, make, size):
    """Return the median seconds and the largest MiB of several runs."""
    runs = [cost(server, *make(size, run)) for run in range(RUNS)]
    seconds, memory = zip(*runs, strict=True)
    return statistics.median(seconds), max(memory)


def main(folder, names):
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": 32768, "eos_token_id": 2}
    write_random_model(folder / "text", "llama", **sizes)
    tokenizer.save_pretrained(folder / "text")
    write_qwen_vl(folder / "sees", tokenizer)
    table = '[[backends]]\nmodel = "{}"\nserved_model_name = "{}"\n'
    config = "".join(table.format(folder / name, name) for name in ("text", "sees"))
    (folder / "tidemill.toml").write_text(config)
    # glibc would keep what one case has freed, and the next would seem to take nothing.
    returning = {"MALLOC_TRIM_THRESHOLD_": "1000000", "MALLOC_MMAP_THRESHOLD_": "1000000"}
    print("| Limit | Seconds: a tenth | Whole | MiB: a tenth | Whole |\n|---|---|---|---|---|")
    with Server("--config", folder / "tidemill.toml", env=returning) as server:
        for name in names:
            limit = LIMITS[name.partition(",")[0]]
            make = CASES[name]
            warm_up = make(max(1, limit // 10), RUNS)
            cost(server, *warm_up)
            tenth_seconds, tenth_memory = typical_cost(server, make, round(limit / 10))
            seconds, memory = typical_cost(server, make, limit)
            cells = f"{tenth_seconds:.3f} | {seconds:.3f} | {tenth_memory:.0f} | {memory:.0f}"
            print(f"| {name} | {cells} |", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), sys.argv[1:] or CASES)
