"""CUDA's rules for an operation whose tensors are on different devices.

Most operations need all their tensors on one device. The exceptions come from ATen: the device
check of `TensorIterator` lets an input be a 0-dim CPU tensor, advanced indexing accepts indices on
the CPU, and `copy_` works between any two devices.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

# These read only the shape or the values of their other tensors, wherever those are.
_FOLLOW_FIRST = {
    "copy_", "expand_as", "reshape_as", "resize_as_", "tensor_split", "to", "type_as", "view_as",
    "_has_compatible_shallow_copy_type", "is_same_size", "is_set_to", "set_", "set data",
}  # fmt: skip
# These treat each of their tensors separately, so a list may hold tensors on several devices.
_SEPARATE = {"broadcast_tensors", "grad", "_group_tensors_by_device_and_dtype"}
# These read any tensor among their arguments as a number, as in `torch.zeros(count)`.
FACTORIES = {
    "arange", "empty", "eye", "full", "linspace", "ones", "rand", "randint", "randn", "randperm",
    "zeros",
}  # fmt: skip
_CONVERSIONS = {"as_tensor", "asarray", "tensor"}
_JOINS = {"cat", "concat", "concatenate", "hstack", "stack", "vstack"}
_WRITE_AT_INDEX = {"__setitem__", "index_put", "index_put_"}

Test = Callable[[Tensor], bool]


def name_of(function: Any) -> str:
    """The name of an intercepted function. A property is named as in "get grad" or "set grad"."""
    name = getattr(function, "__name__", "")
    if name in ("__get__", "__set__"):
        return f"{name.strip('_')} {getattr(function.__self__, '__name__', '')}"
    return name


def tensors_in(value: Any) -> Iterator[Tensor]:
    """The tensors in a value, looking inside lists and tuples."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from tensors_in(item)


def operands(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Tensor] | None:
    """The tensors that must share a device, on which the result then is.

    An empty list means that the call creates a tensor on the default device. None means that the
    call has no single device.
    """
    if name in _SEPARATE or name.startswith("_foreach_"):
        return None
    if name in FACTORIES:
        return list(tensors_in(kwargs.get("out")))
    tensors = list(tensors_in([args, list(kwargs.values())]))
    if name in _CONVERSIONS:
        return tensors if args and isinstance(args[0], Tensor) else []
    if name in _WRITE_AT_INDEX and len(args) > 2 and _is_advanced(args[1]):
        return [args[0], *(value for value in tensors_in(args[2]) if value.numel() > 1)]
    # With slices and integers as its index, an assignment is a `copy_`.
    is_indexing = name == "__getitem__" or name in _WRITE_AT_INDEX
    is_like_first = name.startswith("new") or name.endswith("_like") or name in _FOLLOW_FIRST
    return tensors[:1] if is_indexing or is_like_first else tensors


def misplaced(
    name: str, args: Sequence[Any], tensors: list[Tensor], on_host: Test, on_device: Test
) -> Tensor | None:
    """Return a host tensor that would make this call fail on CUDA. `tensors` are its `operands`."""
    hosts, devices = list(filter(on_host, tensors)), list(filter(on_device, tensors))
    is_indexing = len(args) > 1 and (name == "__getitem__" or name in _WRITE_AT_INDEX)
    if (
        is_indexing
        and on_host(args[0])
        and any(on_device(i) for i in tensors_in(args[1]) if i.ndim)
    ):
        return args[0]
    if not hosts or not devices:
        return None
    is_written = name.endswith("_") and not name.endswith("__")
    if name in _JOINS or name == "set grad":
        return hosts[0]
    # Elsewhere a 0-dim device tensor is read as a number, as in `host.view(count)`.
    if not any(tensor.ndim for tensor in devices) and not _is_arithmetic(name):
        return None
    return next((t for t in hosts if t.ndim or (is_written and t is tensors[0])), None)


def _is_advanced(index: Any) -> bool:
    parts = index if isinstance(index, tuple) else (index,)
    return any(isinstance(p, list) or (isinstance(p, Tensor) and p.ndim > 0) for p in parts)


@cache
def _is_arithmetic(name: str) -> bool:
    """Whether the operation works element by element, on values that it broadcasts."""
    if "fill" in name or name in _WRITE_AT_INDEX:
        return False
    if name.startswith("__"):
        return True
    operator: Any = getattr(torch.ops.aten, name, None)
    overloads = [getattr(operator, each) for each in operator.overloads()] if operator else []
    return any(torch.Tag.pointwise in overload.tags for overload in overloads)
