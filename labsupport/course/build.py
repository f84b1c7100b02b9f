"""For authors: rebuild notebooks from their sources, or write their solved editions.

python -m labsupport.course.build notebooks/src/01_collectives.py ...
python -m labsupport.course.build --solved build/solved
"""

import argparse
import sys
import time
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError

from labsupport.course.editions import PROGRESS, has_tag, read_source, solved_edition
from labsupport.course.labs import shipped_labs
from labsupport.plots.still import keep_only_stills


class _Client(NotebookClient):
    def on_comm_open_jupyter_widget(self, msg: dict) -> None:
        """nbclient's imitation of a widget front end can stall, and nothing here needs it."""


def build(source: Path) -> Path:
    """Execute a source, and write the executed edition in the folder above it."""
    notebook = read_source(source)
    metadata = notebook.metadata.copy()
    _Client(
        notebook, timeout=600, record_timing=False, store_widget_state=False, coalesce_streams=True
    ).execute()
    notebook.metadata = metadata
    for cell in notebook.cells:
        keep_only_stills(cell.get("outputs", []))  # a widget needs a kernel
        if has_tag(cell, PROGRESS):
            cell.outputs = []  # It would show the author's own progress.
    target = source.parents[1] / f"{source.stem}.ipynb"
    nbformat.write(notebook, target)
    return target


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sources", nargs="*", type=Path, help="jupytext sources to rebuild")
    parser.add_argument("--solved", type=Path, metavar="DIR", help="write solved editions here")
    args = parser.parse_args()
    for source in args.sources:
        start = time.monotonic()
        try:
            target = build(source)
        except CellExecutionError as error:
            sys.exit(f"{source}: {error}")
        print(f"{target} ({time.monotonic() - start:.0f} s)")
    if args.solved:
        args.solved.mkdir(parents=True, exist_ok=True)
        for lab in shipped_labs():
            nbformat.write(solved_edition(nbformat.read(lab, 4)), args.solved / lab.name)


if __name__ == "__main__":
    main()
