"""Making `breakpoint()`, `pdb.set_trace()` and `dist.breakpoint()` open a prompt."""

from __future__ import annotations

import pdb
import sys
import threading
import time
import uuid
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import FrameType
from typing import Any

import torch.distributed as dist

from labsupport.launch.debugger.prompt import HELP, QUIT, Ask, Debugger
from labsupport.launch.errors import RunInterrupted
from labsupport.launch.job import Job
from labsupport.launch.screen import Screen
from labsupport.trace.hooks import replaced

POLL_SECONDS = 0.02
NOBODY = (
    "The code stopped at a breakpoint, but nobody can answer the debugger's prompt here, as under "
    "nbval or grading.\nRemove the breakpoint, or run the code in a notebook or a terminal."
)


class BreakpointError(RuntimeError):
    """A breakpoint was reached where no prompt can be shown."""


class _LiveDebugger(Debugger):
    """The prompt of a program that is still running."""

    detached = False
    then: Callable[[], object] | None = None
    """Called once, when the program resumes."""
    one_thread = threading.RLock()

    def interaction(self, frame: FrameType | None, traceback: Any) -> None:
        with self.one_thread:
            super().interaction(frame, traceback)
        if then := self.then:
            self.then = None
            then()

    def do_detach(self, argument: str) -> bool | None:
        """detach
        Continue, and skip every later breakpoint of this run, on all ranks.
        """
        self.detached = True
        self.clear_all_breaks()
        return self.do_continue("")


class _Breakpoints:
    """What the breakpoints of one run do."""

    active: _Breakpoints

    def __init__(self, ask: Ask | None, prompt: str, label: Callable[[str], str | None]) -> None:
        self.ask, self.prompt, self.label = ask, prompt, label
        self.debugger: _LiveDebugger | None = None
        self.visits: Counter[object] = Counter()

    def stop(self, frame: FrameType, then: Callable[[], object] | None = None) -> None:
        if self.ask is None:
            raise BreakpointError(NOBODY)
        self.debugger = self.debugger or _LiveDebugger(self.ask, self.prompt, self.label)
        if not self.debugger.detached:
            self.debugger.then = then
            self.debugger.set_trace(frame)
        elif then:
            then()

    def stop_one_rank(self, caller: FrameType, rank: int, skip: int) -> None:
        if not dist.is_initialized():
            self.stop(caller)
            return
        if not 0 <= rank < dist.get_world_size():
            raise ValueError(f"dist.breakpoint was given rank {rank}, but there is no such rank.")
        self.visits[caller.f_code, caller.f_lineno] += 1
        if self.visits[caller.f_code, caller.f_lineno] <= skip:
            return
        if rank == dist.get_rank():
            self.stop(caller, then=dist.barrier)
        else:
            dist.barrier()

    @contextmanager
    def installed(self) -> Iterator[None]:
        tracer = sys.gettrace()
        try:
            # Python's own hook calls `pdb.set_trace`, unless PYTHONBREAKPOINT says otherwise.
            with (
                replaced(sys, "breakpointhook", sys.__breakpointhook__),
                replaced(pdb, "set_trace", set_trace),
                replaced(dist, "breakpoint", dist_breakpoint),
                replaced(_Breakpoints, "active", self),
            ):
                yield
        finally:
            if self.debugger:
                self.debugger.clear_all_breaks()
                sys.settrace(tracer)


def set_trace(*_: Any, **__: Any) -> None:
    """Replaces `pdb.set_trace`."""
    _Breakpoints.active.stop(sys._getframe(1))


def dist_breakpoint(rank: int = 0, skip: int = 0, timeout_s: float | None = None) -> None:
    """Replaces `dist.breakpoint`: all ranks call it, one stops, and the others wait for it."""
    _Breakpoints.active.stop_one_rank(sys._getframe(1), rank, skip)


def in_rank(job: Job, rank: int, can_prompt: bool) -> AbstractContextManager[None]:
    """Return a context in which a breakpoint asks the launcher for its commands."""

    def ask(lines: list[str], prompt: str) -> str:
        sys.stdout.flush()
        answer = f"answer-{uuid.uuid4().hex}"
        while f"{rank}.{answer}" not in (reports := job.reports()):
            # A rank shares its prompt with the processes that it forks, such as a data loader's.
            latest = job.read(rank, "prompt")
            if latest is None or f"{rank}.{latest['answer']}" in reports:
                job.report(rank, "prompt", {"answer": answer, "lines": lines, "prompt": prompt})
            time.sleep(POLL_SECONDS)
        return job.read(rank, answer)

    return _Breakpoints(ask if can_prompt else None, f"(rank {rank}) ", lambda _: None).installed()


def in_this_process(
    screen: Screen, label: Callable[[str], str | None]
) -> AbstractContextManager[None]:
    """Return a context with the same prompt for an answer that a check calls without ranks."""
    if threading.current_thread() is not threading.main_thread():
        return nullcontext()  # The hooks are global, and checks in threads may overlap.
    introduction = [HELP]
    stdout = sys.stdout  # A check may capture what the answer prints.

    def ask(lines: list[str], prompt: str) -> str:
        with replaced(sys, "stdout", stdout):
            command = screen.ask([*introduction, *lines], prompt)
        introduction.clear()
        if command.strip() in QUIT:
            raise RunInterrupted("Stopped at the debugger's prompt.")
        return command

    return _Breakpoints(ask if screen.can_ask else None, "(Pdb) ", label).installed()
