"""Reading a student's notebook. nbformat is stricter than grading needs to be."""

import json
import re
from pathlib import Path
from typing import Any, NamedTuple

MAX_BYTES = 100 * 10**6


class Unreadable(Exception):
    """A file is not a notebook. The message completes a sentence that starts with its name."""


class Cell(NamedTuple):
    id: str
    grade_id: str | None
    cell_type: str
    source: str
    execution_count: int  # 0 if it has not been run
    outputs: list[dict[str, Any]]


class Work(NamedTuple):
    """A student's notebook."""

    cells: list[Cell]
    edition: str | None = None
    """Identifies the text of the lab that it is a copy of. The first release has none."""


class RecordedScore(NamedTuple):
    """A project's score, as `checks/judged_source.py` records it in an output's metadata."""

    seconds: float
    peak_bytes: int
    medal: str | None
    text: str

    @classmethod
    def read(cls, metadata: Any) -> "RecordedScore | None":
        """The score in the metadata of an output or a cell, if it has one."""
        match metadata:
            case {"labsupport": {"score": {"medal": str() | None as medal} as score}}:
                match score:
                    case {"seconds": float(seconds), "peak_bytes": int(peak), "text": str(text)}:
                        return cls(seconds, peak, medal, text)
        return None


def read_notebook(path: Path) -> Work:
    try:
        if not path.is_file():
            raise Unreadable("is not a file")
        if path.stat().st_size > MAX_BYTES:
            raise Unreadable(f"is larger than {MAX_BYTES // 10**6} MB: clear its outputs")
        notebook = json.loads(path.read_bytes())  # json detects a BOM, and UTF-16
        cells = [_cell(cell) for cell in notebook["cells"] if cell]
        match notebook:
            case {"metadata": {"labsupport": {"edition": str(edition)}}}:
                return Work(cells, edition)
        return Work(cells)
    except OSError as error:
        raise Unreadable(f"cannot be read: {error.strerror}") from None
    except UnicodeDecodeError:
        raise Unreadable("is not a notebook in UTF-8: save it from Jupyter") from None
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise Unreadable("is not a Jupyter notebook, or is incomplete") from None


def _cell(cell: dict[str, Any]) -> Cell:
    source = re.sub(r"\r\n?", "\n", "".join(cell.get("source") or ""))
    metadata, count = cell.get("metadata"), cell.get("execution_count")
    marks = metadata.get("nbgrader") if isinstance(metadata, dict) else None
    return Cell(
        id=str(cell.get("id")),
        grade_id=str(marks.get("grade_id")) if isinstance(marks, dict) else None,
        cell_type=str(cell.get("cell_type")),
        source=source.encode(errors="replace").decode(),  # half a surrogate pair cannot be saved
        execution_count=count if isinstance(count, int) else 0,
        outputs=[output for output in cell.get("outputs") or [] if isinstance(output, dict)],
    )
