"""The frames that ranks saved when their run failed, and the two ways to look at them."""

from __future__ import annotations

import contextlib
import pickle
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from types import ModuleType, TracebackType
from typing import Any

from labsupport.launch import serialization, tracebacks
from labsupport.launch.debugger.prompt import Debugger
from labsupport.launch.errors import LabError, RunFailed, RunInterrupted
from labsupport.launch.job import Job
from labsupport.launch.notebook import caller_context
from labsupport.launch.screen import is_grading

MAX_BYTES = 256_000_000  # for all ranks together
WAIT_SECONDS = 10
HELP = "Type `p NAME` to print, `u` and `d` to change frame, `rank N` to change rank, `q` to leave."


class NotKept:
    """Stands in for a value that could not be copied out of its rank."""

    def __init__(self, what: str, reason: str) -> None:
        self.what, self.reason = what, reason

    def __reduce__(self) -> tuple[Any, ...]:
        return NotKept, (self.what, self.reason)

    def __repr__(self) -> str:
        return f"<{self.what}, not kept: {self.reason}>"


@dataclass(frozen=True)
class SavedFrame:
    position: tracebacks.Frame
    first_line: int
    module: str | None
    """The module that holds the frame's globals, or None if they are the cell's."""
    variables: dict[str, bytes]


@dataclass(frozen=True)
class SavedRank:
    frames: list[SavedFrame]
    """The student's frames, outermost first. A rank that had finished has none."""
    variables: dict[str, bytes]
    """The cell's variables."""
    tensors: bytes


@dataclass
class PostMortem:
    """What the ranks of one failed run saved. Values are loaded only when they are asked for."""

    ranks: dict[int, SavedRank | str]
    """Each rank's frames, or the reason why it has none."""
    failed: int
    sources: Mapping[str, str]
    definitions: dict[int, Any] = field(default_factory=dict)

    @classmethod
    def collect(
        cls,
        job: Job,
        ranks: list[int],
        failed: int | None,
        program: serialization.SerializedProgram,
    ) -> PostMortem:
        """Ask the ranks for their frames, and wait for them. The ranks must not be killed yet."""
        reply = f"saved-{time.monotonic_ns()}"  # A late reply must not pass for a later cell's.
        job.report("engine", "inspect", reply)
        deadline = time.monotonic() + WAIT_SECONDS

        def owes_frames(rank: int, reports: set[str]) -> bool:
            return f"{rank}.ready" in reports and not {f"{rank}.{reply}", f"{rank}.exit"} & reports

        with contextlib.suppress(KeyboardInterrupt):  # The run's own report is still wanted.
            while time.monotonic() < deadline:
                reports = job.reports()
                if not any(owes_frames(rank, reports) for rank in ranks):
                    break
                time.sleep(0.01)
        saved = {rank: _read(job, rank, reply) for rank in ranks}
        stopped = [r for r, each in saved.items() if isinstance(each, SavedRank) and each.frames]
        failed = failed if failed in stopped else min(stopped or ranks)
        return cls(saved, failed, program.sources, program.definitions)

    def hint(self) -> str | None:
        """The line that an error report ends with, if there are frames to look at."""
        if isinstance(saved := self.ranks[self.failed], str) or not saved.frames:
            return None
        return (
            f"To look inside, run %debug for rank {self.failed}'s frames. For any rank's "
            "variables: import labsupport; labsupport.rank_variables(N)"
        )

    def scopes(self, rank: int) -> tuple[dict[str, Any], list[tuple[SavedFrame, dict[str, Any]]]]:
        """Load a rank's global variables, and its frames with their local variables."""
        if rank not in self.ranks:
            known = ", ".join(map(str, self.ranks))
            raise LabError(f"The failed run has no rank {rank!r}. Its ranks are {known}.")
        if isinstance(saved := self.ranks[rank], str):
            raise LabError(f"The variables of rank {rank} were not saved: {saved}.")
        known = serialization.load_bytes(saved.tensors, {}) | self.definitions

        def load(variables: dict[str, bytes]) -> dict[str, Any]:
            return {name: _load(data, known) for name, data in variables.items()}

        return load(saved.variables), [(frame, load(frame.variables)) for frame in saved.frames]

    def traceback(self, rank: int, modules: dict[str, ModuleType]) -> TracebackType:
        """Rebuild a rank's stack from real frames. `modules` are usable in all of them."""
        tracebacks.register(self.sources)
        shared, frames = self.scopes(rank)
        finished = SavedFrame((f"rank {rank} had finished the cell", 1, "<module>"), 1, None, {})
        shared, stack = modules | shared, None
        for frame, variables in reversed(frames or [(finished, {})]):
            module = sys.modules.get(frame.module or "")
            names = shared if frame.module is None else modules | getattr(module, "__dict__", {})
            stack = _real_frame(frame, names, variables or names, stack)
        assert stack is not None
        return stack


def _read(job: Job, rank: int, reply: str) -> SavedRank | str:
    if (problem := job.read(rank, reply)) == "":
        return pickle.loads(job.file(rank, "frames").read_bytes())
    if job.read(rank, "exit") is not None:
        return "its process had died"
    return problem or ("it did not respond" if job.read(rank, "ready") else "it had not started")


