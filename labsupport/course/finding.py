"""Finding a student's copies of a shipped lab, for `progress` and for the student's framework."""

import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from labsupport.course.autograde import Unreadable, Work, find_answer, read_notebook
from labsupport.course.editions import exercises_in
from labsupport.course.labs import shipped_labs
from labsupport.specs import SpecError


class LabCopy(NamedTuple):
    """One of the student's notebooks of a lab."""

    path: Path
    work: Work
    answers: int
    """How many of the lab's exercises are written in it."""


def editions_in(lab: Path, folder: Path, parents: Iterable[str]) -> list[Path]:
    """The files with the name of `lab` or of a new edition, in the `parents` of `folder`.

    Each of `parents` is a glob pattern that is empty or ends in a slash.
    """
    names = lab.name, f"{lab.stem}.new*.ipynb"  # The second is from `upgrade.py`.
    return [
        path for parent in parents for name in names for path in sorted(folder.glob(parent + name))
    ]


def copies_of(lab: Path, folder: Path) -> list[LabCopy]:
    """The student's copies of `lab`, under any name, with the one to use first.

    They are in `folder`, or in a folder with the lab's name inside it or next to it, as nbgrader
    fetches them. Raises `SpecError` if a copy is damaged and no other has any answers.
    """
    parents = "", f"{lab.stem}/", f"../{lab.stem}/"
    named, unedited = editions_in(lab, folder, parents), read_notebook(lab)
    names = [exercise.name for exercise in exercises_in(unedited)]
    others = {other.stem for other in shipped_labs()} - {lab.stem}
    files = (path for parent in parents for path in sorted(folder.glob(f"{parent}[!.]*.ipynb")))
    copies, damaged = [], []
    for path in {path.resolve(): path for path in reversed([*named, *files])}.values():
        if path.name.partition(".")[0] in others:
            continue
        try:
            work = read_notebook(path)
        except Unreadable as error:
            if lab.stem in path.name:
                damaged.append(f"{shown(path, folder)} {error}.")
            continue
        if work != unedited and (path in named or _has_exercises(work, names)):
            copies.append(LabCopy(path, work, sum(bool(find_answer(work, n)) for n in names)))
    if damaged and not any(copy.answers for copy in copies):
        raise SpecError(
            f"{damaged[-1]}\n  Restore it from a backup or from the folder .ipynb_checkpoints. "
            "To use the reference answers instead, move it elsewhere."
        )

    def priority(copy: LabCopy) -> tuple[float, ...]:
        # A new edition starts with copies of the answers, so it counts only once it has been run.
        was_run = any(cell.execution_count for cell in copy.work.cells)
        is_named = copy.path in named
        return bool(copy.answers), is_named, copy.answers, was_run, copy.path.stat().st_mtime

    return sorted(copies, key=priority, reverse=True)


def renamed_copies(labs: Iterable[Path], paths: Iterable[Path]) -> dict[Path, Path]:
    """For each of `paths` that is a copy of one of `labs`, whatever its name, that lab.

    A damaged file counts if its name contains the lab's.
    """
    if not (paths := list(paths)):
        return {}
    names, found = {}, {}
    for lab in labs:
        with suppress(Unreadable, ValueError, SyntaxError):  # An instructor may be editing it.
            names[lab] = [exercise.name for exercise in exercises_in(read_notebook(lab))]
    for path in paths:
        try:
            work = read_notebook(path)
            matches = [lab for lab in names if _has_exercises(work, names[lab])]
        except Unreadable:
            matches = [lab for lab in names if names[lab] and lab.stem in path.name]
        if matches:
            found[path] = matches[0]
    return found


def shown(path: Path, folder: Path) -> str:
    """The path of a notebook as the student would write it from `folder`."""
    with suppress(ValueError):
        path = path.relative_to(folder)
    return path.as_posix()


def _has_exercises(work: Work, names: list[str]) -> bool:
    """Whether the notebook defines more than half of these exercises, written or not."""
    code = "\n".join(cell.source for cell in work.cells if cell.cell_type == "code")
    defined = set(re.findall(r"(?m)^(?:def|class) +(\w+)", code))
    return len(defined.intersection(names)) > len(names) / 2
