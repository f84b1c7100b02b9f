"""Reading the code of a student's answers from their saved notebooks, one module per lab."""

import ast
import copy
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Literal, NamedTuple

from labsupport.checks.registry import exercises
from labsupport.checks.student import solution
from labsupport.course.autograde import Unreadable, Work, carry, find_answer, read_notebook
from labsupport.course.editions import exercises_in, read_lab
from labsupport.course.labs import shipped_labs
from labsupport.specs import SpecError
from labsupport.statements import Statement, imports_first, reaching, statements

Author = Literal["student", "course", "stand-in"]


class LabCode(NamedTuple):
    """One top-level statement of a lab's module, and the cell that it comes from."""

    statement: Statement
    author: Author
    label: str
    """Names the lab and the cell, for tracebacks."""
    cell_source: str
    """The text that the line numbers of `statement.node` refer to."""


@dataclass
class LabModule:
    """The code of one lab that some answers need."""

    lab: Path
    """The lab as shipped."""
    notebook: Path | None
    """The student's copy, if they have one."""
    code: list[LabCode]
    """The imports, and then the other statements in the notebook's order."""
    answers: dict[str, bool]
    """The exercises that `code` defines, and whether the student wrote each."""
    earlier: list[str]
    """The answers from earlier labs that `code` uses. Only a project has any."""


@cache
def lab_of(exercise: str) -> Path:
    """The shipped lab that sets `exercise`."""
    name = exercises()[exercise].judge.__module__.split(".")[2].removeprefix("lab")
    return next(lab for lab in shipped_labs() if lab.stem == name)


def read_modules(folder: Path | None, wanted: Iterable[str]) -> list[LabModule]:
    """Read the answers to the `wanted` exercises, and those they use, in the order of the labs.

    `folder` holds the student's notebooks. If it is None, every answer is a stand-in.
    """
    pending, modules = set(wanted), []
    while pending:
        lab = max(map(lab_of, pending))
        names = {name for name in pending if lab_of(name) == lab}
        modules.append(_read_module(lab, folder, names))
        pending = pending - names | set(modules[-1].earlier)
    return modules[::-1]


def _read_module(lab: Path, folder: Path | None, wanted: set[str]) -> LabModule:
    notebook = folder / lab.name if folder and (folder / lab.name).exists() else None
    try:
        work = read_notebook(notebook) if notebook else Work([])
    except Unreadable as error:
        raise SpecError(f"{lab.name} {error}.") from None
    clean = carry(read_lab(lab), work)
    cells = {exercise.name: exercise for exercise in exercises_in(read_notebook(lab))}
    written = {name: find_answer(work, name) is not None for name in cells}
    for cell in clean.cells:
        if (name := cell.metadata.get("labsupport", {}).get("answer")) and not written[name]:
            cell.source = str(solution(name))
    checks = [cell.metadata.get("labsupport", {}).get("check") for cell in clean.cells]
    every = statements(clean.cells, cells)
    end = sum(statement.cell < max(map(checks.index, wanted)) for statement in every)
    first, rest = imports_first(reaching(every, end, wanted, provided=["exercise"]))
    earlier = [s for s in first if "_project_" in lab.stem and _imports_answer(s)]
    saved = {ast.dump(s.node): s for s in statements(work.cells)}
    given = {ast.dump(s.node) for s in statements(read_notebook(lab).cells)}
    code, answers = [], {}
    for statement in (s for s in [*first, *rest] if s not in earlier):
        name = next((name for name in cells if statement.defines(name)), None)
        key = ast.dump(statement.node)
        author: Author = "course" if key in given else "student"
        if name:
            answers[name] = written[name]
            author = "student" if written[name] else "stand-in"
        if author != "stand-in" and key in saved:
            statement, source = saved[key], work.cells[saved[key].cell].source
            label = f"{lab.name}, cell {statement.cell + 1}"
        else:
            source = clean.cells[statement.cell].source
            label = f"{lab.name} as given, cell {statement.cell + 1}"
        code.append(LabCode(_undecorated(statement), author, label, source))
    return LabModule(lab, notebook, code, answers, [name for s in earlier for name in s.assigns])


def _imports_answer(statement: Statement) -> bool:
    match statement.node:
        case ast.ImportFrom(module=str(module), names=[ast.alias(name=name, asname=None)]):
            return module.startswith("labsupport.") and name in exercises()
    return False


def _undecorated(statement: Statement) -> Statement:
    """The statement without `@exercise`, which has no effect on an answer that is written."""
    node = statement.node
    if not isinstance(node, ast.FunctionDef | ast.ClassDef):
        return statement
    node = copy.copy(node)
    node.decorator_list = [each for each in node.decorator_list if ast.unparse(each) != "exercise"]
    return replace(statement, node=node, source=statement.source.replace("@exercise\n", "", 1))
