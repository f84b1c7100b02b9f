"""Finds, on a CPU, the tensors that some code would leave on the host if it ran on a GPU.

Every tensor counts as being on the device, unless the watched code creates it without `device=` or
moves it to the CPU. Its storage is then marked, and the mark follows it through each operation. A
mistake is recorded and the code carries on, because the result is the same on a CPU.

This module keeps the marks. `host_tensor_mode` watches the code.
"""

import linecache
from collections.abc import Sequence
from contextlib import AbstractContextManager
from enum import Enum, auto
from types import FrameType
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from labsupport.trace.device_rules import tensors_in

Marked = TypeVar("Marked")
_DEVICE_TESTS = {"accelerator", "cuda", "get_backend", "is_cpu", "is_cuda", "nccl"}


class WatchedLine(NamedTuple):
    """A line of the watched code."""

    filename: str
    number: int
    text: str
    tests_device: bool
    """Whether its function asks what the device is, and so may take another branch on a GPU."""

    @classmethod
    def of(cls, frame: FrameType) -> "WatchedLine":
        code, number = frame.f_code, frame.f_lineno
        strings = (each.partition(":")[0] for each in code.co_consts if isinstance(each, str))
        tests_device = not _DEVICE_TESTS.isdisjoint([*code.co_names, *strings])
        text = linecache.getline(code.co_filename, number).strip()
        return cls(code.co_filename, number, text, tests_device)


class Fault(Enum):
    MIXED = auto()
    COMMUNICATED = auto()
    GRADIENT = auto()
    RESULT = auto()
    NUMPY = auto()


class DeviceMistake(NamedTuple):
    """A use of a tensor that fails on a GPU."""

    fault: Fault
    created: WatchedLine | None
    """Where the host tensor came from. None for an input."""
    used: WatchedLine | None

    @property
    def is_certain(self) -> bool:
        return not any(line and line.tests_device for line in (self.created, self.used))


class OnHost(NamedTuple):
    created: WatchedLine | None = None


class Elsewhere(Enum):
    DEVICE = auto()
    UNKNOWN = auto()  # placed by a name that was computed, such as `x.device.type`


TensorPlace = OnHost | Elsewhere
MARKS = WeakIdKeyDictionary()  # by storage. A storage that is not listed is on the device.


def on_host(tensors: Marked) -> Marked:
    """Declare that a tensor, or a list of them, stays on the CPU in a GPU run, and return it.

    A check treats its other tensors as being on the GPU. Call this where the tensor is passed to
    the answer, which means inside the trial if the answer runs on ranks.
    """
    for tensor in tensors_in(tensors):
        mark(tensor, OnHost())
    return tensors


def host_origin(tensor: Tensor) -> WatchedLine | None:
    """The line of watched code that put `tensor` on the host, if there is one."""
    place = place_of(tensor)
    return place.created if isinstance(place, OnHost) else None


def unwatched() -> AbstractContextManager[None]:
    """Return a context that hides the harness's own tensor operations from every function mode.

    It would also disable `with torch.device(...)`. To run other code, use `HostTensorMode.paused`.
    """
    return torch._C.DisableTorchFunction()


def place_of(tensor: Tensor) -> TensorPlace:
    if not MARKS:
        return Elsewhere.DEVICE
    with unwatched():
        if tensor.layout != torch.strided:
            return Elsewhere.UNKNOWN
        return MARKS.get(tensor.untyped_storage(), Elsewhere.DEVICE)


def mark(tensor: Tensor, place: TensorPlace) -> None:
    with unwatched():
        if tensor.layout != torch.strided:
            return
        if place is Elsewhere.DEVICE:
            MARKS.pop(tensor.untyped_storage(), None)
        else:
            MARKS[tensor.untyped_storage()] = place


def is_on_host(tensor: Tensor) -> bool:
    """Whether `tensor` would be on the CPU in a GPU run."""
    return isinstance(place_of(tensor), OnHost)


def is_on_device(tensor: Tensor) -> bool:
    return place_of(tensor) is Elsewhere.DEVICE


def shares_memory(tensor: Any, others: Sequence[Tensor]) -> bool:
    """Whether `tensor` is one of `others`, or a view of one."""
    if not isinstance(tensor, Tensor) or tensor.layout != torch.strided:
        return False
    storage = tensor.untyped_storage()
    return any(x.layout == torch.strided and x.untyped_storage() is storage for x in others)
