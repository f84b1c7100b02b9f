"""Checking the two folders, writing the exported project, and reporting what happened."""

import ast
import contextlib
import os
import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path

from labsupport.checks.registry import exercises
from labsupport.course.copying import SyncOutcome, sync_folder, unchanged_files
from labsupport.course.framework.export.course_code import COURSE
from labsupport.course.framework.export.imports import PACKAGE, Import, imports_in
from labsupport.course.framework.export.linking import Linker
from labsupport.course.framework.export.repository import module_name, repository_files
from labsupport.course.framework.export.text import parse
from labsupport.course.framework.sources import lab_of, read_modules
from labsupport.course.framework.summary import summary
from labsupport.specs import SpecError

RECORD = ".labsupport-framework.json"
_NAME_THE_LABS = "Name the folder that has your notebooks, which `labsupport init` created."
_MEANINGS = {
    "updated": "updated: you had not changed it",
    "removed": "removed: nothing needs it now",
    "kept": "kept: it has your edits",
    "deleted": "not written: you deleted it",
    "left over": "kept: it has your edits, but it is no longer generated",
}


def export_framework(folder: Path, out: Path) -> None:
    """Write the answers in the notebooks of `folder` as a repository in `out`."""
    if not os.path.isdir(folder) or not os.access(folder, os.R_OK | os.X_OK):  # noqa: PTH112
        raise SpecError(f"{folder} is not a folder that you can read. {_NAME_THE_LABS}")
    with _writing_to(out):
        _check_out(out, folder)
        # The student's own files must still find what they import after this update.
        imports = list(_imports_in_edited_files(out))
    wanted = {"Trainer5D"} | {i.name for i in imports if i.name and _is_answer(i.module, i.name)}
    labs, linker = read_modules(folder, wanted), Linker(folder)
    if not any(lab.notebook or (folder / lab.lab.name).exists() for lab in labs):
        raise SpecError(
            f"{folder} has no labs that the framework uses, such as {labs[0].lab.name}. "
            f"{_NAME_THE_LABS}"
        )
    files = repository_files(labs, linker, [i for i in imports if i.module.startswith(COURSE)])
    with _writing_to(out):
        outcomes = sync_folder(out / RECORD, {name: text.encode() for name, text in files.items()})
    written = [own for lab in labs for own in lab.answers.values()]
    print(f"{sum(written)} of the {len(written)} answers that Trainer5D uses are yours.\n")
    print(summary(labs, folder))
    for warning in linker.warnings:
        print(f"Warning: {warning}")
    _report_files(outcomes, out)


@contextlib.contextmanager
def _writing_to(out: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SpecError(
            f"Cannot write the project in {out}: {error.strerror}. Name a folder that you can "
            "write to."
        ) from None


def _check_out(out: Path, folder: Path) -> None:
    if not os.path.lexists(out):
        return
    if not out.is_dir():
        raise SpecError(f"{out} is not a folder. Name a new folder for the project.")
    if out.samefile(folder):
        example = shlex.quote(str(folder / "my-framework"))
        raise SpecError(f"{out} is the folder of your labs. Name a new folder, such as {example}.")
    others = sorted(path.name for path in out.iterdir() if not path.name.startswith("."))
    if others and not (out / RECORD).is_file():
        raise SpecError(
            f"{out} has other files, such as {others[0]}, and no {RECORD} from an earlier export. "
            "Name a new or empty folder."
        )


def _imports_in_edited_files(out: Path) -> Iterator[Import]:
    """What the files that the student has edited or added import from the exported package."""
    unchanged = unchanged_files(out / RECORD)
    for pattern in ("*.py", f"{PACKAGE}/**/*.py", "tests/**/*.py"):
        for path in out.glob(pattern):
            if path.is_file() and path.relative_to(out).as_posix() not in unchanged:
                with contextlib.suppress(OSError, SyntaxError, ValueError):
                    nodes = ast.walk(parse(path.read_text(encoding="utf-8-sig")))
                    yield from (i for n in nodes for i in imports_in(n) if i.package == PACKAGE)


def _is_answer(module: str, name: str) -> bool:
    return name in exercises() and module == module_name(lab_of(name))


def _report_files(outcomes: Mapping[str, SyncOutcome], out: Path) -> None:
    results = list(outcomes.values())
    written = results.count("new") + results.count("updated")
    print(f"\nWrote {written} of the project's {len(results)} files in {out}.")
    for name, outcome in outcomes.items():
        if outcome in _MEANINGS:
            print(f"  {name:40} {_MEANINGS[outcome]}")
    if {"kept", "deleted"} & set(results):
        print(
            "A kept file does not get the later changes in your notebooks. For the new version of "
            "a kept or\ndeleted file, run this command with a new folder as OUT, and copy the file "
            "from there."
        )
    print(
        f"\nNext:\n  cd {shlex.quote(str(out.absolute()))}\n"
        "  torchrun --nproc-per-node 4 -- train.py --dp 2 --pp 2 --zero 1 --steps 20\n"
        "  pytest"
    )
