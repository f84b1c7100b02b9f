"""A session's rank between cells, and while a cell is being stopped.

The launcher sends commands of one byte through a named pipe. See `stopping` for their purpose.
"""

from __future__ import annotations

import itertools
import os
import signal
import sys
from types import FrameType
from typing import Any

import torch

from labsupport.launch.job import Job
from labsupport.trace import hangs
from labsupport.trace.source import Owner, callers, owner_of

RUN, ADVANCE, STOP = b"r", b"a", b"s"
PAUSE = signal.SIGUSR2
_PROGRAM = (Owner.USER, Owner.COURSE, Owner.PACKAGE)


class CellStopped(BaseException):
    """Ends a cell. The program cannot catch it by accident, as it could a `KeyboardInterrupt`."""


class RankControl:
    """Obeys the launcher's commands."""

    def __init__(self, job: Job, rank: int) -> None:
        self.job, self.rank = job, rank
        self.commands = os.open(job.file(rank, "commands"), os.O_RDWR)
        self.pauses = itertools.count(1)
        self.is_pausing = False
        self.advancing_from: object = None  # the state of the rank's log when it last paused
        signal.signal(PAUSE, self.on_signal)

    def wait_for_cell(self, device: torch.device | None, finished: bool) -> bool:
        """Wait for the next cell. Return False if this rank cannot run another."""
        sys.settrace(None)
        if not finished:
            usable = device is not None and _can_synchronize(device)
            self.job.report(self.rank, "idle", usable)
            if not usable:
                return False
        while os.read(self.commands, 1) != RUN:
            pass
        self.is_pausing, self.advancing_from = False, None
        return True

    def on_signal(self, _: int, frame: FrameType | None) -> None:
        """Pause now, or at the program's next line if the rank is inside PyTorch.

        An exception in there could separate a call from its record, or split a batch of sends.
        """
        stack = list(callers(frame))
        program = [each for each in stack if owner_of(each.f_code.co_filename) in _PROGRAM]
        if self.is_pausing or not program:
            return
        self.is_pausing = True
        inner = [each.f_globals.get("__name__", "") for each in stack[: stack.index(program[0])]]
        if not any(name.startswith(("torch", "labsupport.trace")) for name in inner):
            self.pause()
        for each in program:
            each.f_trace = self.on_line
        sys.settrace(lambda *_: None)  # New calls are not traced, so they run to their end.

    def on_line(self, frame: FrameType, event: str, argument: Any) -> Any:
        if event == "line" and self.log_state() != self.advancing_from:
            self.pause()
        return self.on_line

    def log_state(self) -> object:
        return hangs.log_states(self.job.trace).get(self.rank, ())

    def pause(self) -> None:
        """Wait to be stopped, or to be told to run until this rank has communicated again."""
        self.job.report(self.rank, "paused", next(self.pauses))
        if os.read(self.commands, 1) == STOP:
            raise CellStopped
        self.advancing_from = self.log_state()


def _can_synchronize(device: torch.device) -> bool:
    """Wait for the work that a failed cell has queued. Most CUDA errors are permanent."""
    try:
        if device.type == "cuda":
            torch.cuda.synchronize()
    except RuntimeError:
        return False
    return True
