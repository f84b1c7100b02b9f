"""Joining a process group: the device, the backend, and scripts that do it themselves."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from labsupport.launch.errors import LaunchError
from labsupport.launch.placement import choose_device

# A slow rank is no fault. The launcher ends a run that is stuck, and says why.
PATIENCE = timedelta(days=7)

_device: torch.device | None = None


def current_device() -> torch.device:
    """The device that this rank computes on."""
    if _device is None:
        raise LaunchError("current_device() works inside a rank: in %%torchrun or torchrun(fn).")
    return _device


def init_world(device_type: str, index: int, **options: Any) -> torch.device:
    """Choose this rank's device, then make the default group with the backend that suits it."""
    global _device
    if device_type == "cuda":
        _device = torch.device("cuda", index)
        torch.cuda.set_device(_device)  # First, or every rank's communicator lands on GPU 0.
        # With `device_id=`, every rank would warn of its first plain send, even a correct one.
        os.environ.setdefault("TORCH_NCCL_SHOW_EAGER_INIT_P2P_SERIALIZATION_WARNING", "false")
        dist.init_process_group("nccl", device_id=_device, **options)
    else:
        _device = torch.device("cpu")
        dist.init_process_group(options.pop("backend", "gloo"), **options)
    return _device


@contextlib.contextmanager
def join_world(device: str = "auto") -> Iterator[torch.device]:
    """Join the world that the real `torchrun` started, and yield this rank's device."""
    global _device
    if _device is not None:  # Already a rank of ours.
        yield _device
        return
    if "LOCAL_RANK" not in os.environ:
        raise LaunchError(
            "There is no world to join: start this program with torchrun --nproc-per-node N."
        )
    device_type, _ = choose_device(device, int(os.environ.get("LOCAL_WORLD_SIZE", "1")))
    try:
        yield init_world(device_type, int(os.environ["LOCAL_RANK"]))
        # A rank that leaves early closes sockets under its peers. After an error neither call is
        # safe, because the peers may never come; torchrun ends them.
        dist.barrier()
        dist.destroy_process_group()
    finally:
        _device = None


def tolerate_own_setup() -> None:
    """Let a script written for torchrun make, and destroy, the group that is already there."""
    destroy = dist.destroy_process_group

    def init_process_group(
        backend: str | None = None,
        init_method: str | None = None,
        timeout: timedelta | None = None,
        world_size: int = -1,
        *_: Any,
        **__: Any,
    ) -> None:
        if world_size not in (-1, dist.get_world_size()):
            raise ValueError(
                f"init_process_group asks for {world_size} ranks, but this run has "
                f"{dist.get_world_size()}. Pass -n {world_size}."
            )
        if backend == "gloo" and dist.get_backend() == "nccl":
            raise ValueError("This script asks for Gloo, but the run has NCCL. Pass --device cpu.")

    def destroy_process_group(group: dist.ProcessGroup | None = None) -> None:
        if group not in (None, dist.group.WORLD):
            destroy(group)

    for module in (dist, dist.distributed_c10d):
        vars(module).update(
            init_process_group=init_process_group, destroy_process_group=destroy_process_group
        )
