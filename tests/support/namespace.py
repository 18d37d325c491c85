"""A network namespace that has only loopback, for programs that must reach nothing else."""

import contextlib
import shutil
import subprocess


@contextlib.contextmanager
def loopback_only():
    """Yield the start of a command line that runs a program inside a new namespace."""
    # `cat` keeps the namespace alive until its input closes, at the latest when the tests end.
    ip = shutil.which("ip") or "/usr/sbin/ip"
    keep = f"{ip} link set lo up && {ip} -oneline link && echo && exec cat"
    command = ["unshare", "--map-root-user", "--net", "sh", "-c", keep]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes) as keeper:
        links = []
        while line := keeper.stdout.readline().strip():
            links.append(line)
        # Some kernels give each namespace idle tunnel devices too.
        up = [line.split()[1] for line in links if "UP" in line.split()[2]]
        assert up == ["lo:"], "no network namespace could be made, so nothing is run"
        nsenter = shutil.which("nsenter")
        yield [nsenter, f"--target={keeper.pid}", "--user", "--net", "--preserve-credentials"]
