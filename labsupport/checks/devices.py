"""Watching an answer for device mistakes while it runs on a CPU, and explaining them."""

import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from labsupport.checks.reference_use import own_code
from labsupport.checks.verdict import NOT_ON_GPUS, Wrong
from labsupport.code_analysis import code_objects
from labsupport.launch.notebook import caller_context
from labsupport.launch.tracebacks import short_name
from labsupport.trace.host_tensor_mode import HostTensorMode
from labsupport.trace.host_tensors import DeviceMistake, Fault, WatchedLine

_CHECK_MODULE = re.compile(r"labsupport\.(checks|labs\.\w+\.(checks|usage))\b")
_PROBLEMS = {
    Fault.MIXED: "it combines a tensor on the CPU with a tensor on the GPU",
    Fault.COMMUNICATED: "it communicates a tensor that is on the CPU, which NCCL cannot do",
    Fault.GRADIENT: "it gives a tensor a gradient that is on another device",
    Fault.RESULT: "a result is left on the CPU, although the inputs are on the GPU",
    Fault.NUMPY: "it converts a tensor on the GPU to NumPy",
}
_CREATE_HINT = (
    "A new tensor or module is on the CPU unless you say otherwise. Take the device from an input: "
    "`x.new_empty(shape)`, `torch.zeros_like(x)` or `device=x.device`."
)
_INPUT_HINT = (
    "One of the inputs stays on the CPU. Before this line, copy it to the GPU with "
    "`.to(x.device)`. If the exercise computes on the host, copy the other tensor with `.cpu()`."
)


@dataclass
class DeviceWatch:
    """An answer under its check, and the device mistakes that it has made in any process."""

    answer: Any
    judge: Callable[..., Any]
    mistakes: list[DeviceMistake] = field(default_factory=list)

    @contextmanager
    def in_this_process(self, mistakes: list[DeviceMistake]) -> Iterator[None]:
        """Watch the answer within the block, and add its mistakes to `mistakes`."""
        judge = getattr(self.judge, "__code__", None)
        trials = (
            {(c.co_filename, c.co_firstlineno) for c in code_objects(judge)} if judge else set()
        )

        def is_check(frame: FrameType) -> bool:
            code, module = frame.f_code, str(frame.f_globals.get("__name__"))
            return (code.co_filename, code.co_firstlineno) in trials or bool(
                _CHECK_MODULE.match(module)
            )

        mode = HostTensorMode(own_code(self.answer), is_check, mistakes)
        token = _current_mode.set(mode)
        try:
            with mode.watching():
                yield
        finally:
            _current_mode.reset(token)


current_watch: ContextVar[DeviceWatch | None] = ContextVar("current_watch", default=None)
_current_mode: ContextVar[HostTensorMode | None] = ContextVar("current_mode", default=None)
_one_at_a_time = threading.Lock()  # Watching patches PyTorch for the entire process.


@contextmanager
def without_device_watch() -> Iterator[None]:
    """Watch nothing within the block, either here or on the ranks that it starts."""
    mode, token = _current_mode.get(), current_watch.set(None)
    try:
        with mode.paused() if mode else nullcontext():
            yield
    finally:
        current_watch.reset(token)


@contextmanager
def watching_devices(answer: Any, judge: Callable[..., Any]) -> Iterator[list[DeviceMistake]]:
    """Watch `answer` here and on the ranks that `run_cases` starts, until the block ends.

    Raises `Wrong` at the end if it made a mistake, so that a wrong value is reported first. What
    remains in the yielded list is uncertain: that code may take another branch on a GPU.
    """
    watch = DeviceWatch(answer, judge)
    token = current_watch.set(watch)
    try:
        with _one_at_a_time, watch.in_this_process(watch.mistakes):
            yield watch.mistakes
    except Wrong as wrong:
        # `.cpu()` makes a copy here, as on a GPU, so a device mistake can cause a wrong value.
        raise Wrong(str(wrong), "", *_explanation(watch.mistakes)) from None
    finally:
        current_watch.reset(token)
    if explanation := _explanation(watch.mistakes):
        raise Wrong(NOT_ON_GPUS, "", *explanation)


def _explanation(mistakes: list[DeviceMistake]) -> list[str]:
    """Explain the first mistake that is certain, if there is one."""
    if not (certain := [mistake for mistake in mistakes if mistake.is_certain]):
        return []
    # A result on the host is often the consequence of a mistake that names a better line.
    mistake = min(certain, key=lambda each: each.fault is Fault.RESULT)
    lines = [f"On a GPU, {_PROBLEMS[mistake.fault]}."]
    if mistake.created:
        lines.append(f"put on the CPU at {describe_line(mistake.created)}")
    if mistake.used and mistake.used != mistake.created:
        lines.append(f"used at {describe_line(mistake.used)}")
    if mistake.fault is Fault.NUMPY:
        return [*lines, "Call `.cpu()` first, or compute with PyTorch."]
    if mistake.created and ".cpu()" in mistake.created.text:
        return [*lines, "Remove `.cpu()`, or move the tensor back with `.to(x.device)`."]
    return [*lines, _CREATE_HINT if mistake.created else _INPUT_HINT]


def describe_line(line: WatchedLine) -> str:
    """Format a line of an answer, with its cell or file."""
    origin, _ = caller_context()
    where = origin.label(line.filename) or short_name(line.filename)
    return f"{where}, line {line.number}:  {line.text}".rstrip(": ")
