"""Python's debugger, adapted to show only the student's frames and to talk through a function."""

from __future__ import annotations

import io
import pdb
import re
import sys
from collections.abc import Callable
from types import FrameType, TracebackType
from typing import TYPE_CHECKING, Any

from labsupport.launch import tracebacks

if TYPE_CHECKING:
    _Pdb = pdb.Pdb
else:  # A kernel replaces `pdb.Pdb` with IPython's subclass, which reads its own input.
    _Pdb = next(base for base in pdb.Pdb.__mro__ if base.__module__ == "pdb")

Ask = Callable[[list[str], str], str]
"""Shows lines of output and then a prompt, and returns the command that the student types."""

QUIT = ("q", "quit", "exit")
HELP = (
    "Type `p NAME` to print, `n` for the next line, `c` to continue, `detach` to skip all "
    "breakpoints, `q` to stop, or `h` for help."
)
_STATEMENT = re.compile(r"\w+([.\[]|\s*[-+*/@]?=)")
MAX_CHARACTERS = 20_000  # of the output of one command


class _Console(io.StringIO):
    """pdb's input and output. Output is collected, and shown together with the next prompt."""

    def __init__(self, ask: Ask) -> None:
        super().__init__()
        self.ask = ask

    def readline(self, size: int | None = -1, /) -> str:  # type: ignore[override]
        output, _, prompt = self.getvalue().rpartition("\n")
        self.seek(0)
        self.truncate()
        if len(output) > MAX_CHARACTERS:
            output = f"{output[:MAX_CHARACTERS]} … ({len(output):,} characters in all)"
        return self.ask(output.splitlines(), prompt) + "\n"


class Debugger(_Pdb):
    """A pdb that never stops in, or lists, the frames of PyTorch and of the launcher."""

    def __init__(self, ask: Ask, prompt: str, label: Callable[[str], str | None]) -> None:
        """`label` maps the file name of a cell's code to a name such as `cell [7]`."""
        console = _Console(ask)
        super().__init__(stdin=console, stdout=console, nosigint=True)
        self.prompt, self.label = prompt, label

    def canonic(self, filename: str) -> str:
        return filename if filename in tracebacks.REGISTERED else super().canonic(filename)

    def stop_here(self, frame: FrameType) -> bool:
        return tracebacks.is_shown(frame.f_code.co_filename) and super().stop_here(frame)

    def get_stack(
        self, f: FrameType | None, t: TracebackType | None
    ) -> tuple[list[tuple[FrameType, int]], int]:
        stack, _ = super().get_stack(f, t)
        shown = [entry for entry in stack if tracebacks.is_shown(entry[0].f_code.co_filename)]
        return shown or stack, len(shown or stack) - 1

    def format_stack_entry(self, frame_lineno: tuple[FrameType, int], lprefix: str = ": ") -> str:
        frame, line = frame_lineno
        filename = frame.f_code.co_filename
        entry = tracebacks.describe((filename, line, frame.f_code.co_name))
        if label := self.label(filename):
            entry = entry.replace(tracebacks.short_name(filename), label, 1)
        if "__return__" in frame.f_locals:
            entry += f"\n  returns {frame.f_locals['__return__']!r}"
        return entry

    # A cell runs as two pieces of code, its statements and its last expression. Stepping goes
    # straight from one to the other.
    def user_call(self, frame: FrameType, argument_list: None) -> None:
        if frame.f_code.co_name != "<module>":
            super().user_call(frame, argument_list)

    def user_return(self, frame: FrameType, return_value: Any) -> None:
        if frame.f_code.co_name != "<module>":
            super().user_return(frame, return_value)

    def precmd(self, line: str) -> str:
        """Treat `q.shape` and `n = 5` as Python, although `q` and `n` are also commands."""
        return super().precmd(f"!{line}" if _STATEMENT.match(line) else line)

    def do_interact(self, arg: str) -> None:
        self.error("This prompt already runs Python statements, one line at a time.")

    def _cmdloop(self) -> None:
        self.cmdloop()  # pdb would ignore an interrupt, but here it must end the cell.

    if sys.version_info < (3, 13):
        # Stop on the line of the breakpoint, as later versions do, and not on the next line.
        def set_trace(self, frame: FrameType | None = None) -> None:
            assert frame is not None
            frame.f_trace_opcodes = True
            super().set_trace(frame)

        def trace_dispatch(self, frame: FrameType, event: str, arg: Any) -> Any:
            frame.f_trace_opcodes = False
            return super().trace_dispatch(frame, "line" if event == "opcode" else event, arg)
