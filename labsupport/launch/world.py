"""Initializing a rank's device and default process group."""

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

# The process group never times out in practice, because a slow rank is not an error. The launcher
# stops a run that is stuck, and reports why.
TIMEOUT = timedelta(days=7)

_device: torch.device | None = None


def current_device() -> torch.device:
    """Return the device that this rank computes on: the CPU, or the rank's own GPU.

    Call it inside a `%%torchrun` cell, `torchrun(fn)` or `join_world`. Anywhere else it raises
    `LaunchError`.
    """
    if _device is None:
        raise LaunchError(
            "current_device() works only inside a rank: in %%torchrun or torchrun(fn)."
        )
    return _device


def is_dry_run() -> bool:
    """Whether this rank's default process group only pretends to communicate."""
    return dist.is_initialized() and dist.get_backend() == "fake"


def init_world(device_type: str, index: int, **options: Any) -> torch.device:
    """Set this rank's device, and initialize the default process group with a suitable backend."""
    global _device
    if device_type == "cuda":
        _device = torch.device("cuda", index)
        # Set the device first, or every rank would create its communicator on GPU 0.
        torch.cuda.set_device(_device)
        # With `device_id=`, every rank would warn about its first unbatched send, even a correct
        # one.
        os.environ.setdefault("TORCH_NCCL_SHOW_EAGER_INIT_P2P_SERIALIZATION_WARNING", "false")
        dist.init_process_group("nccl", device_id=_device, **options)
    else:
        _device = torch.device("cpu")
        dist.init_process_group(options.pop("backend", "gloo"), **options)
    return _device


@contextlib.contextmanager
def join_world(device: str = "auto") -> Iterator[torch.device]:
    """A context manager that initializes the process group in a script run by PyTorch's `torchrun`.

    It yields this rank's device. If the block ends without an error, it waits for all ranks and
    destroys the group. In a `%%torchrun` cell or `torchrun(fn)` the group already exists, so it
    only yields the device.

    Args:

    - `device`: "cpu", "cuda" or "auto". "auto" uses NCCL if there is a GPU for each rank of this
      node, and otherwise Gloo on the CPU.
    """
    global _device
    if _device is not None:  # The group is already initialized.
        yield _device
        return
    if "LOCAL_RANK" not in os.environ:
        raise LaunchError(
            "join_world must run under torchrun. Start this program with torchrun "
            "--nproc-per-node N."
        )
    device_type, _ = choose_device(device, int(os.environ.get("LOCAL_WORLD_SIZE", "1")))
    try:
        yield init_world(device_type, int(os.environ["LOCAL_RANK"]))
        # A rank that exits early closes sockets that its peers still use. After an error both calls
        # are skipped, because the peers may never reach them. torchrun then kills the peers.
        dist.barrier()
        dist.destroy_process_group()
    finally:
        _device = None


def patch_group_setup() -> None:
    """Let a script that was written for torchrun run in a rank whose process group already exists.

    `init_process_group` then only checks its arguments, and `destroy_process_group` ignores the
    default group.
    """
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
            raise ValueError("This script asks for Gloo, but the run uses NCCL. Pass --device cpu.")

    def destroy_process_group(group: dist.ProcessGroup | None = None) -> None:
        if group not in (None, dist.group.WORLD):
            destroy(group)

    # New groups must not time out either, for example while a rank is at a breakpoint.
    vars(dist.distributed_c10d).update(default_pg_timeout=TIMEOUT, default_pg_nccl_timeout=TIMEOUT)
    for module in (dist, dist.distributed_c10d):
        vars(module).update(
            init_process_group=init_process_group, destroy_process_group=destroy_process_group
        )
