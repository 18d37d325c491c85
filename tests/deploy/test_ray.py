import os
import secrets
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import gateway.ray_serve
from backends.contract.errors import StartupError
from gateway.config.loading import load_config
from gateway.ray_serve.options import SPARE_REQUESTS, RayOptions, deployment_options


def settings_for(folder, text, **options):
    (path := folder / "c.toml").write_text(f'[[backends]]\nmodel = "m"\n{text}')
    return deployment_options(load_config({"config": str(path)}, {}), RayOptions("", **options))


def test_rays_limits_follow_the_schedulers(tmp_path):
    settings = settings_for(tmp_path, "max_num_seqs = 40\nmax_waiting = 100\nthreads = 4")
    assert settings["max_ongoing_requests"] == 140 + SPARE_REQUESTS
    assert settings["autoscaling_config"]["target_ongoing_requests"] == 30
    one_heap = {"env_vars": {"MALLOC_ARENA_MAX": "1"}}
    assert settings["ray_actor_options"] == {"num_cpus": 4, "num_gpus": 0, "runtime_env": one_heap}
    assert "max_replicas_per_node" not in settings


def test_a_replica_that_uses_every_core_has_its_node_to_itself(tmp_path):
    assert settings_for(tmp_path, "")["max_replicas_per_node"] == 1


@pytest.mark.parametrize("key", ["kind", "device"])
def test_gpus_are_reserved(tmp_path, key):
    settings = settings_for(tmp_path, f'{key} = "cuda"\ntensor_parallel_size = 2')
    assert settings["ray_actor_options"]["num_gpus"] == 2


def test_what_cannot_work_is_named(tmp_path, monkeypatch):
    with pytest.raises(StartupError, match="session_db"):
        settings_for(tmp_path, '[server]\nsession_db = "s.db"')
    with pytest.raises(StartupError, match="at most max_replicas"):
        settings_for(tmp_path, "", min_replicas=9)
    monkeypatch.setattr(gateway.ray_serve, "find_spec", lambda name: True)
    with pytest.raises(StartupError, match="max_replica"):
        gateway.ray_serve.build({"config": "c.toml", "max_replica": "2"})
    monkeypatch.setattr(gateway.ray_serve, "find_spec", lambda name: None)
    with pytest.raises(StartupError, match=r'pip install "\.\[ray\]"'):
        gateway.ray_serve.build({"config": "c.toml"})


@pytest.mark.deploy
def test_a_cluster_batches_streams_scales_and_survives_a_node(tiny_chat):
    # Ray opens many ports, so it gets a network of its own. When the first process of a PID
    # namespace ends, so does everything that it started.
    isolated = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
    isolated += ["--map-root-user"] if os.geteuid() else []
    environment = os.environ | {"RAY_USAGE_STATS_ENABLED": "0", "RAY_AUTH_MODE": "token"}
    environment["RAY_AUTH_TOKEN"] = secrets.token_hex(32)
    # Not tmp_path: the names of Ray's sockets would be too long.
    with tempfile.TemporaryDirectory() as folder:
        command = [*isolated, sys.executable, "-m", "tests.deploy.ray_scenario", tiny_chat, folder]
        root = Path(__file__).parents[2]
        finished = subprocess.run(command, env=environment, cwd=root, timeout=900)
    assert finished.returncode == 0
