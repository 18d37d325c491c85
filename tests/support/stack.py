"""nginx and Prometheus on loopback, run from the files in deploy/."""

import contextlib
import os
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import httpx

from tests.support.server import free_port, wait_until

DEPLOY = Path(__file__).parents[2] / "deploy"
NEW_NGINX = DEPLOY.parent / ".venv/nginx/sbin/nginx"
_NGINX_MAIN = """
daemon off;
pid nginx.pid;
events { worker_connections 1024; }
http {
    access_log off;
    %s
    include tidemill.conf;
}
"""


def program(name):
    found = shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin")
    assert found, f"{name} is not installed; see docs/deployment.md"
    return found


def run(name, *arguments):
    done = subprocess.run([program(name), *arguments], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


def copy_with(source, target, replacements):
    text = source.read_text()
    for old, new in replacements.items():
        assert old in text, f"{source} no longer has {old}"
        text = text.replace(old, str(new))
    target.write_text(text)


def _addresses(ports, first=8001):
    return {f"127.0.0.1:{first + n}": f"127.0.0.1:{port}" for n, port in enumerate(ports)}


@contextlib.contextmanager
def _serving(command, port, path):
    def answers():
        assert process.poll() is None, f"{command[0]} has exited"
        with contextlib.suppress(httpx.TransportError):
            return http.get(path).status_code != 503

    with (
        subprocess.Popen(command, cwd="/") as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120) as http,
    ):
        try:
            wait_until(answers)
            yield http
        finally:
            process.terminate()


def nginx_arguments(folder, layout, listen, replicas):
    """The shipped files, with nothing changed but addresses."""
    (folder / "tidemill").mkdir()
    shutil.copy(DEPLOY / "nginx/tidemill.conf", folder)
    for name, replacements in (("listen.conf", listen), ("replicas.conf", replicas)):
        copy_with(DEPLOY / "nginx" / layout / name, folder / "tidemill" / name, replacements)
    kinds = "client_body", "proxy", "fastcgi", "uwsgi", "scgi"
    main = _NGINX_MAIN % " ".join(f"{kind}_temp_path {kind};" for kind in kinds)
    # Root's workers would become `nobody`, who cannot enter pytest's folders.
    (folder / "nginx.conf").write_text(main if os.geteuid() else f"user root;{main}")
    return "-p", folder, "-c", folder / "nginx.conf", "-e", folder / "error.log"


def nginx(folder, ports, layout="host"):
    port, addresses = free_port(), _addresses(ports, 8011 if layout == "routers" else 8001)
    arguments = nginx_arguments(folder, layout, {":8080": f":{port}"}, addresses)
    return _serving([program("nginx"), *arguments], port, "/metrics")


def nginx_for_compose(folder, replica_port, resolver):
    port, addresses = free_port(), {":8000": f":{replica_port}", "127.0.0.11": resolver}
    arguments = nginx_arguments(folder, "compose", {"8080": f"127.0.0.1:{port}"}, addresses)
    assert NEW_NGINX.exists(), "these files need a newer nginx than Debian's; make test-deploy"
    return _serving([NEW_NGINX, *arguments], port, "/metrics")


@contextlib.contextmanager
def name_server(addresses):
    """Stands in for Docker's, and gives its own address. `addresses` may change meanwhile."""
    from dnslib import QTYPE, RR, A
    from dnslib.server import DNSLogger, DNSServer

    def resolve(request, _handler):
        reply, name = request.reply(), request.q.qname
        if request.q.qtype == QTYPE.A:
            reply.add_answer(RR(name, rdata=A(addresses[str(name).rstrip(".")]), ttl=600))
        return reply

    quiet = DNSLogger(logf=lambda _: None)
    server = DNSServer(SimpleNamespace(resolve=resolve), "127.0.0.1", 0, logger=quiet)
    server.start_thread()
    with server.server:
        try:
            yield f"127.0.0.1:{server.server.server_address[1]}"
        finally:
            server.stop()


def prometheus(folder, ports):
    shutil.copytree(DEPLOY / "prometheus", folder, dirs_exist_ok=True)
    copy_with(folder / "targets.yml", folder / "targets.yml", _addresses(ports))
    port = free_port()
    flags = f"--config.file={folder}/prometheus.yml", f"--storage.tsdb.path={folder}/data"
    flags += f"--web.listen-address=127.0.0.1:{port}", "--log.level=warn"
    return _serving([program("prometheus"), *flags], port, "/-/ready")
