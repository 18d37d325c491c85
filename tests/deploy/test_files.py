"""What cannot be run without an engine or a cluster is checked against the program itself."""

import json
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
import zipfile

import pytest
import typer
import yaml

from gateway.cli.main import app
from gateway.config.loading import PREFIX, flag_fields, load_config
from gateway.config.schema import ServerOptions
from gateway.routes import status
from tests.support.stack import DEPLOY, copy_with, run

ROOT = DEPLOY.parent
each_unit = pytest.mark.parametrize("path", sorted(DEPLOY.glob("systemd/*")), ids=lambda p: p.name)
# Draining, then the error events, then closing the socket.
STOP_SECONDS = ServerOptions.drain_seconds + 3


def check_settings(arguments, variables):
    typer.main.get_command(app).commands["serve"].make_context("serve", list(arguments))
    known = {PREFIX + each.name.upper() for _, each in flag_fields()}
    assert {name for name in variables if name.startswith(PREFIX)} <= known


def manifests():
    texts = (path.read_text() for path in (DEPLOY / "kubernetes").iterdir())
    return {each["kind"]: each for text in texts for each in yaml.safe_load_all(text)}


@pytest.mark.parametrize("path", sorted(DEPLOY.rglob("*.toml")), ids=lambda path: path.name)
def test_example_configs_load(path, monkeypatch):
    monkeypatch.setenv("REPLICA_KEY", "inner")
    assert load_config({"config": str(path)}, {}).backends


@pytest.mark.parametrize("kind", ["cpu", "cuda"])
def test_dockerfiles(kind):
    text = (DEPLOY / f"docker/{kind}.Dockerfile").read_text()
    last = dict(re.findall(r"^([A-Z]+) (.*)", text.replace("\\\n", ""), re.MULTILINE))
    assert int(last["USER"]) > 0
    # In exec form, so that SIGTERM reaches the server.
    assert json.loads(last["ENTRYPOINT"]) == ["tidemill", "serve"]
    assert int(last["EXPOSE"]) == ServerOptions.port
    check_settings([], re.findall(r"(\w+)=", text))
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    assert set(re.search(r"/source\[(.*)\]", text)[1].split(",")) <= extras.keys()
    assert re.search(r"torch==[\d.]+", text)[0] in (ROOT / "Makefile").read_text()


@pytest.mark.deploy
def test_the_package_builds_from_what_docker_is_sent(tmp_path):
    for name in re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.MULTILINE):
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, tmp_path / name)
    command = [sys.executable, "-m", "build", "--wheel", "--no-isolation", tmp_path]
    subprocess.run(command, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("dist/*.whl"))) as wheel:
        assert {"tidemill.py", "gateway/server/serve.py", "scheduler/thread.py"} <= set(
            wheel.namelist()
        )


def test_compose_agrees_with_the_files_that_it_mounts():
    services = yaml.safe_load((DEPLOY / "compose.yaml").read_text())["services"]
    for service in services.values():
        sources = [volume.split(":")[0] for volume in service["volumes"]]
        assert all((DEPLOY / source).exists() for source in sources if source.startswith("."))
        assert all(port.startswith("127.0.0.1:") for port in service.get("ports", ()))
    replicas = {name: service for name, service in services.items() if "build" in service}
    for path, role in {
        "nginx/compose/replicas.conf": "router",
        "prometheus/routers.compose.yml": "router",
        "examples/router.compose.toml": "replica",
        "prometheus/targets.compose.yml": "replica",
    }.items():
        named = re.findall(r"([\w-]+):8000", (DEPLOY / path).read_text())
        assert named == [name for name in replicas if name.startswith(role)]
    for replica in replicas.values():
        check_settings(replica["command"], replica["environment"])
        assert (DEPLOY / replica["build"]["context"] / replica["build"]["dockerfile"]).exists()
        assert int(replica["stop_grace_period"].removesuffix("s")) > STOP_SECONDS


@each_unit
def test_a_unit_starts_the_server_and_lets_it_drain(path):
    unit = dict(re.findall(r"^(\w+)=(.*)", path.read_text(), re.MULTILINE))
    check_settings(shlex.split(unit["ExecStart"].replace("%i", "8001"))[2:], [])
    assert int(unit["TimeoutStopSec"]) > STOP_SECONDS
    # A copy of the keys, such as a credential, would not change at a reload.
    assert "--api-key-file /etc/tidemill/keys " in unit["ExecStart"]


@pytest.mark.deploy
@each_unit
def test_systemd_accepts_a_unit(tmp_path, path):
    copy_with(path, tmp_path / path.name, {"/opt/tidemill": sys.prefix})
    instance = tmp_path / path.name.replace("@", "@8001")
    assert "tidemill" not in run("systemd-analyze", "verify", instance)


@pytest.mark.deploy
def test_kubernetes_schemas():
    command = f"{sys.prefix}/bin/kubernetes-validate"
    report = run(command, "--strict", DEPLOY / "kubernetes/tidemill.yaml")
    assert report.count("INFO") == 4, report


def test_the_manifests_agree_with_each_other_and_with_the_server(tmp_path):
    found = manifests()
    template = found["Deployment"]["spec"]["template"]
    pod, labels, service = template["spec"], template["metadata"]["labels"], found["Service"]
    (container,) = pod["containers"]
    (path := tmp_path / "c.toml").write_text(found["ConfigMap"]["data"]["tidemill.toml"])
    config = load_config({"config": str(path)}, {})
    check_settings(container["args"], [])
    assert container["ports"] == [{"name": "http", "containerPort": config.server.port}]
    for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
        assert container[probe]["httpGet"]["path"] in {route.path for route in status.ROUTES}
    pause = int(container["lifecycle"]["preStop"]["exec"]["command"][-1])
    assert pod["terminationGracePeriodSeconds"] > pause + STOP_SECONDS
    assert pod["enableServiceLinks"] is False
    assert service["spec"]["selector"] == service["metadata"]["labels"] == labels
    for kind in ("Deployment", "PodDisruptionBudget", "ServiceMonitor"):
        assert found[kind]["spec"]["selector"]["matchLabels"] == labels
    (endpoint,) = found["ServiceMonitor"]["spec"]["endpoints"]
    assert endpoint["port"] == service["spec"]["ports"][0]["name"]
    assert config.server.open_metrics
    scaler = found["ScaledObject"]["spec"]
    assert scaler["scaleTargetRef"]["name"] == found["Deployment"]["metadata"]["name"]
    threshold = int(scaler["triggers"][0]["metadata"]["threshold"])
    assert threshold < config.backends[0].options.max_num_seqs
