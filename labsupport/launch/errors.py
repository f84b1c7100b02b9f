"""Errors with a self-contained message, which a notebook shows without a traceback."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from labsupport.launch.debugger.post_mortem import PostMortem
    from labsupport.trace import Trace


def report(headline: str, *details: str) -> str:
    """Format a message as a headline, with the details indented below it."""
    return "\n".join([headline, *(f"  {line}" for text in details for line in text.splitlines())])


class LabError(Exception):
    """The base class of errors that fail a cell and show only their message, with no traceback.

    IPython's `UsageError` looks the same, but nbval counts a cell that raises it as passed.
    """

    def _render_traceback_(self) -> list[str]:
        return [str(self), *getattr(self, "__notes__", [])]


class LaunchError(LabError):
    """A run could not start, for example because an option is invalid or GPUs are missing."""


class RunFailed(LabError):
    """A run failed: a rank raised an error or died, or the run deadlocked or timed out.

    Args:

    - `message`: the report of what went wrong.
    - `trace`: what the ranks did before the failure, or `None` if nothing was recorded.
    - `output`: the text that each rank printed before the failure.

    `trace` and `output` are available as attributes.
    """

    _post_mortem: PostMortem | None = None

    def __init__(
        self, message: str, trace: Trace | None = None, output: list[str] | None = None
    ) -> None:
        super().__init__(message)
        self.trace = trace
        self.output = output or []


class RunInterrupted(KeyboardInterrupt):
    """A `KeyboardInterrupt` whose message says which line each rank was on.

    It does not derive from `Exception`, so `except Exception` does not catch it.
    """

    trace: Trace | None = None
    """What the ranks did before the interrupt, if anything was recorded."""
    _post_mortem: PostMortem | None = None

    def _render_traceback_(self) -> list[str]:
        return [str(self), *getattr(self, "__notes__", [])]
