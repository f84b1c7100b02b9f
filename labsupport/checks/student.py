"""What a notebook calls: `exercise`, `check` and `solution`."""

import inspect
import sys
from pathlib import Path
from typing import Any, TypeVar

from labsupport.checks.examination import examine
from labsupport.checks.judged_source import record_source
from labsupport.checks.loaded_answers import LOADED, earlier_failures, is_stand_in, stand_in
from labsupport.checks.reference_use import uses_reference
from labsupport.checks.registry import Exercise, describe_error, exercises, local_exercises, unknown
from labsupport.checks.verdict import Wrong
from labsupport.code_analysis import find_stubs
from labsupport.launch import LabError, gpus
from labsupport.launch.debugger import breakpoints, post_mortem
from labsupport.launch.notebook import caller_context
from labsupport.launch.screen import is_grading

Answer = TypeVar("Answer")

CHECK_CRASHED = "the check itself raised an error"


class CheckFailed(LabError):
    """An answer did not pass its check. The message says why."""


def exercise(answer: Answer) -> Answer:
    """Mark a function or class as your answer to the exercise of the same name.

    While `answer` is still a stub, this returns the reference answer in its place, so that the
    rest of the lab runs. Otherwise it returns `answer` unchanged.
    """
    name = _name(answer)
    reference = _find(name).reference
    stubs = find_stubs(answer)
    if not stubs:
        return answer
    missing = f" ({', '.join(stubs)})" if inspect.isclass(answer) else ""
    if find_stubs(reference):  # a handout that withholds it
        print(
            f"{name} is not written yet{missing}. Cells that use it will fail until you write it."
        )
        return answer
    print(f"{name} is not written yet{missing}, so the reference answer is used in its place.")
    namespace = sys._getframe(1).f_globals
    return stand_in(reference, namespace) if LOADED in namespace else reference


def check(answer: Any, *, against: str | None = None, device: str = "cpu") -> None:
    """Run your answer on real ranks, and raise `CheckFailed` with the reason if it is wrong.

    The check is chosen by the name of `answer`, or by `against`, the name of an exercise. It runs
    on the CPU in float64, so it gives the same verdict on every machine. It also finds tensors
    that would be left on the CPU in a GPU run. An answer may not use the reference answer to its
    own exercise.

    With `device="cuda"`, an answer that passes is then run on real GPUs, and compared with the
    reference answer there. Its four ranks share GPUs if there are too few.
    """
    name = _name(answer)
    found = _find(against or name)
    reference = found.reference
    device = str(device).partition(":")[0]  # accept a `torch.device` too
    _require_device(device)
    if answer is reference or is_stand_in(answer) or find_stubs(answer):
        # nbgrader gives the points to any cell that does not raise.
        if is_grading():
            raise CheckFailed(f"✗ {name}: not attempted")
        print(f"○ {name}: not attempted")
        return
    record_source(answer)
    is_borrowed = uses_reference(answer, reference)
    origin, screen = caller_context()
    try:
        with breakpoints.in_this_process(screen, origin.label):
            verified = examine(answer, found, device)
    except Wrong as wrong:
        failed = CheckFailed("\n  ".join([f"✗ {name}: {wrong}", *earlier_failures(answer)]))
        if hint := post_mortem.hint_for(wrong):
            failed.add_note(hint)
        raise failed from None
    except Exception as error:
        is_local = (against or name) in local_exercises()
        cause = (
            describe_error(error, Path.cwd()) if is_local else f"{type(error).__name__}: {error}"
        )
        raise CheckFailed(
            f"✗ {name}: {CHECK_CRASHED}\n  {cause}\n"
            "  Either your answer returned something unexpected, or the check has a bug. "
            "If your answer follows its docstring, tell your instructor."
        ) from None
    if not isinstance(verified, str | None):  # `return False` must not pass for a rejection
        raise TypeError(
            f"The check of {name} returned {verified!r}. It must raise Wrong to reject an answer, "
            "and otherwise return a phrase that says what it verified."
        )
    if is_borrowed:
        raise CheckFailed(
            f"✗ {name}: it works, but it uses the reference answer to this exercise\n"
            "  Your answer calls, imports or inherits from labsupport's own "
            f"{reference.__name__}.\n"
            "  Remove that use and write the steps yourself. You may use earlier exercises."
        )
    print(f"✓ {name}: {verified or 'passed'}")


def _require_device(device: str) -> None:
    if device not in ("cpu", "cuda"):
        raise CheckFailed(f'`device` must be "cpu" or "cuda", not {device!r}.')
    if device == "cuda" and not (survey := gpus.survey()).usable:
        reason = f"{survey.problem}. {survey.fix}" if survey.problem else "this machine has none."
        raise CheckFailed(
            f'check(..., device="cuda") needs a GPU, but {reason}\n'
            "  Leave out `device`. The check on the CPU also finds tensors on the wrong device."
        )


class _SourceCode(str):
    """A string that a notebook shows with syntax highlighting."""

    def __repr__(self) -> str:
        return str(self)

    def _repr_markdown_(self) -> str:
        return f"```python\n{self}```"


def solution(answer: Any) -> str:
    """Return the source of an exercise's reference answer.

    `answer` is your function or class, or the name of the exercise.
    """
    name = answer if isinstance(answer, str) else _name(answer)
    reference = _find(name).reference
    if find_stubs(reference):
        raise LabError(f"Your instructor has not published the reference answer to {name}.")
    return _SourceCode(inspect.getsource(reference))


def is_withheld(name: str) -> bool:
    """Whether this is a handout that has only a stub in place of the exercise's reference."""
    return bool(find_stubs(_find(name).reference))


def _name(answer: Any) -> str:
    if not callable(answer) or not hasattr(answer, "__name__"):
        raise CheckFailed(
            f"Expected a function or a class, and got a {type(answer).__name__}. "
            "Pass it without calling it, as in check(ring_shift)."
        )
    return answer.__name__


def _find(name: str) -> Exercise:
    if not (found := exercises().get(name)):
        raise CheckFailed(unknown(name))
    return found
