"""The table of exercises. Each lab in `labsupport.labs` registers its own, in its `checks`."""

import difflib
import importlib
import pkgutil
import sys
import traceback
from collections import ChainMap
from collections.abc import Callable, MutableMapping
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from labsupport import lab_folder
from labsupport.lab_folder import LabFolderError

LABS = "labsupport.labs"
LOCAL = f"{LABS}.local"

Judge = Callable[[Any], str]


class Exercise(NamedTuple):
    reference: Any
    judge: Judge


_SHIPPED: dict[str, Exercise] = {}


def judges(reference: Any) -> Callable[[Judge], Judge]:
    """Register the decorated function as the check of an exercise.

    `reference` is the reference answer, a function or a class, and gives the exercise its name.
    The check is called with a student's answer. It raises `Wrong`, or returns a phrase that says
    what it has verified.
    """
    if not callable(reference) or not hasattr(reference, "__name__"):
        raise TypeError("judges takes the reference answer, as in @judges(answers.ring_shift).")
    is_local = sys._getframe(1).f_globals.get("__name__", "").startswith(f"{LOCAL}.")
    table = sys.modules[LOCAL]._exercises if is_local else _SHIPPED

    def register(judge: Judge) -> Judge:
        if reference.__name__ in table:
            raise ValueError(f"Two exercises are named {reference.__name__}.")
        table[reference.__name__] = Exercise(reference, judge)
        return judge

    return register


def exercises() -> MutableMapping[str, Exercise]:
    """The shipped labs' exercises by name, and those of the lab in the current folder.

    The local lab comes first, so that an exercise in a later release cannot replace one of its own.
    """
    import_shipped_checks()
    return ChainMap(local_exercises(), _SHIPPED)


def local_exercises() -> dict[str, Exercise]:
    """The exercises of the instructor's lab in the current folder, as its files are now."""
    if _local_lab_changed():
        _forget_local_lab()  # Ranks import the files afresh, and must agree with this process.
    local = import_module(LOCAL)
    if local.__path__:
        folder = Path.cwd()
        lab_folder.require_format(folder)
        try:
            _import_checks(LOCAL)
        except (Exception, SystemExit) as error:
            _forget_local_lab()
            raise LabFolderError(describe_error(error, folder)) from None
    return local._exercises


def unknown(name: str) -> str:
    """The message for a name that is not an exercise's."""
    if near := difflib.get_close_matches(name, exercises(), n=1, cutoff=0.75):
        return f"No exercise is called {name}. Did you mean {near[0]}?"
    return (
        f"No exercise is called {name}. Keep the name that the lab gave it. If your instructor "
        f"wrote the exercise, the notebook must run in the lab's folder, with {lab_folder.MARKER}."
    )


@cache
def import_shipped_checks() -> None:
    """Register the exercises of the shipped labs. The fork server calls this too."""
    for lab in pkgutil.iter_modules(import_module(LABS).__path__, f"{LABS}."):
        if lab.name != LOCAL:
            _import_checks(lab.name)
            if find_spec(f"{lab.name}.usage"):
                import_module(f"{lab.name}.usage")


def _import_checks(lab: str) -> None:
    """Import a lab's `checks`, and every module in it if it is a package."""
    checks = import_module(f"{lab}.checks")
    for part in pkgutil.iter_modules(getattr(checks, "__path__", []), f"{checks.__name__}."):
        import_module(part.name)


def _local_lab_changed() -> bool:
    """Whether the current folder is another lab, or a module that was imported has been edited."""
    local, now = import_module(LOCAL), lab_folder.code_in(Path())
    if not now:  # The current folder is not a lab.
        return bool(local.__path__)
    if local.__path__ != [str(Path.cwd())]:
        return True
    imported = (
        module for name, module in list(sys.modules.items()) if name.startswith(f"{LOCAL}.")
    )
    files = [Path(module.__file__) for module in imported if module.__file__]
    return any(local._code.setdefault(file, now.get(file)) != now.get(file) for file in files)


def _forget_local_lab() -> None:
    for name in [name for name in sys.modules if f"{name}.".startswith(f"{LOCAL}.")]:
        del sys.modules[name]
    del import_module(LABS).local
    importlib.invalidate_caches()


def describe_error(error: BaseException, folder: Path) -> str:
    """An error from an instructor's lab, with the innermost line of the lab's own files."""
    places = [(f.filename, f.lineno) for f in traceback.extract_tb(error.__traceback__)]
    if isinstance(error, SyntaxError) and error.filename:
        places.append((error.filename, error.lineno))
    own = [f"{file}, line {line}" for file, line in places if Path(file).is_relative_to(folder)]
    text = error.msg if isinstance(error, SyntaxError) else error
    message = f"{own[-1] if own else folder / 'checks.py'}: {type(error).__name__}: {text}"
    if isinstance(error, ModuleNotFoundError) and (folder / f"{error.name}.py").exists():
        message += f". Import the lab's own files as in `from . import {error.name}`."
    return message
