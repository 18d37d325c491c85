"""Helpers of the GPU tests. They need only torch, Triton, transformers, NumPy and psutil."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import numpy as np

from backends.contract.sampling import SamplingParams
from backends.runtime.options import LocalOptions
from backends.runtime.sequence_context import SequenceContext
from backends.runtime.transcripts import run_to_end
from backends.weights.tensors import KERNEL_FORMATS, StoredTensor

ROOT = Path(__file__).parents[2]
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DTYPES = ("float32", "float16") if INTERPRETED else ("float32", "float16", "bfloat16")
SERVER_PACKAGES = (
    *("starlette", "uvicorn", "uvloop", "orjson", "pydantic", "prometheus_client"),
    *("gguf", "numba", "llvmlite", "llguidance", "openai", "hypothesis", "jsonschema"),
)
# Where each quantised format keeps its float16 scales.
SCALES_AT = {"Q8_0": [0], "Q5_0": [0], "Q4_0": [0], "Q4_K": [0, 2], "Q5_K": [0, 2], "Q6_K": [208]}
# SHA-256 of `random_blocks(format, 40, 768)` as the gguf package decodes it; a test checks them.
DECODED_DIGESTS = {
    "Q8_0": "b5b4a036537e8481d2bd31bad3146e58fe5ef8d6713f41a340b77b78a89cc354",
    "Q5_0": "c8158a731b0012bce9ebf0ec8a8e7aa72d59b9a60da6f6beea5561305ed31180",
    "Q4_0": "d30017a50144ae147ab83698861e72284aa6f3b7f064182b7c5a70637ebd1940",
    "Q4_K": "2332794fb9a9122e05ac7e206770d04108674277d9c08318a977f5a789bf58d2",
    "Q5_K": "233669cf46e28b07ad08c60e256c06751171b4f2615f95c8ca6c0ba9f02933b9",
    "Q6_K": "912967a8aa4e9d8ce31e0821477564199068632e225474d066c156a992bd20cb",
}


def dot_in_order(_builder, left, right, start, *_):
    """One chain over K for each element, as on a GPU. BLAS, which the interpreter would call,
    sums a row differently in different places of a tile."""
    terms = np.multiply(left.data[:, :, None], right.data[None], dtype=np.float32, order="C")
    return type(start)(np.add.reduce(terms, axis=1) + start.data, start.dtype.scalar)


@contextlib.contextmanager
def on_gpu(folder, change=lambda source: source.decoder, **options):
    from backends.cuda.gpu import open_gpu
    from backends.cuda.loading import load_on_cuda
    from backends.models.source import open_folder

    source = open_folder(Path(folder), trust_remote_code=False, with_tokenizer=False)
    settings = LocalOptions(
        str(folder), **{"kv_cache_memory": "16MiB", "max_num_seqs": 8} | options
    )
    loaded = load_on_cuda(change(source), settings, open_gpu())
    with contextlib.closing(loaded.runner):
        yield loaded


def request(prompt, key=0, *, context=None, **sampling):
    return prompt, SequenceContext(
        SamplingParams(**{"max_tokens": 1} | sampling), key, **context or {}
    )


def distributions(loaded, ids, media=None, **scheduling):
    """The whole distribution at each position, as [position, token]."""
    everything = tuple(range(loaded.vocabulary))
    context = {"logprobs": 0, "prompt_logprobs": 0, "probe_ids": everything, "media": media}
    [result] = run_to_end(loaded, [request(ids, context=context)], **scheduling)
    return np.array(
        [[p for _, p in token.probed] for token in result.prompt_scores + result.tokens]
    )


def random_blocks(layout, outputs, width, name=""):
    """Any bytes are a valid quantised matrix, once its scales are finite."""
    values, size = KERNEL_FORMATS[layout]
    # The legacy generator's stream is frozen across NumPy's releases.
    draw = np.random.RandomState(sum(name.encode()))
    blocks = draw.randint(0, 256, (outputs * width // values, size)).astype(np.uint8)
    for at in SCALES_AT[layout]:
        scales = draw.uniform(-0.002, 0.002, (len(blocks), 1)).astype(np.float16)
        blocks[:, at : at + 2] = scales.view(np.uint8)
    return StoredTensor(layout, (outputs, width), lambda: blocks.reshape(outputs, -1))


def load_matrix(gpu, dtype, tensor):
    from backends.cuda.weights import WeightLoader

    return WeightLoader(gpu.device, dtype).matrix([tensor])


def run_without_server_packages(module, *arguments, env=None):
    """`python -m module` in Triton's interpreter, as if none of `SERVER_PACKAGES` were there."""
    program = (
        f"import runpy, sys; sys.modules.update(dict.fromkeys({SERVER_PACKAGES!r}));"
        f"runpy.run_module({module!r}, run_name='__main__', alter_sys=True)"
    )
    return subprocess.run(
        [sys.executable, "-c", program, *map(str, arguments)],
        cwd=ROOT,
        env=os.environ | {"TRITON_INTERPRET": "1"} | (env or {}),
        capture_output=True,
        text=True,
        timeout=900,
    )
