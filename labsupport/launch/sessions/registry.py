"""The list of this process's sessions, and the `%sessions` command that shows it."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

from labsupport.launch.errors import LaunchError
from labsupport.launch.options import Options

if TYPE_CHECKING:
    from labsupport.launch.sessions.session import Session

OPEN: dict[str, Session] = {}
ENDED: dict[str, str] = {}
"""For each session that ended between two cells, the message to show when it is next named."""


def gpus_held() -> dict[str, int]:
    """The number of GPUs of each open session that has any."""
    return {name: each.where.gpus for name, each in OPEN.copy().items() if each.where.gpus}


def require_usable(name: str, options: Options, saves: bool) -> None:
    """Raise `LaunchError` unless a session can have this name and run a cell with these options."""
    if not re.fullmatch(r"\w[\w.-]*", name):
        raise LaunchError(f"--session needs a name of letters, digits, _, . or -, not {name!r}.")
    conflicts = {
        "--dry-run, whose ranks are not real": options.dry_run,
        "--record off, because it must check that the ranks' calls match": options.record == "off",
        "several nodes or Slurm": options.nodes.slurm or options.nodes.joins,
        "--max-restarts, because a restart would lose its variables": options.max_restarts,
        "--save, because the script would lack the session's earlier cells": saves,
    }
    for conflict, is_asked in conflicts.items():
        if is_asked:
            raise LaunchError(f"A session cannot be used with {conflict}.\n  Remove one of them.")


def command(words: list[str]) -> list[str]:
    """Carry out `%sessions`, and return the lines to print."""
    if words and words[0] != "--close":
        raise LaunchError(f"%sessions: unknown option {words[0]}. Use `%sessions --close NAME`.")
    for session in OPEN.copy().values():
        session.close_if_dead()
    sessions = OPEN.copy()
    if not words:
        lines = [session.describe() for session in sessions.values()] or ["No session is open."]
        return [*lines, *ENDED.values()]
    lines = []
    for name in words[1:] or sessions:
        ENDED.pop(name, None)
        if name in sessions:
            sessions[name].close()
            lines.append(f"Closed session {name}.")
        else:  # This is no error, so that a cell can begin by closing a session that may be open.
            others = f" The open sessions are: {', '.join(OPEN)}." if OPEN else ""
            lines.append(f"Session {name} is not open.{others}")
    return lines or ["No session is open."]
