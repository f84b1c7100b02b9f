"""A session from its first cell until it is closed, is lost or expires."""

from __future__ import annotations

import contextlib
import math
import os
import threading
import time
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import psutil

from labsupport.launch.attempt import Run, run_job
from labsupport.launch.cell import TorchrunCell
from labsupport.launch.engines import close_spare_servers, start_fork_server
from labsupport.launch.errors import LaunchError, report
from labsupport.launch.job import Job, Spec
from labsupport.launch.options import Limits, Options
from labsupport.launch.placement import count
from labsupport.launch.reservation import debugging_options, reserve
from labsupport.launch.run import launch
from labsupport.launch.screen import Screen
from labsupport.launch.serialization import Origin, SerializedProgram
from labsupport.launch.sessions import control, stopping
from labsupport.launch.sessions.registry import ENDED, OPEN
from labsupport.launch.sessions.variables import SessionVariables
from labsupport.launch.settings import load_settings

if TYPE_CHECKING:
    from labsupport.launch.supervisor import Supervisor

GONE = "Its variables are gone, so run again the cells that created them."
HALF_DONE = "If a training step was cut short, create the model and optimizer again."
INTERRUPTED = "it was interrupted again before its ranks had stopped"
_started_with: dict[str, Options] = {}


def run_cell(
    name: str,
    cell: TorchrunCell,
    options: Options,
    origin: Origin,
    screen: Screen,
    hints: Mapping[str, str],
) -> Run:
    """Run a cell in the session `name`, which is started if it is not open."""
    session = OPEN.get(name) or Session(name)
    with session.lock:
        session.close_if_dead()
        if session.is_open or not session.cells:
            return session.run(cell, options, origin, screen, hints)
    return run_cell(name, cell, options, origin, screen, hints)  # It has just ended.


def _options_to_start(name: str, options: Options) -> Options:
    """The options for a new session. If a cell names no ranks, it gets those of the last one.

    The session waits for GPUs even if its first cell measures nothing, because a later one may.
    """
    if options.nproc_per_node is None and (before := _started_with.get(name)):
        device = before.device if options.device == "auto" else options.device
        options = replace(options, nproc_per_node=before.nproc_per_node, device=device)
    return replace(options, wait_for_gpus=True)


