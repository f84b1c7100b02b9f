"""Python's normal start-up and shutdown steps, for a rank that is forked and later killed."""

from __future__ import annotations

import atexit
import builtins
import contextlib
import gc
import importlib.machinery
import io
import random
import sys
import threading
import weakref
from concurrent.futures import thread as thread_pools
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch

from labsupport.launch import tracebacks


def see_edited_modules() -> None:
    """Make imports load the current source of a module that the student has just edited."""
    importlib.machinery.SourceFileLoader.get_data = _get_data  # type: ignore[method-assign, assignment]


def _get_data(self: importlib.machinery.SourceFileLoader, path: str) -> bytes:
    """Read a file for the import system, but ignore cached bytecode that is older than its source.

    Python's own check misses an edit made within the same second.
    """
    cached = path != self.path and path.endswith(".pyc") and tracebacks.is_shown(self.path)
    if cached and Path(path).stat().st_mtime_ns <= Path(self.path).stat().st_mtime_ns:
        raise FileNotFoundError(path)
    return Path(path).read_bytes()


def main_module() -> dict[str, Any]:
    """Install an empty `__main__` module for the program, and return its namespace."""
    # Keep a reference to the old module, whose code is still running.
    sys.modules["__launcher__"] = sys.modules["__main__"]
    sys.modules["__main__"] = ModuleType("__main__")
    namespace = vars(sys.modules["__main__"])
    namespace["__builtins__"] = builtins
    return namespace


def seed(value: int, device: torch.device) -> None:
    """Seed every random generator. Otherwise all forked ranks would draw the same numbers."""
    random.seed(value)
    np.random.seed(value)
    torch.default_generator.manual_seed(value)
    if device.type == "cuda":
        torch.cuda.manual_seed(value)


def forget_exit_handlers() -> None:
    """Remove the inherited exit handlers: torch's take longer to run than a small program does."""
    atexit._clear()
    finalize: Any = weakref.finalize
    for handler in finalize._registry.values():
        handler.atexit = False
    finalize._registered_with_atexit = False


def join_threads(keep_pools: bool = False) -> None:
    """Wait for the program's threads and its thread pools' tasks, as Python does at exit."""
    for thread in threading.enumerate():
        pooled = thread in thread_pools._threads_queues or "Manager" in type(thread).__name__
        if not (thread.daemon or pooled or thread is threading.current_thread()):
            thread.join()
    if not keep_pools:
        thread_pools._python_exit()  # An idle worker finishes only when it is told to.


def flush_files() -> None:
    """Flush all open files, because the rank is killed by a signal and would lose their buffers."""
    kinds = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)
    for stream in (sys.stdout, sys.stderr, *(x for x in gc.get_objects() if type(x) in kinds)):
        with contextlib.suppress(OSError, ValueError, AttributeError):
            stream.flush()
