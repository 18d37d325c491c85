import pytest

from backends.contract.errors import StartupError
from backends.contract.sizes import parse_size
from backends.runtime.machine import available_memory, usable_cpus
from backends.runtime.options import LocalOptions
from backends.runtime.sizing import CacheCosts, choose_sizes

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
    return choose_sizes(
        LocalOptions("m", **options), 1600, costs=CacheCosts(1000), spare_bytes=10**6
    )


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
