"""Watches code, passes the marks of `host_tensors` through its operations, and records mistakes.

The recorder skips the frames of this package, so watching changes no source line in a trace.
"""

import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from types import CodeType, FrameType
from typing import Any

import torch
import torch.utils._device
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.distributed import ProcessGroup
from torch.overrides import (
    TorchFunctionMode,
    _get_current_function_mode_stack,
    _pop_mode,
    _push_mode,
)

from labsupport.trace import device_rules, hooks
from labsupport.trace.device_rules import tensors_in
from labsupport.trace.groups import asked_for_gloo
from labsupport.trace.host_tensors import (
    MARKS,
    DeviceMistake,
    Elsewhere,
    Fault,
    OnHost,
    TensorPlace,
    WatchedLine,
    host_origin,
    is_on_device,
    is_on_host,
    mark,
    place_of,
    shares_memory,
    unwatched,
)
from labsupport.trace.recorder import Recorder
from labsupport.trace.source import Owner, callers, owner_of

# While no tensor is marked, any other call on a tensor needs inspecting only if it has `device=`.
_ALWAYS_INSPECTED = {
    "get device", "_parse_to", "numpy", "__array__", "cpu", "to", "type", "type_as",
    *device_rules.FACTORIES,
}  # fmt: skip
# `tensor.device` returns one of these objects, so that a later `device=` can be traced back to it.
# They are unequal, as on a GPU, for code that moves a tensor only if two devices differ.
_THE_DEVICE, _THE_HOST = torch.device("cpu"), torch.device("cpu", 0)


