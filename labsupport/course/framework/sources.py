"""Reading the code of a student's answers from their saved notebooks, one module per lab."""

import ast
import builtins
import copy
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from importlib import import_module
from pathlib import Path

from labsupport.checks.reference_use import stand_in_label
from labsupport.checks.registry import exercises
from labsupport.checks.student import solution
from labsupport.code_analysis import contains_stub
from labsupport.course.autograde import Work, find_answer, read_notebook
from labsupport.course.editions import checks, exercises_in
from labsupport.course.finding import LabCopy, copies_of
from labsupport.course.framework.merging import Author, LabCode, merge
from labsupport.course.labs import shipped_labs
from labsupport.specs import SpecError
from labsupport.statements import Statement, imports_first, reaching, statements, statements_of
from labsupport.statements.effects import without_experiments
from labsupport.statements.ipython_syntax import skipped_lines, syntax_error

__all__ = ["Author", "LabCode", "LabModule", "lab_of", "read_modules"]

_DECORATORS = ("exercise", "labsupport.exercise")


@dataclass
class LabModule:
    """The code of one lab that some answers need."""

    lab: Path
    """The lab as shipped."""
    notebook: Path | None
    """The student's copy, if they have one."""
    code: list[LabCode]
    """The imports, and then the other statements, answer by answer."""
    answers: dict[str, bool]
    """The exercises that `code` defines, and whether the student wrote each."""
    earlier: list[str]
    """The answers from earlier labs that `code` uses. Only a project has any."""
    copies: list[LabCopy] = field(default_factory=list)
    """All of the student's copies of the lab. The first is `notebook`."""


@cache
def lab_of(exercise: str) -> Path:
    """The shipped lab that sets `exercise`."""
    name = exercises()[exercise].judge.__module__.split(".")[2].removeprefix("lab")
    return next(lab for lab in shipped_labs() if lab.stem == name)


def read_modules(folder: Path | None, wanted: Iterable[str]) -> list[LabModule]:
    """Read the answers to the `wanted` exercises, and those they use, in the order of the labs.

    `folder` holds the student's notebooks. If it is None, every answer is a stand-in. Raises
    `SpecError` if a notebook is damaged, or if an answer that is needed cannot be compiled.
    """
    pending, modules = set(wanted), []
    while pending:
        lab = max(map(lab_of, pending))
        names = {name for name in pending if lab_of(name) == lab}
        modules.append(_read_module(lab, folder, names))
        pending = pending - names | set(modules[-1].earlier)
    return modules[::-1]


def _read_module(lab: Path, folder: Path | None, wanted: set[str]) -> LabModule:
    copies = copies_of(lab, folder) if folder else []
    reader = _LabReader(lab, copies[0] if copies else None)
    programs: dict[str, list[LabCode]] = {}
    pending = set(wanted)
    while pending:
        name = pending.pop()
        programs[name] = reader.program(name)
        used = {other for each in programs[name] for other in each.statement.needs}
        pending |= used.intersection(reader.exercises) - programs.keys()
    answers = {n: bool(find_answer(reader.work, n)) for n in reader.exercises if n in programs}
    code = {c.statement: c for c in merge([programs[n] for n in answers], reader.exercises)}
    imports, others = imports_first(list(code))
    imports.sort(key=lambda statement: not _is_future(statement))
    loaded = [code[s] for s in imports if code[s].loads]
    aliases = [_alias(each) for each in loaded if each.loads not in each.statement.assigns]
    ordered = [*(code[s] for s in imports if not code[s].loads), *aliases, *map(code.get, others)]
    earlier = list(dict.fromkeys(each.loads for each in loaded))
    notebook = copies[0].path if copies else None
    return LabModule(lab, notebook, list(filter(None, ordered)), answers, earlier, copies)


