"""`load_answers`, which gives a project notebook the student's answers from their other labs."""

import __future__

import ast
import re
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from labsupport.checks.loaded_answers import LOADED, MODULE_PREFIX, note_stand_in
from labsupport.checks.registry import exercises, local_exercises
from labsupport.course.framework.sources import LabModule, read_modules
from labsupport.course.framework.summary import summary
from labsupport.launch.errors import LabError, report
from labsupport.launch.screen import is_grading
from labsupport.launch.tracebacks import describe_error, register
from labsupport.specs import SpecError


def load_answers(namespace: dict[str, Any], folder: str | Path = ".") -> None:
    """Replace each reference answer that a notebook has imported with your own answer.

    Call it as `load_answers(globals())`, after the imports. It reads your answers from the saved
    notebooks in `folder`, and prints whose answer each name now has. If you have not written an
    answer, the reference stands in for it. A written answer is used as it is, even if it is wrong.
    Call it again after you have edited and saved an answer.
    """
    if not isinstance(namespace, dict):
        raise LabError("Pass the notebook's variables, as in load_answers(globals()).")
    if not (folder := Path(folder).expanduser()).is_dir():
        raise LabError(f"{folder} is not a folder. Name the folder that has your notebooks.")
    variables = _to_replace(namespace)
    is_graded = is_grading()
    try:
        modules = read_modules(None if is_graded else folder, variables.values())
    except SpecError as error:
        raise LabError(str(error)) from None
    answers: dict[str, Any] = {}
    for module in modules:
        answers |= _execute(module, answers)
    namespace |= {variable: answers[name] for variable, name in variables.items()}
    namespace[LOADED] = {variable: (name, answers[name]) for variable, name in variables.items()}
    print(summary(modules, folder))


def _to_replace(namespace: dict[str, Any]) -> dict[str, str]:
    """The exercise of each variable that holds a reference, or what the previous call loaded."""
    shipped = exercises().keys() - local_exercises().keys()
    names = {id(exercises()[name].reference): name for name in shipped}
    names |= {id(answer): name for name, answer in namespace.get(LOADED, {}).values()}
    return {
        variable: names[id(value)]
        for variable, value in namespace.items()
        if id(value) in names and not re.fullmatch(r"_+\d*", variable)  # IPython's past outputs
    }


def _execute(source: LabModule, earlier: dict[str, Any]) -> dict[str, Any]:
    """Run a lab's code as a new module, and return its answers."""
    module = ModuleType(f"{MODULE_PREFIX}{source.lab.stem[:2]}")
    sys.modules[module.__name__] = module
    namespace = vars(module)
    namespace |= {name: earlier[name] for name in source.earlier}
    is_lazy = any(c.statement.source == "from __future__ import annotations" for c in source.code)
    flags = __future__.annotations.compiler_flag if is_lazy else 0
    for each in source.code:
        register({each.label: each.cell_source})
        try:
            exec(
                compile(ast.Module([each.statement.node], []), each.label, "exec", flags), namespace
            )
        except (Exception, SystemExit) as error:
            error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
            raise LabError(
                report(
                    f"Your answers could not be loaded, because {each.label} raised an error.",
                    *describe_error(error),
                    "Only the code that an answer uses is run, without the lab's experiments and "
                    "`%%torchrun` cells. Fix that cell, and save its notebook.",
                )
            ) from None
    for name, is_written in source.answers.items():
        if not is_written:
            note_stand_in(namespace[name])
    return {name: namespace[name] for name in source.answers}
