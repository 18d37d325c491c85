"""A group on torch.distributed: NCCL between GPUs, gloo between CPU processes."""

from __future__ import annotations

import os
import sys
from dataclasses import dataclass

import torch
import torch.distributed as dist

from backends.runtime.group import Group


@dataclass(frozen=True)
class DistributedGroup(Group):
    device: str = "cpu"

    def _gather(self, own: torch.Tensor) -> torch.Tensor:
        everyone = own.new_empty((self.size, *own.shape))
        dist.all_gather(list(everyone), own)
        return everyone

    def sum(self, partial: torch.Tensor) -> torch.Tensor:
        # An all-reduce adds in an order that depends on the tensor's size, and so on the batch.
        parts = self._gather(partial)
        torch.add(parts[0], parts[1], out=partial)
        for part in parts[2:]:
            partial += part
        return partial

    def least(self, value: int) -> int:
        return int(self._gather(torch.tensor([value], device=self.device)).min())


def join_group(rank: int, size: int, meeting_file: str, device: torch.device) -> Group:
    """Wait for the other ranks, and return the group."""
    # They meet through a file and talk over loopback, so no other host can reach them.
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    os.environ["GLOO_SOCKET_IFNAME"] = loopback
    os.environ["NCCL_SOCKET_IFNAME"] = loopback
    if device.type == "cuda":
        torch.cuda.set_device(device)
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, f"file://{meeting_file}", rank=rank, world_size=size)
    return DistributedGroup(rank, size, str(device))
