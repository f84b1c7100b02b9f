"""The destinations of a run's output. The one for a notebook is `notebook.NotebookScreen`."""

from __future__ import annotations

import os
import shutil
import sys
import threading
from collections import deque
from typing import Any

LINES_BEFORE_PROMPT = 20


def is_grading() -> bool:
    """Whether this kernel is grading a notebook. nbgrader and our grader set this."""
    return bool(os.environ.get("NBGRADER_EXECUTION"))


def may_prompt() -> bool:
    """Only the main thread may wait for input, because only it can be interrupted."""
    return threading.current_thread() is threading.main_thread() and not is_grading()


class Screen:
    """The interface for showing a run's output. This base class discards everything."""

    truncates_output = False
    keeps_timings = True

    @property
    def can_ask(self) -> bool:
        """Whether somebody can answer a prompt."""
        return False

    def ask(self, lines: list[str], prompt: str) -> str:
        """Show lines and a debugger's prompt, and return the command that is typed."""
        if lines:
            self.write(lines)
        try:
            return input(prompt)
        except EOFError:
            return "quit"

    def write(self, lines: list[str]) -> None:
        """Append lines to the permanent output."""

    def show(self, bundle: dict[str, Any]) -> None:
        """Append a rich output, given as a dictionary from MIME type to data."""

    def preview(self, lines: list[str]) -> None:
        """Replace the temporary lines, which are shown only while the run is in progress."""

    def status(self, lines: list[str]) -> None:
        """Show what the run is waiting for. An empty list means that the wait is over."""
        self.preview(lines)


class Quiet(Screen):
    """Shows only what would otherwise look like a hang: the status of a wait, and a prompt."""

    def __init__(self, screen: Screen) -> None:
        self.screen = screen
        self.unseen: deque[str] = deque(maxlen=LINES_BEFORE_PROMPT)

    @property
    def can_ask(self) -> bool:
        return self.screen.can_ask

    def write(self, lines: list[str]) -> None:
        self.unseen += lines

    def ask(self, lines: list[str], prompt: str) -> str:
        lines = [*self.unseen, *lines]
        self.unseen.clear()
        return self.screen.ask(lines, prompt)

    def status(self, lines: list[str]) -> None:
        self.screen.status(lines)


class Terminal(Screen):
    """Prints to standard output. Previews are shown only if that is a terminal."""

    def __init__(self) -> None:
        self.previewed = 0

    @property
    def can_ask(self) -> bool:
        return may_prompt() and sys.stdin is not None and sys.stdin.isatty()

    def write(self, lines: list[str]) -> None:
        self.preview([])
        encoding = sys.stdout.encoding or "utf-8"
        print("\n".join(lines).encode(encoding, "replace").decode(encoding), flush=True)

    def show(self, bundle: dict[str, Any]) -> None:
        self.write([bundle.get("text/plain", "<rich output>")])

    def status(self, lines: list[str]) -> None:
        if sys.stdout.isatty():
            self.preview(lines)
        elif lines:
            print(*lines, sep="\n", file=sys.stderr, flush=True)

    def preview(self, lines: list[str]) -> None:
        if not sys.stdout.isatty() or not (lines or self.previewed):
            return
        # The cursor can only go back over lines that neither wrapped nor scrolled away.
        columns, rows = shutil.get_terminal_size()
        lines = [line.expandtabs()[: columns - 1] for line in lines[-max(1, rows - 2) :]]
        erase = f"\x1b[{self.previewed}F\x1b[J" if self.previewed else ""
        print(erase + "".join(f"{line}\n" for line in lines), end="", flush=True)
        self.previewed = len(lines)
