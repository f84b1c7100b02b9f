"""The cells that a self-test runs: a few that time the start-up, and then the solved labs'."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from labsupport.course.editions import solved_edition
from labsupport.course.labs import choose_labs, shipped_labs

START_UP = "start-up"
# A run that is cut short should already have tried the most. These come first: launching, streams
# and DDP, pipelines, recorded waits, all axes together, ZeRO-3, CUDA's attention kernels, offload,
# all-to-all, checkpoints, and the trainer.
FIRST = ("00", "04", "10", "17", "14", "06", "12", "07", "13", "18", "19")

_ALL_REDUCE = """
x = torch.ones(1, device=device)
dist.all_reduce(x)
assert x.item() == world_size"""


class Cell(NamedTuple):
    position: int
    """In the notebook, counting from 0 and including Markdown cells."""
    name: str
    code: str
    raises: str | None = None
    """The error that the cell is there to show."""


def start_up_cells() -> list[Cell]:
    cells = {
        "load the extension": "%load_ext labsupport",
        "import torch": "import torch\nimport torch.distributed as dist",
        "first trivial cell": f"%%torchrun{_ALL_REDUCE}",
        "next trivial cell": f"%%torchrun{_ALL_REDUCE}",
        "trivial cell on the CPU": f"%%torchrun --device cpu{_ALL_REDUCE}",
    }
    return [Cell(index, name, code) for index, (name, code) in enumerate(cells.items())]


def labs_in_order(wanted: Sequence[str]) -> list[Path]:
    labs = choose_labs(wanted, [lab for lab in shipped_labs() if lab.name[:2].isdecimal()])
    place = {number: at for at, number in enumerate(FIRST)}
    return sorted(labs, key=lambda lab: place.get(lab.name[:2], len(FIRST)))


def solved_cells(lab: Path) -> list[Cell]:
    import nbformat

    cells = []
    for index, cell in enumerate(solved_edition(nbformat.read(lab, 4)).cells):
        if cell.cell_type == "code" and cell.source.strip():
            shown = (output.ename for output in cell.outputs if output.output_type == "error")
            raises = next(shown) if "raises-exception" in cell.metadata.get("tags", ()) else None
            first_line = cell.source.strip().removeprefix("@exercise\n").partition("\n")[0]
            cells.append(Cell(index, first_line, cell.source, raises))
    return cells
