"""Sets the CUDA runner beside transformers.generate and the memory-bandwidth floor.

    python -m backends.cuda.benchmark

The weights are random, in Qwen3-4B's shape, so nothing is downloaded.
"""

from __future__ import annotations

import argparse
import json
import random
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from backends.contract.sampling import SamplingParams
from backends.contract.version import versions
from backends.cuda.gpu import Gpu, open_gpu
from backends.cuda.loading import load_on_cuda
from backends.cuda.probe import why_no_cuda
from backends.cuda.weights import FLOAT_FORMATS
from backends.models.source import ModelSource
from backends.runtime.loaded import LoadedRunner
from backends.runtime.options import LocalOptions
from backends.runtime.sequence_context import SequenceContext
from backends.runtime.transcripts import run_to_end
from backends.weights.checkpoint import Checkpoint
from backends.weights.tensors import Bytes, StoredTensor

QWEN3_4B = {
    "vocab_size": 151936,
    "hidden_size": 2560,
    "intermediate_size": 9728,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 40960,
    "tie_word_embeddings": True,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
}
# Generates `count` tokens for each prompt.
Engine = Callable[[list[list[int]], int], object]


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for flag, default, explanation in (
        ("--prompt", 128, "tokens of each prompt that is decoded from"),
        ("--tokens", 64, "tokens decoded"),
        ("--batch", 32, "sequences in the batch"),
        ("--prefill", 2048, "tokens of the long prompt"),
        ("--repeats", 3, "timed runs, after one to warm up"),
    ):
        parser.add_argument(flag, type=_positive, default=default, help=explanation)
    parser.add_argument("--shape", type=json.loads, default={}, help="JSON changes to the config")
    parser.add_argument("--enforce-eager", action="store_true", help="capture no CUDA graphs")
    parser.add_argument("--json", type=Path, help="also write the results here")
    return parser.parse_args()


def _positive(text: str) -> int:
    if (number := int(text)) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return number


def _random_model(gpu: Gpu, shape: dict[str, Any]) -> Any:
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    config = AutoConfig.for_model("qwen3", **QWEN3_4B | shape)
    with gpu.device:
        return AutoModelForCausalLM.from_config(config, dtype=getattr(torch, gpu.dtypes[0])).eval()


def _checkpoint(model: Any) -> Checkpoint:
    def read(weight: torch.Tensor) -> Bytes:
        return weight.reshape(-1, weight.shape[-1]).cpu().view(torch.uint8).numpy()

    formats = {dtype: name for name, dtype in FLOAT_FORMATS.items()}
    tensors = {
        name: StoredTensor(formats[weight.dtype], tuple(weight.shape), partial(read, weight))
        for name, weight in model.state_dict().items()
    }
    return Checkpoint(tensors)


def _generate_with_transformers(model: Any, prompts: list[list[int]], count: int) -> object:
    ids = torch.tensor(prompts, device=model.device)
    settings = {"max_new_tokens": count, "do_sample": False, "pad_token_id": 0}
    return model.generate(ids, attention_mask=torch.ones_like(ids), **settings).tolist()


def _generate_with_tidemill(loaded: LoadedRunner, prompts: list[list[int]], count: int) -> object:
    params = SamplingParams(temperature=0, max_tokens=count)
    requests = [(prompt, SequenceContext(params, 0)) for prompt in prompts]
    return run_to_end(loaded, requests, enable_prefix_caching=False)


def _seconds(gpu: Gpu, work: Callable[[], object], repeats: int) -> float:
    times = []
    for _ in range(1 + repeats):
        gpu.synchronize()
        started = time.perf_counter()
        work()
        gpu.synchronize()
        times.append(time.perf_counter() - started)
    return statistics.median(times[1:])


def _rates(gpu: Gpu, engine: Engine, vocabulary: int, given: Any) -> dict[str, float | None]:
    """Tokens a second. Decoding leaves out the time to the first token; None if noise hides it."""

    def timed(sequences: int, length: int, count: int) -> float:
        draw = random.Random(0)
        prompts = [draw.choices(range(vocabulary), k=length) for _ in range(sequences)]
        return _seconds(gpu, lambda: engine(prompts, count), given.repeats)

    def decoding(sequences: int) -> float | None:
        first, whole = (timed(sequences, given.prompt, n) for n in (1, 1 + given.tokens))
        return sequences * given.tokens / (whole - first) if whole > first else None

    prefill = given.prefill / timed(1, given.prefill, 1)
    return {"decode": decoding(1), "batch": decoding(given.batch), "prefill": prefill}


def _floor(gpu: Gpu, loaded: LoadedRunner, given: Any) -> tuple[float, dict[str, float | None]]:
    """Bytes a second, and the rates if a step cost only one read of the weights and its KV."""
    details = loaded.info.details
    weights, kv_token = details["weight_bytes"], details["kv_cache_bytes"] / details["kv_tokens"]
    memory = torch.ones(min(weights, 1 << 32) // 4, device=gpu.device)
    bandwidth = memory.nbytes / _seconds(gpu, memory.sum, 10)
    kv = kv_token * (given.prompt + given.tokens / 2)
    return bandwidth, {
        "decode": bandwidth / (weights + kv),
        "batch": given.batch * bandwidth / (weights + given.batch * kv),
    }


def measure(gpu: Gpu, given: Any) -> dict[str, Any]:
    model = _random_model(gpu, given.shape)
    decoder = ModelSource(Path(), model.config, {}, None, partial(_checkpoint, model)).decoder
    options = LocalOptions(
        "random",
        max_model_len=max(given.prefill, given.prompt + given.tokens) + 1,
        max_num_seqs=given.batch,
        enforce_eager=given.enforce_eager,
        # transformers needs room too.
        gpu_memory_utilization=0.5,
    )
    loaded = load_on_cuda(decoder, options, gpu)
    engines: dict[str, Engine] = {
        "tidemill": partial(_generate_with_tidemill, loaded),
        "transformers": partial(_generate_with_transformers, model),
    }
    rates = {name: _rates(gpu, each, decoder.vocabulary, given) for name, each in engines.items()}
    bandwidth, rates["bandwidth floor"] = _floor(gpu, loaded, given)
    return {
        "device": loaded.description,
        "bytes_per_second": bandwidth,
        "tokens_per_second": rates,
        "versions": versions(),
    }


def main() -> None:
    given = _arguments()
    if reason := why_no_cuda():
        sys.exit(f"CUDA is not available: {reason}")
    report = measure(open_gpu(), given)
    print(f"{report['device']}, reading {report['bytes_per_second'] / 1e9:.0f} GB/s")
    columns = {"decode": "decode", "batch": f"batch of {given.batch}", "prefill": "prefill"}
    print(f"{'tokens/s':16}" + "".join(f"{title:>14}" for title in columns.values()))
    for name, rates in report["tokens_per_second"].items():
        cells = (f"{rate:14.1f}" if rate else f"{'-':>14}" for rate in map(rates.get, columns))
        print(f"{name:16}" + "".join(cells))
    if given.json:
        given.json.write_text(json.dumps(report, indent=2) + "\n")


if __name__ == "__main__":
    main()
