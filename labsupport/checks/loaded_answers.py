"""Answers in a project notebook, where `load_answers` has brought in those of earlier labs."""

import inspect
import io
from contextlib import redirect_stdout
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from labsupport.checks.examination import examine
from labsupport.checks.reference_use import reachable, stand_in_label
from labsupport.checks.registry import exercises
from labsupport.checks.verdict import Wrong
from labsupport.launch.tracebacks import register

LOADED = "__loaded_answers__"
"""In a namespace that `load_answers` has filled, this variable holds what it has loaded."""
MODULE_PREFIX = "your_lab"
"""Each earlier lab's answers are in a module of their own, such as `your_lab05`."""

_stand_ins: WeakSet[Any] = WeakSet()
_failures: WeakKeyDictionary[Any, str] = WeakKeyDictionary()  # empty for an answer that passes


def stand_in(reference: Any, namespace: dict[str, Any]) -> Any:
    """Define a copy of `reference` in `namespace`, so that it uses the student's other answers."""
    source, label = inspect.getsource(reference), stand_in_label(reference)
    register({label: source})
    exec(compile(source, label, "exec"), namespace)
    return note_stand_in(namespace[reference.__name__])


def note_stand_in(copy: Any) -> Any:
    """Remember that `copy` was compiled from a reference answer, and return it."""
    _stand_ins.add(copy)
    return copy


def is_stand_in(answer: Any) -> bool:
    """Whether `answer` is a copy of a reference answer that `stand_in` has made."""
    return any(answer is copy for copy in _stand_ins)


def used_exercises(answer: Any) -> list[Any]:
    """The answers to other exercises that `answer` uses, directly or through other code."""
    definitions = (x for x in reachable(answer) if inspect.isfunction(x) or inspect.isclass(x))
    return [x for x in definitions if x is not answer and x.__qualname__ in exercises()]


def earlier_failures(answer: Any) -> list[str]:
    """Check the student's answers from other labs that `answer` uses, and report the wrong ones."""
    lines = []
    for used in used_exercises(answer):
        if used.__module__.startswith(MODULE_PREFIX) and not is_stand_in(used):
            if used not in _failures:
                _failures[used] = _failure(used)
            if failure := _failures[used]:
                lab = used.__module__.removeprefix(MODULE_PREFIX)
                lines.append(f"It uses your {used.__name__} from lab {lab}, which fails: {failure}")
    if lines:
        lines.append("Fix that first. Then save that lab, and run this notebook from the top.")
    return lines


def _failure(answer: Any) -> str:
    try:
        with redirect_stdout(io.StringIO()):
            examine(answer, exercises()[answer.__name__])
    except Wrong as wrong:
        return str(wrong).partition("\n")[0]
    except Exception as error:  # The answer returned something that its check did not expect.
        return f"{type(error).__name__}: {error}"
    return ""
