"""`load_answers`, which gives a project notebook the student's answers from their other labs."""

import ast
import os
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from labsupport.checks.loaded_answers import LOADED, MODULE_PREFIX, stand_in
from labsupport.checks.registry import exercises
from labsupport.course.framework.sources import LabModule, read_modules
from labsupport.launch.tracebacks import register


def load_answers(namespace: dict[str, Any], folder: str | Path = ".") -> None:
    """Replace each reference answer that a notebook has imported with your own answer.

    Call it as `load_answers(globals())`. It reads your answers from the saved notebooks in
    `folder`, and prints whose answer each name now has. If you have not written an answer, the
    reference stands in for it. A written answer is used as it is, even if it is wrong.
    """
    table = exercises()
    names = {name for name in table if namespace.get(name) is table[name].reference}
    names |= namespace.get(LOADED, set())
    is_graded = bool(os.environ.get("NBGRADER_EXECUTION"))
    modules = read_modules(None if is_graded else Path(folder), names)
    answers: dict[str, Any] = {}
    for module in modules:
        answers |= _execute(module, answers)
    namespace |= {name: answers[name] for name in names} | {LOADED: names}
    for module in modules:
        for title, is_own in (("yours", True), ("reference", False)):
            if listed := [name for name, own in module.answers.items() if own == is_own]:
                print(f"{module.lab.stem}, {title}: {', '.join(listed)}")


def _execute(source: LabModule, earlier: dict[str, Any]) -> dict[str, Any]:
    """Run a lab's code as a new module, and return its answers."""
    module = ModuleType(f"{MODULE_PREFIX}{source.lab.stem[:2]}")
    sys.modules[module.__name__] = module
    namespace = vars(module)
    namespace |= {name: earlier[name] for name in source.earlier}
    for statement, author, label, text in source.code:
        if author == "stand-in":
            (name,) = statement.assigns
            stand_in(exercises()[name].reference, namespace)
        else:
            register({label: text})
            exec(compile(ast.Module([statement.node], []), label, "exec"), namespace)
    return {name: namespace[name] for name in source.answers}