class HostTensorMode(TorchFunctionMode):
    """Records in `mistakes` the first device mistakes of the `watched` code and what it calls.

    Where the watched code calls back into a frame for which `is_exempt` is true, it is not watched.
    """

    def __init__(
        self,
        watched: Collection[CodeType],
        is_exempt: Callable[[FrameType], bool],
        mistakes: list[DeviceMistake],
    ) -> None:
        super().__init__()
        self._watched, self._is_exempt = {id(code): code for code in watched}, is_exempt
        self.mistakes = mistakes
        self._is_paused = False

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Within the block, take this mode off the stack. Other function modes keep working."""
        modes, was_paused = _get_current_function_mode_stack(), self._is_paused
        _set_modes([mode for mode in modes if mode is not self])
        self._is_paused = True
        try:
            yield
        finally:
            self._is_paused = was_paused
            _set_modes(modes)

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Enter the mode, and intercept the calls that a `TorchFunctionMode` does not see."""

        def in_mode(original: Any, *args: Any, **kwargs: Any) -> Any:
            # The mode is off while it handles a call, and `backward` is such a call.
            with nullcontext() if self._is_paused else self:
                return original(*args, **kwargs)

        def communicate(original: Any, recorder: Recorder, call: hooks.Call) -> Any:
            tensors = call.tensors(call.operator.reads) + call.tensors(call.operator.writes)
            for tensor in filter(is_on_host, tensors):
                if not asked_for_gloo(ProcessGroup.unbox(call.arguments["process_group"])):
                    self._record(Fault.COMMUNICATED, tensor)
            with unwatched():
                return original(recorder, call)

        def backward(original: Any, *args: Any) -> Any:
            gradients = original(*args)
            for gradient in tensors_in(gradients):
                if gradient.ndim and host_origin(gradient):
                    self._record(Fault.GRADIENT, gradient)
            return gradients

        def lifted(tensor: Tensor) -> Tensor:  # from NumPy, or by `torch.LongTensor([...])`
            # Inside a call that the mode handles, the mode itself marks the result.
            if self in _get_current_function_mode_stack():
                mark(tensor, self._host())
            return tensor

        def imported(original: Any, *args: Any, **kwargs: Any) -> Tensor:
            return lifted(original(*args, **kwargs))

        def created(tensor: Tensor, *_: Any, **kwargs: Any) -> None:
            if type(tensor) is Tensor and "device" not in kwargs:
                lifted(tensor)

        with ExitStack() as stack:
            library = torch.library.Library("aten", "IMPL")
            stack.callback(library._destroy)
            library.impl("lift_fresh", lifted, "CPU")
            stack.enter_context(hooks.replaced(Tensor, "__init__", created))
            stack.enter_context(hooks.wrapped(torch, "frombuffer", imported))
            stack.enter_context(hooks.wrapped(torch.autograd, "_engine_run_backward", in_mode))
            stack.enter_context(hooks.wrapped(BackwardCFunction, "apply", backward))
            stack.enter_context(hooks.wrapped(Recorder, "communicate", communicate))
            stack.enter_context(self)
            yield

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, device_rules.name_of(func)
        is_plain = name not in _ALWAYS_INSPECTED and "device" not in kwargs
        if is_plain and args and isinstance(args[0], Tensor) and not MARKS:
            return func(*args, **kwargs)  # Most calls end here.
        call = partial(func, *args, **kwargs)
        if name == "get device":
            return self._stand_in(call(), place_of(args[0]))
        if func is torch.device:
            return self._stand_in(call(), self._named(args[0] if args else None))
        if name == "_parse_to":  # inside `Module.to`
            device, *others = call()
            target = self._target("to", (None, *args), kwargs)
            return self._stand_in(device, target) if target else device, *others
        if name in ("numpy", "__array__") and is_on_device(args[0]) and self._caller():
            self._record(Fault.NUMPY, args[0])
        tensors = device_rules.operands(name, args, kwargs)
        # The recorder sees the tensors of a collective, so `communicate` tests those.
        if tensors is None or str(getattr(func, "__module__", "")).startswith("torch.distributed"):
            return call()
        target = self._target(name, args, kwargs)
        if tensors and not target and not MARKS:
            return call()
        place = target or self._combined(name, args, tensors)
        result = call()
        if target and tensors and shares_memory(result, tensors):
            to_host = isinstance(place, OnHost)
            if not (is_on_device(result) if to_host else is_on_host(result)):
                return result
            with hooks.unobserved():  # On a GPU this is a copy, which has a storage of its own.
                result = result.clone()
        # A getter such as `.grad` returns an existing tensor, which may have a mark already.
        if place is not Elsewhere.DEVICE or not name.startswith("get "):
            for tensor in tensors_in(result):
                if not shares_memory(tensor, tensors):
                    mark(tensor, place)
        return result

    def _combined(self, name: str, args: Sequence[Any], tensors: list[Tensor]) -> TensorPlace:
        """Record a mistake if `tensors` are on different devices, and say where the result is."""
        if not tensors:
            default = torch.utils._device.CURRENT_DEVICE  # set by `with torch.device(...)`
            return self._host() if default is None else self._named(default)
        places = [place_of(tensor) for tensor in tensors]
        if all(place is Elsewhere.DEVICE for place in places):
            return Elsewhere.DEVICE
        wrong = device_rules.misplaced(name, args, tensors, is_on_host, is_on_device)
        if wrong is not None:
            if self._frame():
                self._record(Fault.GRADIENT if name == "set grad" else Fault.MIXED, wrong)
                return Elsewhere.UNKNOWN
            # A check may compare the two. If it computes with them, the mark reaches its results.
            return place_of(wrong) if host_origin(wrong) else Elsewhere.DEVICE
        for tensor, place in zip(tensors, places, strict=True):
            if isinstance(place, OnHost) and (tensor.ndim or name == "stack"):
                return place
        return next((place for place in Elsewhere if place in places), places[0])

    def _target(
        self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> TensorPlace | None:
        """Where a call is told to put its result, if anywhere."""
        if name == "cpu":
            return self._host() if self._frame() else None
        given = [kwargs.get("device")]
        if name in ("to", "type_as"):
            given += [*args[1:], *kwargs.values()]
        for value in given:
            if isinstance(value, Tensor):
                return place_of(value)
            if isinstance(value, torch.device | str):
                return self._named(value)
        if name == "type" and len(args) > 1 and not isinstance(args[1], torch.dtype):
            return Elsewhere.UNKNOWN if isinstance(args[1], str) else self._host()
        return None

    def _named(self, device: object) -> TensorPlace:
        """The place that a `device=` argument stands for."""
        if device is _THE_DEVICE:
            return Elsewhere.DEVICE
        frame = self._caller()
        # A literal "cpu" is one of the caller's constants. `x.device.type` is a new string.
        is_literal = frame and any(device is each for each in frame.f_code.co_consts)
        if device is _THE_HOST or (is_literal and device == "cpu"):
            return self._host()
        return Elsewhere.UNKNOWN if self._frame() else Elsewhere.DEVICE

    def _stand_in(self, device: torch.device, place: TensorPlace) -> torch.device:
        if device.type != "cpu" or place is Elsewhere.UNKNOWN:
            return device
        if place is Elsewhere.DEVICE:
            return _THE_DEVICE
        return _THE_HOST if self._caller() else device  # A library may expect plain "cpu".

    def _host(self) -> TensorPlace:
        """The place of a tensor that is being created on the CPU."""
        frame = self._frame()
        return OnHost(WatchedLine.of(frame)) if frame else Elsewhere.DEVICE

    def _frame(self) -> FrameType | None:
        """The innermost watched frame, unless it has called exempt code."""
        for frame in callers(sys._getframe(1)):
            if id(frame.f_code) in self._watched:
                return frame
            if self._is_exempt(frame):
                break
        return None

    def _caller(self) -> FrameType | None:
        """The frame that called PyTorch, if it is watched."""
        for frame in callers(sys._getframe(1)):
            if id(frame.f_code) in self._watched:
                return frame
            if owner_of(frame.f_code.co_filename) not in (Owner.TORCH, Owner.RELAY):
                break
        return None

    def _record(self, fault: Fault, tensor: Tensor) -> None:
        frame = self._frame()
        mistake = DeviceMistake(
            fault, host_origin(tensor), WatchedLine.of(frame) if frame else None
        )
        is_new = not any(known.is_certain == mistake.is_certain for known in self.mistakes)
        if is_new and (mistake.created or mistake.used):
            self.mistakes.append(mistake)


def _set_modes(modes: list[TorchFunctionMode]) -> None:
    for _ in _get_current_function_mode_stack():
        _pop_mode()
    for mode in modes:
        _push_mode(mode)
