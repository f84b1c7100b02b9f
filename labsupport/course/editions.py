"""A lab's editions, and the exercises in them.

The executed edition is built from the source, with every cell and its outputs. The student's copy
and the solved edition are made from it.
"""

from __future__ import annotations

import ast
import contextlib
import copy
import hashlib
import re
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:  # nbformat takes seconds to import, which `labsupport progress` should not
    from nbformat import NotebookNode

    from labsupport.course.autograde.reading import Cell, Work

FORMAT_VERSION = 1

DIAGRAM = "diagram"
"""The tag of a cell that only draws. Students get its picture in place of the code."""
CI_ONLY = "ci-only"
"""The tag of a cell that tests the lab itself. Students do not get it."""
PROGRESS = "progress"
"""The tag of the cell that shows a student's progress. Running it does not count as an edit."""

_METADATA = {
    "kernelspec": {"display_name": "Python 3", "language": "python", "name": "python3"},
    "language_info": {"name": "python", "pygments_lexer": "ipython3"},
    "labsupport": {"format": FORMAT_VERSION},
}

_FENCED = re.compile(r"^```.*?^```", re.MULTILINE | re.DOTALL)
_FOLDS = re.compile(r"(?:<details>.*?</details>\s*?)+(?!\s*<details>)", re.DOTALL)
_HEADING = re.compile(r"^(#+) +(?:[\d.]+ +)?(.*)", re.MULTILINE)


class ExerciseCells(NamedTuple):
    """An exercise in a notebook. `answer` and `check` are the positions of its two cells."""

    name: str
    answer: int
    check: int
    extension: bool


def stub_in(cell: NotebookNode | Cell) -> ast.FunctionDef | ast.ClassDef | None:
    """The definition in an exercise's cell, which starts with `@exercise` and holds no other."""
    if cell.cell_type != "code" or not cell.source.startswith("@exercise\n"):
        return None
    match ast.parse(cell.source).body:
        case [ast.FunctionDef() | ast.ClassDef() as stub]:
            return stub
    raise ValueError(f"An exercise's cell must hold one definition and no more:\n{cell.source}")


def checks(cell: NotebookNode | Cell, name: str) -> bool:
    """Whether a line of this cell calls `check(name)`."""
    call = rf"(?m)^(?:%time +)?check\({name}[,)]"
    return cell.cell_type == "code" and bool(re.search(call, cell.source))


def exercises_in(lab: NotebookNode | Work) -> list[ExerciseCells]:
    """A lab's exercises. An extension is one under a heading that starts with "Extension"."""
    found = []
    headings: dict[int, str] = {}  # the headings above the cell, by level
    for at, cell in enumerate(lab.cells):
        if cell.cell_type == "markdown":
            for marks, title in _HEADING.findall(_FENCED.sub("", cell.source)):
                headings = {level: text for level, text in headings.items() if level < len(marks)}
                headings[len(marks)] = title
        elif stub := stub_in(cell):
            below = (i for i in range(at + 1, len(lab.cells)) if checks(lab.cells[i], stub.name))
            if (check := next(below, None)) is None:
                raise ValueError(f"No cell below the exercise calls check({stub.name}).")
            extension = any(title.startswith("Extension") for title in headings.values())
            found.append(ExerciseCells(stub.name, at, check, extension))
    return found


def read_lab(path: Path) -> NotebookNode:
    """Read a lab's notebook. Unlike `nbformat.read`, this accepts a byte-order mark."""
    import nbformat

    return nbformat.reads(path.read_text("utf-8-sig"), 4)


def has_tag(cell: NotebookNode, tag: str) -> bool:
    return tag in cell.metadata.get("tags", ())


def read_source(source: Path) -> NotebookNode:
    """The notebook for a jupytext source, not yet executed."""
    import jupytext  # only the course's authors need it

    cells = jupytext.read(source, fmt="py:percent").cells
    seen: Counter[str] = Counter()
    for cell in cells:
        cell.metadata = {"tags": cell.metadata.tags} if "tags" in cell.metadata else {}
        if cell.cell_type == "markdown":
            # Without a frame, the paragraph after a closed fold looks like the fold's text.
            cell.source = _FOLDS.sub(r"<blockquote>\n\g<0>\n</blockquote>", cell.source)
        # The same on every build. An exercise keeps its id even when its text changes.
        stub = stub_in(cell)
        name = stub.name if stub else source_id(cell.source)
        seen[name] += 1
        cell.id = name if seen[name] == 1 else f"{name}-{seen[name]}"
    notebook = new_notebook(cells)
    # Only a change to the text and code that students get makes a new edition.
    given = [c.source for c in cells if not (has_tag(c, CI_ONLY) or has_tag(c, DIAGRAM))]
    notebook.metadata.labsupport.edition = source_id("\n".join(given))
    return notebook


def source_id(source: str) -> str:
    """The id of a shipped cell with this source. Editing a cell does not change its id."""
    return hashlib.sha256(source.encode()).hexdigest()[:8]


def student_copy(executed: NotebookNode) -> NotebookNode:
    """The notebook that students get, in which nothing gives away a result before they run it.

    It has no outputs, execution counts or `CI_ONLY` cells. A `DIAGRAM` cell that has been run
    becomes a Markdown cell with its pictures.
    """
    notebook = copy.deepcopy(executed)
    notebook.metadata.pop("widgets", None)
    notebook.cells = [
        _as_pictures(cell) if has_tag(cell, DIAGRAM) else cell
        for cell in notebook.cells
        if not has_tag(cell, CI_ONLY)
    ]
    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.outputs, cell.execution_count = [], None
    return notebook


def _as_pictures(cell: NotebookNode) -> NotebookNode:
    """A Markdown cell with the pictures that `cell` drew, or `cell` itself if it has none."""
    import nbformat

    outputs = [
        output for output in cell.get("outputs", []) if "image/png" in output.get("data", {})
    ]
    if not outputs:
        return cell
    pictures = nbformat.v4.new_markdown_cell()
    pictures.id = cell.get("id", source_id(cell.source))
    pictures.attachments, images = {}, []
    for number, output in enumerate(outputs, 1):
        name = f"{pictures.id}-{number}.png"
        alt = output.metadata.get("image/png", {}).get("alt", "A diagram")
        alt = re.sub(r"[][\\`*_<$]", r"\\\g<0>", " ".join(alt.split()))
        pictures.attachments[name] = {"image/png": output.data["image/png"]}
        images.append(f"![{alt}](attachment:{name})")
    pictures.source = "\n\n".join(images)
    return pictures


def new_notebook(cells: list[NotebookNode]) -> NotebookNode:
    """A notebook with these cells and a lab's metadata."""
    import nbformat

    return nbformat.v4.new_notebook(cells=cells, metadata=nbformat.from_dict(_METADATA))


def solved_edition(notebook: NotebookNode, folder: Path = Path()) -> NotebookNode:
    """A copy of a lab with each stub replaced by its reference answer.

    `folder` holds the code of an instructor's lab. A stub whose answer it withholds is kept.
    """
    # These import torch, which is slow, and which reading a lab does not need.
    from labsupport.checks.student import is_withheld, solution

    solved = copy.deepcopy(notebook)
    with contextlib.chdir(folder):
        for cell in solved.cells:
            if (stub := stub_in(cell)) and not is_withheld(stub.name):
                cell.source = f"@exercise\n{solution(stub.name).rstrip()}"
    return solved
