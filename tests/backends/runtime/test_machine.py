import contextlib

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from backends.contract.errors import StartupError
from backends.contract.sizes import parse_size
from backends.runtime.machine import available_memory, usable_cpus
from backends.runtime.options import LocalOptions
from backends.runtime.sizing import choose_sizes, total_bytes
from scheduler.cache.kinds import PAGED, RECURRENT, Windowed

VERSION_2 = {
    "proc/self/cgroup": "0::/pod/container",
    "sys/fs/cgroup/pod/cpu.max": "150000 100000",
    "sys/fs/cgroup/pod/memory.max": "1000000",
    "sys/fs/cgroup/pod/memory.stat": "anon 400000\nfile 500000",
    "sys/fs/cgroup/pod/container/cpu.max": "max 100000",
    "sys/fs/cgroup/pod/container/memory.max": "max",
}
VERSION_1 = {
    "proc/self/cgroup": "4:memory:/docker/abc\n1:cpu,cpuacct:/docker/abc",
    "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "50000",
    "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": "1000000",
    "sys/fs/cgroup/memory/memory.stat": "total_rss 400000",
}


@pytest.mark.parametrize("files", [VERSION_1, VERSION_2])
def test_cgroup_limits_count(tmp_path, files):
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    assert (usable_cpus(tmp_path), available_memory(tmp_path)) == (1, 600_000)


@pytest.mark.parametrize(
    ("text", "size"), [(12, 12), ("2GiB", 2 << 30), ("1.5 mb", 1_500_000), ("4K", 4000)]
)
def test_sizes(text, size):
    assert parse_size(text) == size


def sizes(**options):
    return choose_sizes(LocalOptions("m", **options), 1600, costs={PAGED: 1000}, spare_bytes=10**6)


def test_a_small_cache_shortens_only_a_context_that_nobody_asked_for():
    assert sizes().context_length == 1600
    assert sizes(kv_cache_memory=10_000).context_length == 160
    with pytest.raises(StartupError, match="raise kv_cache_memory or lower max_model_len"):
        sizes(kv_cache_memory=10_000, max_model_len=200)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"max_model_len": 1601}, "beyond the model's 1600"),
        ({"kv_cache_memory": "1GB"}, "is available"),
        ({"enable_chunked_prefill": False, "max_num_batched_tokens": 64}, "must cover"),
    ],
)
def test_impossible_sizes_are_named(options, cause):
    with pytest.raises(StartupError, match=cause):
        sizes(**options)


@given(
    block=st.sampled_from([0, 1000]),
    window=st.sampled_from([0, 21, 512]),
    state=st.sampled_from([0, 300, 200_000]),
    memory=st.integers(1000, 10**8),
)
def test_a_cache_of_any_make_fits_its_memory_and_one_context(block, window, state, memory):
    assume(block or window)
    costs = {PAGED: block}
    if window:
        costs[Windowed(window)] = 3000
    if state:
        costs[RECURRENT] = state
    with contextlib.suppress(StartupError):
        chosen = choose_sizes(LocalOptions("m", kv_cache_memory=memory), 16000, costs, 10**8)
        config = chosen.scheduler
        assert total_bytes(costs, config.cache_groups) <= memory
        assert config.blocks * config.block_size >= chosen.context_length > 0
        assert all(config.cache_groups[kind] for kind in costs)


def test_windows_take_no_memory_for_a_whole_context():
    costs = {PAGED: 1000, Windowed(512): 5000}
    options = LocalOptions("m", kv_cache_memory=8_600_000, max_model_len=128_000)
    groups = choose_sizes(options, 128_000, costs, 10**8).scheduler.cache_groups
    assert groups[Windowed(512)] * 16 < 2000


def test_snapshots_leave_half_of_the_cache_to_blocks():
    costs, memory = {PAGED: 1000, RECURRENT: 200_000}, 10**7
    config = choose_sizes(LocalOptions("m", kv_cache_memory=memory), 16000, costs, memory).scheduler
    assert (config.cache_groups[RECURRENT], config.blocks, config.max_num_seqs) == (25, 5000, 19)
