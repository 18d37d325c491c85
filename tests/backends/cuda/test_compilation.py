"""Compiles what the runner would launch, for real GPUs and at real shapes. Nothing runs."""

import importlib
import math
import pkgutil
import re
import subprocess
from collections import defaultdict

import numpy as np
import pytest

from backends.cuda import kernels
from backends.cuda.layouts import LAYOUTS
from backends.runtime.options import LocalOptions
from tests.support.cuda import load_matrix, random_blocks, request
from tests.support.families import FAMILIES
from tests.support.marks import slow
from tests.support.runs import run_to_end
from tests.support.towers import SMALL_TOWERS, random_tower

pytestmark = pytest.mark.triton

# What one block may use on sm_86 and sm_89, which have the least, and on sm_90.
SHARED_MEMORY = {80: 99 * 1024, 90: 227 * 1024}
MULTIPROCESSORS = 132
WINDOWED_TOWER = {"hidden_size": 1280, "intermediate_size": 3420, "num_heads": 16}
HEAVY = "matmul", "grouped_matmul", "attend", "merge", "update_matrices", "attend_across"


@pytest.fixture
def architecture():
    return 90


@pytest.fixture
def launches(architecture):
    """For each kernel's name, the binary and the number of blocks of each launch."""
    from tests.support.stand_in_gpu import launches_stubbed

    found = defaultdict(list)

    def note(binary, grid):
        assert binary.metadata.shared <= SHARED_MEMORY[architecture], binary.name
        found[binary.name].append((binary, math.prod(grid)))

    with launches_stubbed(note, architecture):
        yield found


def variants(launches, *names):
    return {binary for name in names or list(launches) for binary, _ in launches[name]}


def dump(binary, option, folder):
    from triton import knobs

    (path := folder / "kernel.cubin").write_bytes(binary.asm["cubin"])
    return subprocess.check_output([knobs.nvidia.cuobjdump.path, option, path], text=True)


def assert_no_spills(binaries, folder):
    for binary in binaries:
        assert " STACK:0 " in dump(binary, "-res-usage", folder), binary.src.constants


def tensor_core_instructions(binary):
    words = binary.asm["ptx"].split()
    return frozenset(word.split(".")[0] for word in words if word.startswith(("mma.", "wgmma.mma")))


def load(decoder, architecture, **options):
    from backends.cuda.loading import load_on_cuda
    from tests.support.stand_in_gpu import StandInGpu

    gpu = StandInGpu(shared_bytes=SHARED_MEMORY[architecture])
    return load_on_cuda(decoder, LocalOptions("random", **options), gpu)


def encode(encoder, rows, architecture, dtype):
    from backends.cuda.encoder import CudaEncoder
    from tests.support.chains import random_inputs
    from tests.support.stand_in_gpu import StandInGpu

    gpu = StandInGpu(shared_bytes=SHARED_MEMORY[architecture])
    CudaEncoder(encoder, gpu, dtype).run(random_inputs(encoder, rows), lambda: None)


def load_shape(shape, architecture, *, quantised=False, **options):
    from benchmarks.gpu.shapes import FEW_LAYERS, decoder_of, random_model

    decoder = decoder_of(random_model(shape, "meta", **FEW_LAYERS), quantised=quantised)
    return load(decoder, architecture, max_model_len=32768, max_num_seqs=256, **options)


@pytest.mark.parametrize(
    ("shape", "options", "architecture"),
    [
        ("qwen3-4b", {}, 90),
        *slow(("qwen3.5-4b", {}, 90)),
        *slow(("qwen3-4b", {"quantised": True}, 90)),
        *slow(("qwen3-4b", {"dtype": "float16"}, 90)),
        *slow(("qwen3-4b", {}, 80)),
        *slow(("qwen3.5-4b", {"quantised": True}, 80)),
    ],
    ids=str,
)
def test_real_shapes_fill_the_gpu_without_spills(launches, shape, options, architecture, tmp_path):
    loaded = load_shape(shape, architecture, **options)
    assert loaded.details["graph_sizes"][-1] == 512
    at_start = variants(launches)
    launches.clear()
    for count, length in ((1, 1), (1, 700), (3, 16), (16, 17), (100, 2), (1, 2500)):
        context = {"logprobs": count % 17, "prompt_logprobs": 1}
        settings = {"max_tokens": 3, "top_k": length, "presence_penalty": 1, "context": context}
        run_to_end(loaded, [request([n] * length, **settings) for n in range(count)])
    assert variants(launches) <= at_start, "no request may wait for the compiler"

    # Before Hopper, queries stay in registers too, and attention spills a few.
    heavy = {*HEAVY} - {"attend"} if architecture < 90 else HEAVY
    assert_no_spills([each for each in at_start if each.name in heavy], tmp_path)
    # A row's bits cannot depend on the step if all steps run the same code, or instruction.
    assert len(variants(launches, "attend")) == 1
    [instructions] = {*map(tensor_core_instructions, variants(launches, "matmul"))}
    assert instructions
    for name in ("matmul", "attend", "update_matrices"):
        assert all(blocks >= MULTIPROCESSORS for _, blocks in launches[name]), name