class Session:
    """Ranks that run one cell after another, and what they hold: a fork server and any GPUs."""

    # These are set when the first cell opens the session.
    job: Job
    spec: Spec
    lease_limits: Limits

    def __init__(self, name: str) -> None:
        self.name = name
        self.variables = SessionVariables()
        self.resources = contextlib.ExitStack()
        # A timer's thread closes a session that has expired, but never in the middle of a cell.
        self.lock = threading.RLock()
        self.timer: threading.Timer | None = None
        self.cells = 0
        self.used = time.monotonic()
        self.outcomes: list[dict[str, Any]] = []
        self.changed: list[str] = []
        self.processes: dict[int, psutil.Process] = {}

    @property
    def is_open(self) -> bool:
        return OPEN.get(self.name) is self

    def run(
        self,
        cell: TorchrunCell,
        options: Options,
        origin: Origin,
        screen: Screen,
        hints: Mapping[str, str],
    ) -> Run:
        if self.is_open:
            self.require_same_ranks(options)
        else:
            options = _options_to_start(self.name, options)
        self.changed = self.variables.changed(origin)
        program, before = self.variables.pack(cell, origin, self.changed), self.cells
        try:
            return launch(program, options, screen, hints, self._run)
        finally:
            if self.is_open and self.cells > before:
                self.variables.update(cell, program, origin, self.outcomes)
                self.used = time.monotonic()
                self.set_timer()

    def require_same_ranks(self, options: Options) -> None:
        ranks, device = self.where.world_size, self.where.device
        if options.nproc_per_node not in (None, ranks) or options.device not in ("auto", device):
            raise LaunchError(
                report(
                    f"Session {self.name} has {count(ranks, 'rank')} on {device}, and this cell "
                    "asks for others.",
                    "Leave out -n and --device, use another name, or close it first with "
                    f"`%sessions --close {self.name}`.",
                )
            )

    def _run(
        self, program: SerializedProgram, options: Options, screen: Screen, hints: Mapping[str, str]
    ) -> Run:
        self.settings = load_settings()
        if self.is_open:
            screen.write([str(replace(self.where, reason=f"session {self.name}"))])
            if names := ", ".join(sorted(self.changed)):
                screen.write([f"Changed in the notebook, and so sent again: {names}"])
            self.spec = replace(self.spec, record=options.record, sources=program.sources)
            self.spec = replace(self.spec, **debugging_options(screen), environ={})
            start = partial(self.resume, program)
        else:
            self.open(program, options, screen)
            start = partial(self.engine.start, self.job)
        # GPUs are leased once, so the limit per run holds for the whole of such a session.
        limits = self.lease_limits if self.where.gpus else Limits.from_now(None, self.settings)
        self.variables.sources |= program.sources
        self.cells += 1
        self.loss: str | None = INTERRUPTED  # until `end_cell` knows better
        try:
            return run_job(
                self.job,
                replace(program, sources=self.variables.sources),
                replace(self.spec, sources=self.variables.sources),
                self.engine,
                replace(limits, timeout=options.timeout),
                screen,
                hints,
                start,
                self.end_cell,
            )
        finally:
            if self.loss:
                self.close()

    def open(self, program: SerializedProgram, options: Options, screen: Screen) -> None:
        if message := ENDED.pop(self.name, None):
            screen.write([f"{message} {GONE}"])
        with contextlib.ExitStack() as stack:
            reserved = stack.enter_context(reserve(program, options, screen))
            self.engine, self.where = reserved.engine, reserved.where
            self.spec, self.lease_limits = replace(reserved.spec, session=True), reserved.limits
            self.job = Job.create(self.spec, program.data, None)
            stack.callback(self.job.remove)
            stack.callback(self.engine.stop)  # This kills the ranks, before the lease ends.
            self.pipes = {}
            for rank in self.spec.ranks:
                os.mkfifo(path := self.job.file(rank, "commands"))
                self.pipes[rank] = os.open(path, os.O_RDWR)
                stack.callback(os.close, self.pipes[rank])
            self.resources = stack.pop_all()
        OPEN[self.name], _started_with[self.name] = self, options
        screen.write([f"Started session {self.name}. End it with `%sessions --close {self.name}`."])
        if self.engine.name == "fork":
            start_fork_server()  # for other cells, because this one stays busy

    def resume(self, program: SerializedProgram) -> None:
        self.job.reuse(self.spec, program.data)
        for rank in self.spec.ranks:
            self.send(rank, control.RUN)

    def send(self, rank: int, command: bytes) -> None:
        os.write(self.pipes[rank], command)

    def pause(self, rank: int) -> None:
        with contextlib.suppress(psutil.NoSuchProcess):
            if rank not in self.processes:
                self.processes[rank] = psutil.Process(self.job.read(rank, "started"))
            self.processes[rank].send_signal(control.PAUSE)

    def end_cell(self, supervisor: Supervisor, succeeded: bool) -> tuple[bool, str]:
        """Bring the ranks to rest. Return whether they stay, and what to tell the student."""
        if succeeded and not supervisor.ended("exited"):
            self.loss = stopping.unfinished_calls(supervisor)
        elif supervisor.deadlocked:
            self.loss = "its ranks cannot leave the calls that they are in"
        elif self.where.gpus and time.monotonic() > self.lease_limits.deadline:
            self.loss = "it reached the time limit"
        else:
            with contextlib.suppress(KeyboardInterrupt):
                self.loss = stopping.stop_cell(supervisor, self.pause, self.send)
        if self.loss:
            return False, f"Session {self.name} was lost: {self.loss}. {GONE}"
        self.outcomes = list(supervisor.outcomes.values())
        return True, "" if succeeded else f"Session {self.name} is still open. {HALF_DONE}"

    def set_timer(self) -> None:
        """Close the session when it has been idle for too long, or its lease has ended."""
        if self.timer:
            self.timer.cancel()
        if (expiry := self.expiry()[0]) < math.inf:
            self.timer = threading.Timer(expiry - time.monotonic(), self.expire)
            self.timer.daemon = True
            self.timer.start()

    def expiry(self) -> tuple[float, str]:
        """When the session will be closed unless another cell runs, and why."""
        settings, limits = self.settings, [(math.inf, "")]
        if settings.shared:
            minutes = settings.session_idle_minutes
            limits.append((self.used + 60 * minutes, f"it was idle for {minutes:g} minutes"))
        if self.where.gpus:
            reason = "it had held its GPUs for the longest time that this machine allows"
            limits.append((self.lease_limits.deadline, reason))
        return min(limits)

    def expire(self) -> None:
        with self.lock:
            if self.is_open and self.timer is threading.current_thread():
                ENDED[self.name] = f"Session {self.name} was closed, because {self.expiry()[1]}."
                self.close()

    def close_if_dead(self) -> None:
        with self.lock:
            reports = self.job.reports() if self.is_open else set()
            died = any(name.endswith(".exit") for name in reports)
            if self.is_open and (died or not reports or not self.engine.alive()):
                ENDED[self.name] = f"Session {self.name} was lost, because a rank was killed."
                self.close()

    def close(self) -> None:
        """Kill the ranks and release their GPUs."""
        with self.lock:
            if self.timer:
                self.timer.cancel()
            try:
                self.resources.close()
                close_spare_servers()
            finally:
                if self.is_open:
                    del OPEN[self.name]

    def describe(self) -> str:
        """The session's line in the output of `%sessions`."""
        now, (expiry, _) = time.monotonic(), self.expiry()
        state = f"{count(self.cells, 'cell')}, idle for {(now - self.used) / 60:.0f} min"
        if expiry < math.inf:
            state += f", closes in {math.ceil((expiry - now) / 60)} min"
        names = ", ".join(sorted(self.variables.own)) or "none"
        return report(f"{self.name}: {replace(self.where, reason=state)}", f"variables: {names}")