def _load(data: bytes, known: dict[Any, Any]) -> Any:
    try:
        return serialization.load_bytes(data, known)
    except Exception as error:
        return NotKept("A value", f"it cannot be loaded outside its rank ({error})")


def _real_frame(
    frame: SavedFrame, names: dict[str, Any], variables: dict[str, Any], inner: TracebackType | None
) -> TracebackType:
    """Make a frame that pdb can inspect, by failing at the same file name and line."""
    filename, line, function = frame.position
    code = compile("\n" * max(0, line - frame.first_line) + "1 / 0", filename, "exec")
    try:
        exec(code.replace(co_name=function, co_firstlineno=frame.first_line), names, variables)
    except ZeroDivisionError as error:
        made = error.__traceback__ and error.__traceback__.tb_next
    assert made is not None
    return TracebackType(inner, made.tb_frame, made.tb_lasti, line)


_latest: PostMortem | None = None


def attach(error: RunFailed | RunInterrupted, saved: PostMortem | None) -> BaseException:
    """Make `saved` what `%debug` opens after `error`, and what `rank_variables` reads."""
    global _latest
    _latest = error._post_mortem = saved
    if saved and (hint := saved.hint()):
        error.add_note(hint)
    return error


def rank_variables(rank: int | None = None) -> dict[str, Any]:
    """Return the variables that a rank had when the notebook's latest failed run ended.

    The run may have raised an error, deadlocked, timed out or been interrupted. The result has the
    cell's variables and those of the functions that the rank was in. Where two have the same name,
    the innermost function's is returned. Tensors are copies on the CPU, with their `.grad`. All
    ranks together keep at most 256 MB, and a value that was not kept says why.

    Args:

    - `rank`: by default, the rank that the error report names first.
    """
    if _latest is None:
        raise LabError(
            "There are no variables to show. They are saved when a run in a notebook fails.\n"
            "  To get values from a run that succeeds, use -o, or stop it with breakpoint()."
        )
    variables, frames = _latest.scopes(_latest.failed if rank is None else rank)
    for _, local in frames:
        variables |= local
    return {name: value for name, value in variables.items() if not isinstance(value, ModuleType)}


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__context__


def evidence(error: BaseException) -> PostMortem | TracebackType | None:
    """What `%debug` opens for one of this package's errors: ranks' frames, or an answer's own."""
    for cause in _causes(error):
        if isinstance(cause, RunFailed | RunInterrupted):
            return cause._post_mortem
    root = list(_causes(error))[-1]
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_tb(root.__traceback__))
    in_a_cell = root is not error and any(map(caller_context()[0].label, files))
    return root.__traceback__ if in_a_cell else None


def hint_for(error: BaseException) -> str | None:
    """The line that tells the student how to look into a failed check, if there is a way."""
    if isinstance(found := evidence(error), PostMortem):
        return found.hint()
    return "To look inside, run %debug." if found and not is_grading() else None


class _PostMortemDebugger(Debugger):
    saved: PostMortem | None = None
    modules: dict[str, ModuleType]

    def do_rank(self, argument: str) -> None:
        """rank N
        Show the frames of rank N.
        """
        if self.saved is None or not argument.strip().isdecimal():
            self.default(f"!rank {argument}")  # It is also the name of a variable.
            return
        try:
            self.setup(None, self.saved.traceback(int(argument), self.modules))
        except LabError as error:
            self.error(str(error))
            return
        self.prompt = f"(rank {int(argument)}) "
        self.print_stack_entry(self.stack[self.curindex])


def debug(error: BaseException) -> None:
    """Open a prompt on the frames behind `error`, which is one of this package's errors."""
    origin, screen = caller_context()
    if (found := evidence(error)) is None:
        screen.write(
            ["The last error was not raised while your code ran, so there are no frames to open."]
        )
        screen.write(["To look inside your code, add the line breakpoint() and run it again."])
        return
    if not screen.can_ask:
        raise LabError("%debug needs a prompt, but nobody can answer one here.")
    debugger = _PostMortemDebugger(screen.ask, "(Pdb) ", origin.label)
    if isinstance(found, PostMortem):
        debugger.saved, debugger.prompt = found, f"(rank {found.failed}) "
        debugger.modules = {n: v for n, v in origin.namespace.items() if isinstance(v, ModuleType)}
        debugger.message(HELP)
        found = found.traceback(found.failed, debugger.modules)
    debugger.reset()
    try:
        debugger.interaction(None, found)
    except KeyboardInterrupt:
        screen.write(["Left the debugger."])


def extend_debug_magic(shell: Any) -> None:
    """Make `%debug` and `%pdb` open the student's frames, where they would open the launcher's."""
    original: Callable[..., None] = type(shell).debugger

    def debugger(force: bool = False) -> None:
        error = getattr(sys, "last_value", None)
        if not isinstance(error, LabError | RunInterrupted):
            original(shell, force)
        elif force or shell.call_pdb:
            debug(error)

    shell.debugger = debugger