class _LabReader:
    """Finds the code that one answer needs, in the student's notebook or in the solved lab."""

    def __init__(self, lab: Path, saved: LabCopy | None) -> None:
        self.lab, self.unedited = lab, read_notebook(lab)
        self.name, self.work = (saved.path.name, saved.work) if saved else (lab.name, Work([]))
        self.exercises = {exercise.name: exercise for exercise in exercises_in(self.unedited)}

    def program(self, name: str) -> list[LabCode]:
        """The statements that "Run All" runs for an answer, apart from the other answers."""
        exercise = self.exercises[name]
        if not (answer := find_answer(self.work, name)):
            return self._reaching(self._solved, exercise.check, name, [name])
        self._require_valid(answer.cell, f"your answer to {name}")
        if not any(s.defines(name) for s in statements_of(answer.source)):
            raise SpecError(
                f"{self._label(answer.cell)}: the cell of {name} does not define it.\n"
                f"  Keep the name {name}, remove any `%%` line, and save the notebook."
            )
        below = range(answer.cell, len(self.work.cells))
        check = next((at for at in below if checks(self.work.cells[at], name)), answer.cell)
        code = self._reaching(self._saved, check, name, [name])
        missing = {other for each in code for other in each.statement.needs}
        missing -= {other for each in code for other in each.statement.assigns}
        missing -= {*self.exercises, *dir(builtins)}
        for at, cell in enumerate(self.work.cells):
            lines = "".join(f"^(?:def|class) +{n}\\b|^{n} *=|" for n in missing)
            if cell.cell_type == "code" and re.search(f"(?m){lines}(?!)", cell.source):
                self._require_valid(at, f"code that your {name} uses")
        # As in grading, the lab supplies the given code that the student has deleted.
        return self._reaching(self._solved, exercise.check, "", missing) + code if missing else code

    def _reaching(
        self, code: dict[Statement, LabCode], check: int, answer: str, names: Iterable[str]
    ) -> list[LabCode]:
        every = list(code)
        end = sum(statement.cell <= check for statement in every)
        provided = {"exercise", *self.exercises} - {answer}
        found = reaching(every, end, names, list(filter(_is_future, every)), provided)
        return [_as_module_code(code[statement]) for statement in found]

    @cached_property
    def _saved(self) -> dict[Statement, LabCode]:
        cells = enumerate(self.unedited.cells)
        lab = (s for at, c in cells if c.cell_type == "code" for s in statements_of(c.source, at))
        given = {statement.fingerprint for statement in lab}
        code = {}
        for s, loads in self._statements(self.work):
            author: Author = "course" if s.fingerprint in given else "student"
            code[s] = LabCode(s, author, self._label(s.cell), self.work.cells[s.cell].source, loads)
        return code

    @cached_property
    def _solved(self) -> dict[Statement, LabCode]:
        cells, stubs = list(self.unedited.cells), {e.answer: n for n, e in self.exercises.items()}
        for at, name in stubs.items():
            cells[at] = cells[at]._replace(source=str(solution(name)))
        code = {}
        for s, loads in self._statements(Work(cells)):
            label = f"{self.lab.name} as given, cell {s.cell + 1}"
            code[s] = LabCode(s, "course", label, cells[s.cell].source, loads)
            if s.cell in stubs:
                label = stand_in_label(exercises()[stubs[s.cell]].reference)
                code[s] = code[s]._replace(author="stand-in", label=label)
        return code

    def _statements(self, work: Work) -> list[tuple[Statement, str]]:
        """Each statement that may be loaded, with the earlier answer that it imports, if any."""
        every = without_experiments(statements(work.cells, self.exercises), self.exercises)
        every = [
            s for s in every if not (s.assigns & self.exercises.keys() and contains_stub(s.node))
        ]
        every = [part for statement in every for part in _without_star(statement)]
        # `load_answers` replaces only what has been imported by then.
        calls = [at for at, s in enumerate(every) if re.match(r"[\w.]*load_answers\(", s.source)]
        last = max(calls, default=0)
        return [(s, self._earlier_answer(s) if at < last else "") for at, s in enumerate(every)]

    def _earlier_answer(self, statement: Statement) -> str:
        match statement.node:
            case ast.ImportFrom(module=str(module), names=[ast.alias(name=name)]):
                if module.startswith("labsupport.") and name in exercises():
                    with suppress(ImportError, AttributeError):  # reported when the import runs
                        found = getattr(import_module(module), name)
                        if found is exercises()[name].reference and lab_of(name) < self.lab:
                            return name
        return ""

    def _require_valid(self, at: int, what: str) -> None:
        cell = self.work.cells[at]
        if cell.cell_type != "code":
            raise SpecError(
                f"{self._label(at)}: {what} is in a {cell.cell_type} cell.\n"
                "  Change it back to a code cell, and save the notebook."
            )
        if error := syntax_error(cell.source):
            line = (error.lineno or 1) + skipped_lines(cell.source)
            text = "".join(cell.source.split("\n")[line - 1 : line]).strip()
            raise SpecError(
                f"The cell with {what} has a syntax error: {error.msg}\n"
                f"  {self._label(at)}, line {line}:  {text}\n  Fix it, and save that notebook."
            )

    def _label(self, at: int) -> str:
        return f"{self.name}, cell {at + 1}"


def _is_future(statement: Statement) -> bool:
    return statement.source.startswith("from __future__ ")


def _without_star(statement: Statement) -> list[Statement]:
    """Turn a star import from a lab into imports by name, of which some may be of answers."""
    match statement.node:
        case ast.ImportFrom(str(name), [ast.alias("*")]) if name.startswith("labsupport.labs."):
            with suppress(ImportError):  # reported when the import runs
                public = getattr(module := import_module(name), "__all__", vars(module))
                lines = [f"from {name} import {each}" for each in public if each[0] != "_"]
                return statements_of("; ".join(lines), statement.cell)
    return [statement]


def _alias(each: LabCode) -> LabCode:
    """The assignment that replaces `from ... import answer as other`."""
    (name,) = each.statement.assigns
    (alias,) = statements_of(f"{name} = {each.loads}", each.statement.cell)
    return LabCode(alias, each.author, f"{each.label}, import of {name}", alias.source)


def _as_module_code(each: LabCode) -> LabCode:
    """The statement with its line numbers as the editor shows them, and without `@exercise`."""
    statement, node = each.statement, each.statement.node
    if skipped := skipped_lines(each.cell_source):
        node = ast.increment_lineno(copy.deepcopy(node), skipped)
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        node = copy.copy(node)
        node.decorator_list = [d for d in node.decorator_list if ast.unparse(d) not in _DECORATORS]
    source = re.sub(r"(?m)^@(labsupport\.)?exercise\b.*\n", "", statement.source)
    needs = statement.needs - {"exercise"}
    return each._replace(statement=replace(statement, node=node, source=source, needs=needs))
