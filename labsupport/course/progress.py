"""`labsupport progress`: which exercises a student has passed, read from their notebooks."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from labsupport.course.autograde import Unreadable, Work, carry, find_answer, mark, read_notebook
from labsupport.course.autograde.reading import RecordedScore
from labsupport.course.editions import ExerciseCells, exercises_in, read_lab
from labsupport.course.finding import editions_in, renamed_copies
from labsupport.course.labs import choose_labs, shipped_labs
from labsupport.course.saved_verdicts import saved_verdict
from labsupport.lab_folder import MARKER, ORIGINAL, support_files
from labsupport.specs import SpecError

State = Literal["passed", "failed", "written", "not attempted"]
SIGNS: dict[State, str] = {"passed": "✓", "failed": "✗", "written": "?", "not attempted": "○"}


class ScoreText(str):
    """A message that is a recorded score, and not text that an answer may have printed."""

    score: RecordedScore


class NotebookProgress(NamedTuple):
    """One of the student's notebooks, and the unedited `lab` that it is a copy of."""

    lab: Path
    path: Path
    rows: list[tuple[ExerciseCells, State, str]]
    problem: str = ""
    """Why it has no rows, if it cannot be read."""


def read_progress(
    folder: Path, wanted: Sequence[str] = (), *, check: bool = False
) -> Iterator[NotebookProgress]:
    """The `states` of each of the student's notebooks in `folder`."""
    for lab, path in _notebooks(folder, wanted):
        name, rows, problem = path.relative_to(folder), [], ""
        try:
            rows = list(states(lab, read_notebook(path), check=check, folder=path.parent))
        except Unreadable as error:
            problem = f"{name} {error}."
        except (ValueError, SyntaxError) as error:  # an instructor's notebook that is being edited
            problem = f"{name}: {error}"
        yield NotebookProgress(lab, path, rows, problem)


def progress(folder: Path, wanted: Sequence[str] = (), *, check: bool = False) -> None:
    """Print the state of each exercise, as it was last saved or, with `check`, as it is now."""
    # A lab's editions in one folder count once, with each exercise in its best state.
    states_of: defaultdict[tuple[Path, str, bool], set[State]] = defaultdict(set)
    name = None
    for lab, path, rows, problem in read_progress(folder, wanted, check=check):
        name = path.relative_to(folder)
        if problem:
            print(problem)
            continue
        for exercise, state, _ in rows:
            states_of[path.with_name(lab.name), exercise.name, exercise.extension].add(state)
        if wanted or any(state != "not attempted" for _, state, _ in rows):
            print(name, *(_line(*row) for row in rows), sep="\n", flush=True)
        elif rows:
            print(f"{name}: not started, {len(rows)} to do")
    if name is None:
        raise SpecError(
            f"Found no lab in {folder}. Name the folder that holds your notebooks, "
            "or get them with `labsupport init DIR`."
        )
    print()
    totals = Counter(
        (extension, min(seen, key=list(SIGNS).index))
        for (_, _, extension), seen in states_of.items()
    )
    for extension, title in ((False, "Core"), (True, "Extensions")):
        if counts := [f"{totals[extension, s]} {s}" for s in SIGNS if totals[extension, s]]:
            print(f"{title}: {', '.join(counts)}.")
    if totals[False, "written"] or totals[True, "written"]:
        print(
            "'Written' means that the answer, as it is now, has no saved verdict. Run its cells "
            "and its check and save the notebook, or add --check."
        )


def _notebooks(folder: Path, wanted: Sequence[str]) -> list[tuple[Path, Path]]:
    """Each of the student's notebooks in `folder`, after the unedited lab that it is a copy of."""
    originals = {}  # of instructors' labs, by the student's notebook
    lab_folders = [m.parent for depth in range(3) for m in folder.glob("*/" * depth + MARKER)]
    for here in sorted(lab_folders):
        # Only a handout has the unedited notebook.
        labs = [*here.glob(f"{ORIGINAL}/*.ipynb")] or [here / f"{here.resolve().name}.ipynb"]
        originals.update({here / lab.name: lab for lab in labs if (here / lab.name).exists()})
        originals |= renamed_copies(labs, set(here.glob("[!.]*.ipynb")) - originals.keys())
    found = {
        path: lab
        for lab in shipped_labs()
        for path in editions_in(lab, folder, ["", "*/", f"*/{lab.stem}/"])
    } | originals
    others = {*folder.glob("[!.]*.ipynb"), *folder.glob("[!.]*/[!.]*.ipynb")} - found.keys()
    found |= renamed_copies(shipped_labs(), (p for p in others if p.parent not in lab_folders))
    chosen = choose_labs(wanted, [*shipped_labs(), *originals.values()])
    return [
        (lab, path)
        for path, lab in sorted(found.items(), key=lambda item: (item[1].name, item[0]))
        if lab in chosen and not any(p.startswith(".") for p in path.relative_to(folder).parts)
    ]


def states(
    lab: Path, work: Work, *, check: bool = False, folder: Path | None = None
) -> Iterator[tuple[ExerciseCells, State, str]]:
    """Each exercise of `lab`, its state in `work`, and its check's message or its score.

    `folder` holds the code of an instructor's lab.
    """
    verdicts = {}
    if check:
        clean = carry(read_lab(lab), work)
        for at, result in mark(clean, files=support_files(folder) if folder else None):
            verdicts[clean.cells[at].metadata.get("labsupport", {}).get("check")] = result
    unedited = read_notebook(lab)
    for exercise in exercises_in(unedited):
        name = exercise.name
        if not (answer := find_answer(work, name)):
            yield exercise, "not attempted", ""
        elif verdict := verdicts.get(name) or saved_verdict(work, name, answer.cell, unedited):
            message = verdict.message
            if verdict.score:
                message = ScoreText(verdict.score.text)
                message.score = verdict.score
            yield exercise, "passed" if verdict.passed else "failed", message
        else:
            yield exercise, "written", ""


def _line(exercise: ExerciseCells, state: State, message: str) -> str:
    name = f"{exercise.name} (extension)" if exercise.extension else exercise.name
    reason = re.sub(r"\A✗ \w+", "", message).partition("\n")[0] if state == "failed" else ""
    if isinstance(message, ScoreText):
        reason = f": {message}"
    return f"  {SIGNS[state]} {name:38} {state}{reason}"
