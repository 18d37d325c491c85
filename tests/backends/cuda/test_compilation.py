"""Compiles what the runner would launch, for real GPUs. Nothing runs, so results are garbage."""

import importlib
import pkgutil
from collections import defaultdict
from types import SimpleNamespace

import pytest

from backends.cuda import kernels
from backends.models.source import open_folder
from backends.runtime.options import LocalOptions
from backends.runtime.transcripts import run_to_end
from scheduler.step import Token
from tests.support.cuda import SCALES_AT, random_blocks, request

pytestmark = pytest.mark.triton

# What one block may use on sm_86 and sm_89, which have the least, and on sm_90.
SHARED_MEMORY = {80: 99 * 1024, 90: 227 * 1024}
SHAPE = {
    "vocab_size": 1000,
    "hidden_size": 256,
    "intermediate_size": 256,
    "moe_intermediate_size": 256,
    "num_hidden_layers": 2,
    "mlp_only_layers": [0],
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "max_position_embeddings": 1024,
}


@pytest.fixture(params=SHARED_MEMORY, ids="sm_{}".format)
def compiled(request, monkeypatch):
    """Every launch compiles its kernel and returns. Maps kernels' names to their variants."""
    from triton.backends.compiler import GPUTarget
    from triton.runtime import JITFunction, driver

    target, found, run = GPUTarget("cuda", request.param, 32), defaultdict(set), JITFunction.run

    def compile_only(kernel, *arguments, warmup, **options):
        binary = run(kernel, *arguments, warmup=True, **options)
        assert binary.asm["cubin"]
        assert binary.metadata.shared <= SHARED_MEMORY[target.arch], kernel
        found[kernel.__name__].add(binary)

    stand_in = SimpleNamespace(
        get_current_device=lambda: target.arch,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: target,
    )
    monkeypatch.setattr(driver, "_active", stand_in)
    monkeypatch.setattr(JITFunction, "run", compile_only)
    monkeypatch.setattr("backends.cuda.sampler._token", lambda *_: Token(0))
    return found


def launchable_kernels():
    from triton.runtime import JITFunction

    modules = pkgutil.iter_modules(kernels.__path__, f"{kernels.__name__}.")
    members = (vars(importlib.import_module(module.name)).items() for module in modules)
    names = {name for each in members for name, value in each if isinstance(value, JITFunction)}
    return {name for name in names if not name.startswith("_")} - {"load_tile"}


def tensor_core_instructions(binary):
    words = binary.asm["ptx"].split()
    return {word.split(".")[0] for word in words if word.startswith(("mma.", "wgmma.mma"))}


def load(folder, dtype):
    from backends.cuda.gpu import InterpretedGpu
    from backends.cuda.loading import load_on_cuda
    from tests.support.models import write_random_model

    class Warming(InterpretedGpu):
        dtypes = (dtype,)

        def profile(self, warm_up, work):
            warm_up()
            work()
            return 0

    write_random_model(folder, "qwen3_moe", **SHAPE)
    source = open_folder(folder, trust_remote_code=False, with_tokenizer=False)
    options = LocalOptions("random", kv_cache_memory="32MiB", max_num_batched_tokens=256)
    return load_on_cuda(source.decoder, options, Warming())


@pytest.mark.parametrize(
    "dtype",
    ["bfloat16", *(pytest.param(d, marks=pytest.mark.slow) for d in ("float16", "float32"))],
)
def test_start_up_compiles_every_kernel_and_no_batch_needs_another(compiled, tmp_path, dtype):
    loaded = load(tmp_path, dtype)
    assert set(compiled) == launchable_kernels()
    at_start = {name: set(variants) for name, variants in compiled.items()}
    for count, length in ((1, 1), (1, 600), (3, 16), (16, 17), (100, 2)):
        context = {"logprobs": count % 17, "prompt_logprobs": 1}
        settings = {"max_tokens": 2, "top_k": length, "presence_penalty": 1, "context": context}
        run_to_end(loaded, [request([n] * length, **settings) for n in range(count)])
    assert compiled == at_start
    # A row's bits cannot depend on the step if all steps run the same code, or instruction.
    assert len(compiled["attend"]) == 1
    assert len({frozenset(tensor_core_instructions(each)) for each in compiled["matmul"]}) == 1
    assert dtype == "float32" or all(map(tensor_core_instructions, compiled["matmul"]))


@pytest.mark.slow
@pytest.mark.parametrize("rows", [1, 200])
@pytest.mark.parametrize("layout", SCALES_AT)
def test_quantised_products_compile_to_tensor_cores(compiled, layout, rows):
    import torch

    from backends.cuda.kernels.launch import launch
    from backends.cuda.kernels.rowwise import embed
    from backends.cuda.products import Routing, multiply, multiply_by_experts
    from backends.cuda.weights import WeightLoader

    loader = WeightLoader(torch.device("cpu"), torch.bfloat16)
    matrix = loader.matrix([random_blocks(layout, 128, 512)])
    inputs, ids = torch.zeros(rows, 512, dtype=torch.bfloat16), torch.zeros(1, dtype=torch.int32)
    multiply(inputs, matrix, None)
    if rows > 1:
        multiply_by_experts(inputs, matrix, Routing(ids, ids, torch.zeros(rows, 2)))
        launch(embed, 1, 1)(ids, matrix.values, inputs.float(), 512, matrix.stride, layout, 1024)
    products = compiled["matmul"] | compiled["grouped_matmul"]
    assert products
    assert all(map(tensor_core_instructions, products))
