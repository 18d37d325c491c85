"""Helpers of the GPU tests. They need only torch, Triton, transformers, NumPy and psutil."""

import contextlib
import os
import subprocess
import sys
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from backends.contract.sampling import SamplingParams
from backends.models.matrix import Matrix
from backends.runtime.options import LocalOptions
from backends.runtime.sequence_context import SequenceContext
from backends.weights.formats import KERNEL_FORMATS
from backends.weights.tensors import StoredTensor
from tests.support.runs import run_to_end

ROOT = Path(__file__).parents[2]
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DTYPES = ("float32", "float16") if INTERPRETED else ("float32", "float16", "bfloat16")
SERVER_PACKAGES = (
    *("starlette", "uvicorn", "uvloop", "orjson", "pydantic", "prometheus_client"),
    *("gguf", "llguidance", "openai", "hypothesis", "jsonschema"),
)
# Where each quantised format keeps its float16 scales.
SCALES_AT = {
    **{name: [0] for name in ("Q8_0", "Q5_0", "Q4_0", "IQ4_NL", "IQ4_XS", "IQ3_S", "IQ3_XXS")},
    **{name: [0] for name in ("IQ2_S", "IQ2_XS", "IQ2_XXS", "IQ1_S")},
    **{name: [0, 2] for name in ("Q4_K", "Q5_K", "Q4_1", "Q5_1")},
    "Q6_K": [208],
    "Q3_K": [108],
    "Q2_K": [80, 82],
    **{name: [] for name in ("MXFP4", "IQ1_M", "FP8")},
}
# The grids come from the gguf package, which a GPU's machine may lack.
FORMATS = [name for name in SCALES_AT if find_spec("gguf") or not KERNEL_FORMATS[name].has_grid]
# SHA-256 of `random_blocks(format, 40, 768)` as the gguf package decodes it; a test checks them.
DECODED_DIGESTS = {
    "Q8_0": "b5b4a036537e8481d2bd31bad3146e58fe5ef8d6713f41a340b77b78a89cc354",
    "Q5_0": "c8158a731b0012bce9ebf0ec8a8e7aa72d59b9a60da6f6beea5561305ed31180",
    "Q4_0": "d30017a50144ae147ab83698861e72284aa6f3b7f064182b7c5a70637ebd1940",
    "IQ4_NL": "00ce682b52304a3b0ef534fbe0a1bb17841ad5d66c36601023b6a269453e9ee0",
    "IQ4_XS": "e0ebda6aa55ac52e94543c6301d403fe538f90946600cb5b29044835b6d5255f",
    "IQ3_S": "547cc7f0888e2d5b8041e62d419f95e6a309e24c24f3a5d763ae0ed3da86b48f",
    "Q4_K": "2332794fb9a9122e05ac7e206770d04108674277d9c08318a977f5a789bf58d2",
    "Q5_K": "233669cf46e28b07ad08c60e256c06751171b4f2615f95c8ca6c0ba9f02933b9",
    "Q4_1": "246060e938c15c7fb07fa50a2aab2ae73fb9803362b31e716cdaa5a8ebdd7280",
    "Q5_1": "9eee3413fe6706f4fe61ac48775322ec3ba3ff8c268723681eb770d710554448",
    "Q6_K": "912967a8aa4e9d8ce31e0821477564199068632e225474d066c156a992bd20cb",
    "Q3_K": "3bb6a264af7c31c86961027852211b1dd003be4cdc03917ed4db9f9627123087",
    "Q2_K": "bc71fc50657db50ae061fa773789c9a265cea6ca1672f445c277da4e89404208",
    "MXFP4": "928e75740335a993994481871551c86ca5266405b92a3bda4305c0e85c6c57b7",
    "IQ3_XXS": "1a6c2fa9dbae58a998d732e9fb0aafa2c3bc5e1330e9cf86dba4f51574a730d8",
    "IQ2_S": "b772105bb7346f5bb0fc183a4262afb90654c9d5a6f587bc16378b214013b756",
    "IQ2_XS": "62cdd068db9d2eb1ea348acc06ea7f784bbb7509be9ee96b15e32940ac6ed353",
    "IQ2_XXS": "e0cd4939bb57b04d74c38b02e36f3d0490918e36b036c8b6490a74e2690011e7",
    "IQ1_S": "d659cc6044ec12c73596eae2fe4a2b304a3f42a48228d2ee1c8da1f76329f2c6",
    "IQ1_M": "1f74daf85ef7adeef45838fd6f2534541725e54773c5ddd72582fbb5c9cf8ee8",
    "FP8": "eded8e9846b9fe4a5719f6fa7b05e1cb9475644d00af826723f36204ec6ed13b",
}


