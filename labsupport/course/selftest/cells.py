"""The cells that a self-test runs: a few that time the start-up, and then the solved labs'."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from labsupport.course.editions import exercises_in, read_lab, solved_edition
from labsupport.course.labs import find_labs, shipped_labs

START_UP = "start-up"
# A run that is cut short should already have covered the most. First come: launching, streams
# and DDP, pipelines, recorded waits, all axes together, ZeRO-3, CUDA's attention kernels, offload,
# all-to-all, checkpoints, the trainer, and the student's framework.
FIRST = ("00", "04", "10", "17", "14", "06", "12", "07", "13", "18", "19", "22")

_ALL_REDUCE = """
x = torch.ones(1, device=device)
dist.all_reduce(x)
assert x.item() == world_size"""


class SelftestCell(NamedTuple):
    position: int
    """In the notebook, counting from 0 and including Markdown cells."""
    name: str
    code: str
    raises: str | None = None
    """The name of the error that the cell must raise, or "" if any error will do."""


def start_up_cells() -> list[SelftestCell]:
    cells = {
        "load the extension": "%load_ext labsupport",
        "import torch": "import torch\nimport torch.distributed as dist",
        "first trivial cell": f"%%torchrun{_ALL_REDUCE}",
        "next trivial cell": f"%%torchrun{_ALL_REDUCE}",
        "trivial cell on the CPU": f"%%torchrun --device cpu{_ALL_REDUCE}",
    }
    return [SelftestCell(index, name, code) for index, (name, code) in enumerate(cells.items())]


def labs_in_order(wanted: Sequence[str]) -> list[Path]:
    labs = find_labs(wanted, [lab for lab in shipped_labs() if lab.name[:2].isdecimal()])
    place = {number: at for at, number in enumerate(FIRST)}
    return sorted(labs, key=lambda lab: place.get(lab.name[:2], len(FIRST)))


def solved_cells(lab: Path) -> list[SelftestCell]:
    notebook = read_lab(lab)
    solved = solved_edition(notebook, lab.parent)
    # A handout cannot pass the check of an exercise whose answer it withholds.
    withheld = {
        exercise.check
        for exercise in exercises_in(notebook)
        if solved.cells[exercise.answer].source == notebook.cells[exercise.answer].source
    }
    cells = []
    for index, cell in enumerate(solved.cells):
        if cell.cell_type == "code" and cell.source.strip() and index not in withheld:
            shown = (output.ename for output in cell.outputs if output.output_type == "error")
            must_raise = "raises-exception" in cell.metadata.get("tags", ())
            raises = next(shown, "") if must_raise else None
            first_line = cell.source.strip().removeprefix("@exercise\n").partition("\n")[0]
            cells.append(SelftestCell(index, first_line, cell.source, raises))
    return cells
