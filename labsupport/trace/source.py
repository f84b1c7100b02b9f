"""Finds the line of code that made a call, and whether the user, the course or PyTorch wrote it."""

import linecache
import re
import sys
import sysconfig
import threading
from collections.abc import Iterator
from enum import Enum, auto
from functools import cache, lru_cache
from pathlib import Path, PurePath
from types import FrameType

import torch

from labsupport.trace.events import Source

UNKNOWN = Source("", 0, "")

_PACKAGE = Path(__file__).parents[1]
_TORCH = Path(torch.__file__).parent
_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib"))
# The files of torch that only forward a call from the code that made it to the recorder. Several
# are private modules.
_RELAYS = {
    "distributed/distributed_c10d.py",
    "distributed/c10d_logger.py",
    "_ops.py",
    "_compile.py",
    "_dynamo/eval_frame.py",
    "overrides.py",
    "utils/_device.py",
    "_subclasses/fake_tensor.py",  # This and the next one are on the stack in a dry run.
    "utils/_stats.py",
}
_KERNEL_CELL = re.compile(r"ipykernel_\d+[/\\]\d+\.py$|^<.*>$")


class Owner(Enum):
    """Whose code a file is. `RELAY` is code that only forwards calls, and is skipped."""

    USER = auto()
    COURSE = auto()  # the reference code and the checks
    LAUNCHER = auto()
    TORCH = auto()
    PACKAGE = auto()  # some other installed package
    RELAY = auto()


@cache
def owner_of(filename: str) -> Owner:
    path = Path(filename)
    if path.is_relative_to(_PACKAGE):
        part = path.relative_to(_PACKAGE).parts[0]
        return {"trace": Owner.RELAY, "launch": Owner.LAUNCHER}.get(part, Owner.COURSE)
    if path.is_relative_to(_TORCH):
        return Owner.RELAY if path.relative_to(_TORCH).as_posix() in _RELAYS else Owner.TORCH
    if "site-packages" in path.parts or "dist-packages" in path.parts:
        return Owner.PACKAGE
    if path.is_relative_to(_STANDARD_LIBRARY) or filename.startswith("<frozen"):
        return Owner.RELAY
    return Owner.USER


def callers(frame: FrameType | None) -> Iterator[FrameType]:
    """Yield `frame` and the frames that called it, innermost first."""
    while frame is not None:
        yield frame
        frame = frame.f_back


def is_library_call(frame: FrameType) -> bool:
    """Whether PyTorch's own code, such as DDP, made the call that `frame` is part of."""
    for caller in callers(frame):
        owner = owner_of(caller.f_code.co_filename)
        if owner is not Owner.RELAY:
            return owner is Owner.TORCH
    return True  # a C++ thread


def locate(frame: FrameType, thread: int) -> Source:
    """Return the innermost line of the user's code on the stack.

    If there is none, use the course's code, then that of an installed package, and then PyTorch's.
    `thread` identifies the thread that the call belongs to.
    """
    found = _best_frame(frame)
    if found is None and thread != threading.get_ident():
        # On CUDA, backward runs on a thread whose stack lacks the line that called it.
        found = _best_frame(sys._current_frames().get(thread))
    if found is None:
        in_torch = (f for f in callers(frame) if owner_of(f.f_code.co_filename) is Owner.TORCH)
        found = next(in_torch, None)
    return _source(found.f_code.co_filename, found.f_lineno) if found else UNKNOWN


def _best_frame(innermost: FrameType | None) -> FrameType | None:
    first: dict[Owner, FrameType] = {}
    for frame in callers(innermost):
        owner = owner_of(frame.f_code.co_filename)
        if owner is Owner.USER:
            return frame
        if owner is Owner.LAUNCHER:
            break
        if owner is Owner.COURSE or owner is Owner.PACKAGE:
            first.setdefault(owner, frame)
    return first.get(Owner.COURSE) or first.get(Owner.PACKAGE)


@lru_cache(maxsize=4096)
def _source(filename: str, line: int) -> Source:
    return Source(_short_name(filename), line, linecache.getline(filename, line).strip())


def _short_name(filename: str) -> str:
    path = PurePath(filename)
    if path.is_relative_to(_PACKAGE):
        return path.relative_to(_PACKAGE.parent).as_posix()
    return "" if _KERNEL_CELL.search(filename) else path.name
