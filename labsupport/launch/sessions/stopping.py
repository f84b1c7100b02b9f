"""Ending a failed or interrupted cell so that the session's process groups stay usable.

A group is usable if no rank has made a call that its peers have not. Interrupting every rank at
once would rarely leave it so, because one rank is usually a call ahead. So the ranks are paused
first. Those that are behind then advance, call by call, until nobody waits for anybody. Only then
are they all stopped.
"""

from __future__ import annotations

import time
from collections.abc import Callable

from labsupport.launch.sessions.control import ADVANCE, STOP
from labsupport.launch.supervisor import Supervisor
from labsupport.trace import hangs

PATIENCE_SECONDS, SILENT_SECONDS = 10, 0.5
STOPPING = "Stopping the ranks. Another interrupt ends them at once, but loses the session."
POLL_SECONDS = 0.01


def stop_cell(
    supervisor: Supervisor, pause: Callable[[int], None], send: Callable[[int, bytes], None]
) -> str | None:
    """End the cell on every rank. If the session cannot continue, return the reason."""
    job, ranks = supervisor.job, supervisor.ranks
    answered: dict[int, int] = {}
    deadline, stopped = time.monotonic() + PATIENCE_SECONDS, False
    while time.monotonic() < deadline:
        supervisor.collect()
        if supervisor.exits or not supervisor.engine.alive():
            return "a rank has died"
        running = supervisor.running()
        pauses = {rank: job.read(rank, "paused") for rank in running}
        paused = [rank for rank in running if pauses[rank] != answered.get(rank)]
        # A rank that failed is idle once its GPU has finished the work that was queued.
        failed = set(ranks) - set(supervisor.ended("finished"))
        if all(f"{rank}.idle" in supervisor.reports for rank in failed):
            usable = all(job.read(rank, "idle") for rank in failed)
            return unfinished_calls(supervisor) if usable else "a rank cannot use its device"
        if not stopped:
            for rank in set(running) - set(paused):
                if supervisor.is_ready(rank):
                    pause(rank)
            behind = hangs.ranks_behind(job.trace)
            at_prompt = supervisor.turns.stopped(running)
            if unable := {rank for rank in behind if rank not in running or rank in at_prompt}:
                return hangs.left_unfinished(unable)
            stopped = paused == running and not behind
            for rank in paused if stopped else behind.intersection(paused):
                answered[rank] = pauses[rank]
                send(rank, STOP if stopped else ADVANCE)
        if time.monotonic() > deadline - PATIENCE_SECONDS + SILENT_SECONDS:
            supervisor.screen.preview([STOPPING])
        time.sleep(POLL_SECONDS)
    return f"its ranks could not be stopped within {PATIENCE_SECONDS} s"


def unfinished_calls(supervisor: Supervisor) -> str | None:
    """Once every rank has ended a cell, return the reason if its groups cannot be used again."""
    if len({outcome["groups"] for outcome in supervisor.outcomes.values()}) > 1:
        return "its ranks have created different numbers of process groups"
    return hangs.out_of_step(supervisor.job.trace)
