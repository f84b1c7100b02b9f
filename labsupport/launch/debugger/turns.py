"""The launcher's side of a breakpoint: stopped ranks take turns at the one prompt."""

from __future__ import annotations

import contextlib
import math
import signal
import threading
import time
from collections.abc import Iterator
from typing import Any

from labsupport.launch.debugger.prompt import HELP, QUIT
from labsupport.launch.job import Job
from labsupport.launch.output import Relay
from labsupport.launch.screen import Screen
from labsupport.trace.reports import name_ranks

# Ranks reach a breakpoint at slightly different times. Waiting for them makes the order repeatable.
GATHER_SECONDS = 0.3
# A rank keeps its turn while it steps. If a step takes longer than this, the rank may be waiting
# for another stopped rank, which therefore gets a turn.
STEP_SECONDS = 1.0
CONTINUE = ("c", "cont", "continue")


class QuitAtPrompt(KeyboardInterrupt):
    """The student typed `q`."""


class Turns:
    """Passes commands from the student to one stopped rank at a time."""

    def __init__(self, job: Job, screen: Screen) -> None:
        self.job, self.screen = job, screen
        self.failed: set[int] = set()  # the ranks whose failure has been announced
        self.current: int | None = None
        self.has_turn_until = -math.inf
        self.waiting_since: float | None = None
        self.detached = False

    def stopped(self, ranks: list[int]) -> dict[int, dict[str, Any]]:
        """The prompts of those of `ranks` that are waiting for a command."""
        reports = self.job.reports()
        prompts = {r: self.job.read(r, "prompt") for r in ranks if f"{r}.prompt" in reports}
        return {r: p for r, p in prompts.items() if f"{r}.{p['answer']}" not in reports}

    def in_use(self, ranks: list[int]) -> bool:
        """Whether one of `ranks` is stopped, or is carrying out a command."""
        is_stepping = self.current in ranks and time.monotonic() < self.has_turn_until
        return is_stepping or bool(self.stopped(ranks))

    def serve(self, ranks: list[int], failed: list[int], relay: Relay, deadline: float) -> None:
        """Get one command for a stopped rank, if it is time to.

        `deadline` is the instructor's limit, which also holds while the prompt is open.
        """
        stopped = self.stopped(ranks)
        if not stopped or (rank := self.choose(list(stopped), len(stopped) == len(ranks))) is None:
            return
        command = "detach"
        if not self.detached:
            relay.flush()
            lines = [*self.announce(rank, list(stopped)), *stopped[rank]["lines"]]
            if new := set(failed) - self.failed:
                self.failed |= new
                lines.insert(0, f"{name_ranks(new).capitalize()} failed. Type `c` for the report.")
            try:
                with _interrupted_at(deadline):
                    command = self.screen.ask(lines, stopped[rank]["prompt"])
            except KeyboardInterrupt:
                if time.monotonic() < deadline:
                    raise
                return
        if command.strip() in QUIT:
            raise QuitAtPrompt
        self.detached = command.strip() == "detach"
        self.job.report(rank, stopped[rank]["answer"], command)
        self.current, self.waiting_since = rank, None
        steps = command.strip() not in (*CONTINUE, "detach")
        self.has_turn_until = time.monotonic() + STEP_SECONDS if steps else -math.inf

    def choose(self, stopped: list[int], everyone: bool) -> int | None:
        """The rank whose turn it is, or None if it is better to wait a moment."""
        now = time.monotonic()
        if self.detached:
            return stopped[0]
        if now < self.has_turn_until:
            return self.current if self.current in stopped else None
        self.waiting_since = self.waiting_since or now
        if not everyone and now - self.waiting_since < GATHER_SECONDS:
            return None
        return next((r for r in stopped if self.current is None or r > self.current), stopped[0])

    def announce(self, rank: int, stopped: list[int]) -> list[str]:
        if rank == self.current:
            return []
        others = [other for other in stopped if other != rank]
        queue = f" Waiting for a turn: {name_ranks(others)}." if others else ""
        return [f"Rank {rank} has stopped.{queue}", *([HELP] if self.current is None else [])]


@contextlib.contextmanager
def _interrupted_at(deadline: float) -> Iterator[None]:
    """Interrupt the main thread at `deadline`. Nothing else can end its wait for input."""
    if deadline == math.inf:
        yield
        return
    target = (threading.get_ident(), signal.SIGINT)
    timer = threading.Timer(deadline - time.monotonic() + 0.01, signal.pthread_kill, target)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
