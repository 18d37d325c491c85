"""The process of one rank. It ends when its standard input closes, that is, with the server."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import threading
import traceback
from dataclasses import fields, replace
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING

from backends.contract.errors import StartupError, one_line

if TYPE_CHECKING:
    from backends.devices.rank_messages import Assignment
    from backends.runtime.loaded import LoadedRunner

# These fields of a loaded runner cannot leave this process. The server is told the others.
_UNSENT = ("runner", "successor", "problem", "regions")


def _end_with_server() -> None:
    os.read(0, 1)
    os._exit(0)


def _load(assignment: Assignment) -> LoadedRunner:
    import torch

    from backends.runtime.ledger import LEDGER
    from backends.runtime.opening import open_source
    from backends.runtime.sharding import shard
    from backends.runtime.torch_group import join_group

    rank = assignment.rank
    options = assignment.options
    size = options.tensor_parallel_size
    torch.set_num_threads(1)
    LEDGER.limit = assignment.memory_limit
    source = open_source(replace(options, skip_tokenizer_init=True))
    decoder = shard(source.decoder, rank, size)
    if assignment.device == "cpu":
        from backends.cpu.loading import load_on_cpu

        group = join_group(rank, size, assignment.meeting_file, torch.device("cpu"))
        return load_on_cpu(decoder, options, group)
    from backends.cuda.gpu import open_gpu
    from backends.cuda.loading import load_on_cuda

    gpu = open_gpu(rank)
    group = join_group(rank, size, assignment.meeting_file, gpu.device)
    return load_on_cuda(decoder, options, gpu, group)


def _serve(server: Connection) -> None:
    from backends.devices.rank_messages import Failure, StepUnpacker

    try:
        assignment: Assignment = server.recv()
        loaded = _load(assignment)
        names = [field.name for field in fields(loaded) if field.name not in _UNSENT]
        server.send({name: getattr(loaded, name) for name in names})
        unpacker = StepUnpacker(loaded.runner.release, samples=assignment.rank == 0)
        while True:
            step = unpacker.unpack(server.recv())
            server.send(loaded.runner.execute(step))
    except (EOFError, ConnectionError):
        return
    except StartupError as error:
        server.send(Failure(one_line(error)))
    except Exception as error:
        traceback.print_exc()
        server.send(Failure(f"{type(error).__name__}: {one_line(error)}"))
    # Leaving now would make the other ranks fail too, and hide this cause.
    threading.Event().wait()


def main() -> None:
    # These reach the whole process group, and are for the server to act on.
    for number in (signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=_end_with_server, daemon=True).start()
    with contextlib.suppress(ConnectionError):
        _serve(Connection(int(sys.argv[1])))
    os._exit(0)


if __name__ == "__main__":
    main()