def dot_in_order(_builder, left, right, start, *_):
    """One chain over K for each element, as on a GPU. BLAS, which the interpreter would call,
    sums a row differently in different places of a tile."""
    terms = np.multiply(left.data[:, :, None], right.data[None], dtype=np.float32, order="C")
    return type(start)(np.add.reduce(terms, axis=1) + start.data, start.dtype.scalar)


def quicken_interpreter(patch):
    """It patches the language anew at each call of a helper, and computes checks that are off."""
    from triton.runtime import interpreter

    patch_language, run, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def once_a_launch(function):
        if function.__module__ in patched:
            return None
        patched.add(function.__module__)
        return patch_language(function)

    def launch(*arguments, **options):
        patched.clear()
        return run(*arguments, **options)

    builder = interpreter.interpreter_builder
    patch.setattr(builder, "options", replace(builder.options, sanitize_overflow=False))
    patch.setattr(interpreter, "_patch_lang", once_a_launch)
    patch.setattr(interpreter.GridExecutor, "__call__", launch)


@contextlib.contextmanager
def running(decoder, **options):
    from backends.cuda.gpu import open_gpu
    from backends.cuda.loading import load_on_cuda

    settings = LocalOptions("random", **{"kv_cache_memory": "16MiB", "max_num_seqs": 8} | options)
    loaded = load_on_cuda(decoder, settings, open_gpu())
    with contextlib.closing(loaded.runner):
        yield loaded


def on_gpu(folder, change=lambda source: source.decoder, **options):
    from backends.models.source import open_folder

    source = open_folder(Path(folder), trust_remote_code=False, with_tokenizer=False)
    return running(change(source), **options)


def request(prompt, key=0, *, context=None, **sampling):
    return prompt, SequenceContext(
        SamplingParams(**{"max_tokens": 1} | sampling), key, **context or {}
    )


def distributions(loaded, ids, media=None, adapter=None, **scheduling):
    """The whole distribution at each position, as [position, token]."""
    everything = tuple(range(loaded.vocabulary))
    context = {"logprobs": 0, "prompt_logprobs": 0, "probe_ids": everything, "media": media}
    context["adapter"] = adapter
    [result] = run_to_end(loaded, [request(ids, context=context)], **scheduling)
    return np.array(
        [[p for _, p in token.probed] for token in result.prompt_scores + result.tokens]
    )


def random_blocks(layout, outputs, width, name=""):
    """Any bytes are a valid quantised matrix, once its scales are finite."""
    values = KERNEL_FORMATS[layout].block_values
    size = KERNEL_FORMATS[layout].block_bytes
    # The legacy generator's stream is frozen across NumPy's releases.
    draw = np.random.RandomState(sum(name.encode()))
    blocks = draw.randint(0, 256, (outputs * width // values, size)).astype(np.uint8)
    for at in SCALES_AT[layout]:
        scales = draw.uniform(-0.002, 0.002, (len(blocks), 1)).astype(np.float16)
        blocks[:, at : at + 2] = scales.view(np.uint8)
    if layout == "MXFP4":
        blocks[:, 0] = draw.choice([0, 1, 2, *range(115, 123)], len(blocks))
    if layout == "IQ1_M":
        # The last byte has the top of the scale.
        blocks[:, -1] &= 0x9F
    if layout == "FP8":
        blocks[:, :4] = draw.uniform(-1e-4, 1e-4, (len(blocks), 1)).astype("f").view(np.uint8)
    return StoredTensor(layout, (outputs, width), lambda: blocks.reshape(outputs, -1))


def load_matrix(gpu, dtype, tensor):
    from backends.cuda.weights import WeightLoader

    return WeightLoader(gpu.device, dtype).matrix([Matrix("weights", (tensor,))])


def run_interpreted(folder, module, *arguments, hidden=SERVER_PACKAGES):
    """`python -m module` in Triton's interpreter. It and its children lack what is `hidden`."""
    hiding = f"import sys; sys.modules.update(dict.fromkeys({hidden!r}))"
    (folder / "sitecustomize.py").write_text(hiding)
    alone = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "HF_HUB_OFFLINE": "1"}
    inherited = {name: value for name, value in os.environ.items() if "PYTEST" not in name}
    return subprocess.run(
        [sys.executable, "-m", module, *map(str, arguments)],
        cwd=ROOT,
        env=inherited | alone | {"TRITON_INTERPRET": "1", "PYTHONPATH": str(folder)},
        capture_output=True,
        text=True,
        timeout=2400,
    )