@pytest.mark.parametrize(
    ("family", "vision", "architecture"),
    [
        ("qwen3_vl", {"hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16}, 90),
        *slow(("qwen3_vl", {"hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16}, 80)),
        *slow(("idefics3", {"hidden_size": 768, "num_attention_heads": 12}, 90)),
        *slow(*(("qwen2_5_vl", WINDOWED_TOWER, each) for each in (80, 90))),
    ],
    ids=str,
)
def test_a_real_vision_tower_fills_the_gpu_without_spills(
    launches, family, vision, architecture, tmp_path
):
    settings = SMALL_TOWERS[family]
    sizes = settings["vision_config"] | vision | {"patch_size": 16, "num_hidden_layers": 1}
    encode(random_tower(family, settings | {"vision_config": sizes}), 1024, architecture, "auto")
    [attention] = variants(launches, "attend_to_all")
    assert tensor_core_instructions(attention)
    assert all(blocks >= MULTIPROCESSORS for _, blocks in launches["attend_to_all"])
    assert_no_spills(variants(launches, "attend_to_all", "matmul"), tmp_path)


@pytest.mark.parametrize("others", [100, 32000])
@pytest.mark.parametrize(("span_tokens", "kv_heads"), [(16, 8), (16, 4)], ids=["qwen3", "qwen3.5"])
def test_no_block_gets_a_sixteenth_of_a_long_sequence(span_tokens, kv_heads, others):
    from backends.cuda.attention_plan import AttentionShape

    ends, programs = np.array([32000] + [others] * 63), 4 * MULTIPROCESSORS
    sharing = AttentionShape(span_tokens, kv_heads, window=32768, causal=True, table_index=0)
    shares, _ = sharing.plan(ends - 1, ends, np.arange(64), programs)
    *_, table, begin, end, _, _ = np.repeat(shares, kv_heads, 0).T
    of_each_block = np.bincount(np.arange(len(table)) % programs, (end - begin) * (table == 0))
    assert of_each_block.sum() == 32000 * kv_heads
    assert of_each_block.max() <= 32000 / 16
    assert np.count_nonzero(of_each_block) >= MULTIPROCESSORS


def test_a_short_turn_reads_its_prefix_once():
    from backends.cuda.attention_plan import AttentionShape

    sharing, starts = (
        AttentionShape(16, 8, window=32768, causal=True, table_index=0),
        np.array([32000]),
    )
    shares, _ = sharing.plan(starts, starts + 16, np.array([0]), 4 * MULTIPROCESSORS)
    *_, begin, end, _, _ = shares.T
    assert (end - begin).sum() == 32016
    assert len(shares) * 8 >= MULTIPROCESSORS


def launchable_kernels():
    from triton.runtime import JITFunction

    modules = pkgutil.iter_modules(kernels.__path__, f"{kernels.__name__}.")
    members = (vars(importlib.import_module(module.name)).items() for module in modules)
    names = {name for each in members for name, value in each if isinstance(value, JITFunction)}
    helpers = {"load_tile", "int_field", "float_field", "logit_of", "token_of"}
    return {name for name in names if not name.startswith("_")} - helpers


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "architecture"), [("bfloat16", 90), ("float32", 80)])
def test_every_kernel_compiles(launches, dtype, architecture, tmp_path):
    from transformers import AutoModel

    from backends.models.source import open_folder
    from tests.support import chains
    from tests.support.adapters import packed, source_of, write_adapter
    from tests.support.encoders import describe, write_model
    from tests.support.models import write_random_model
    from tests.support.whisper import write_random_whisper

    write_model(tmp_path / "bert", AutoModel, "bert")
    describe(tmp_path / "bert", Pooling={"pooling_mode": "mean"})
    family, settings = FAMILIES["gemma4 with experts and keys as values"]
    # Its widest heads.
    write_random_model(tmp_path / "gemma", family, **settings | {"global_head_dim": 512})
    heads_of_64 = {"d_model": 128, "max_source_positions": 1500}
    write_random_whisper(tmp_path / "whisper", **heads_of_64)
    for folder in tmp_path.iterdir():
        source = open_folder(folder, trust_remote_code=False, with_tokenizer=False)
        load(source.decoder, architecture, dtype=dtype)
    base = tmp_path / "gemma"
    adapter = packed(write_adapter(tmp_path / "adapter", base, 0), base)
    loaded = load(source_of(base).decoder, architecture, dtype=dtype)
    run_to_end(loaded, [request([1], context={"adapter": adapter})])
    load(chains.after_each_kind("norm", chains.ALL_KINDS), architecture, dtype=dtype)
    encode(chains.encoder_after_each_kind("norm"), 6, architecture, dtype)
    assert set(launches) == launchable_kernels()
    assert_no_spills(variants(launches, *HEAVY) if dtype == "bfloat16" else (), tmp_path)


WIDE_HEADS = {
    "glm4 moe lite": {"num_attention_heads": 20, "num_key_value_heads": 20, "hidden_size": 320}
    | {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 192, "v_head_dim": 256},
    "nemotron-h": {"mamba_head_dim": 64, "ssm_state_size": 128, "n_routed_experts": 128},
    "qwen4": {"head_dim": 256, "indexer_head_dim": 128, "indexer_budget": 2048},
}


@pytest.mark.slow
@pytest.mark.parametrize("architecture", SHARED_MEMORY)
@pytest.mark.parametrize("name", WIDE_HEADS)
def test_heads_of_real_sizes_fit_the_shared_memory(launches, name, architecture, tmp_path):
    from backends.models.source import open_folder
    from tests.support.models import write_random_model

    family, settings = FAMILIES[name]
    write_random_model(tmp_path, family, **settings | WIDE_HEADS[name])
    source = open_folder(tmp_path, trust_remote_code=False, with_tokenizer=False)
    load(source.decoder, architecture, dtype="bfloat16")
    assert "attend" in launches or "attend_to_picks" in launches


def instructions_in_the_main_loop(listing):
    lines = [(int(at, 16), text) for at, text in re.findall(r"/\*(\w{4,5})\*/\s+(.*?);", listing)]
    jumps = [(int(text.split()[-1], 16), at) for at, text in lines if re.search(r"BRA.* 0x", text)]
    loops = ([text for at, text in lines if first <= at <= last] for first, last in jumps)
    return min((loop for loop in loops if any("GMMA" in text for text in loop)), key=len)


@pytest.mark.parametrize("layout", ["Q4_K", *slow(*sorted(LAYOUTS.keys() - {"Q4_K"}))])
def test_quantised_weights_are_decoded_in_registers(launches, layout, tmp_path):
    import torch

    from backends.cuda.products import Multiplier
    from tests.support.stand_in_gpu import StandInGpu

    gpu = StandInGpu()
    matrix = load_matrix(gpu, torch.bfloat16, random_blocks(layout, 2560, 1024))
    for rows in (1, 2048):
        Multiplier(gpu.device)(torch.empty(rows, 1024, dtype=torch.bfloat16, device="meta"), matrix)
    assert_no_spills(variants(launches), tmp_path)
    loop = instructions_in_the_main_loop(dump(launches["matmul"][0][0], "-sass", tmp_path))
    # Codes pass through subnormal numbers, which FTZ would make zeros.
    assert not [text for text in loop if re.search(r"\b(STS|SHFL|FTZ)\b", text)]
    # A thread decodes 32 weights in it. An H100 issues 19 instructions in the time that it takes
    # to read a weight in bfloat16.
    assert len(loop) / 32 < (14 if LAYOUTS[layout].table else 12)
