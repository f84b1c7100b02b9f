"""Reading a check's verdict from a saved notebook, if it still applies to the notebook's code."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

from labsupport.course.autograde import Verdict, Work
from labsupport.course.autograde.reading import Cell, RecordedScore
from labsupport.course.editions import checks
from labsupport.statements import Statement, reaching, statements, statements_of


class _SavedVerdict(NamedTuple):
    cell: int
    verdict: Verdict
    source: set[str] | None
    """The fingerprints from `checks/judged_source.py`. The first release recorded none."""


def saved_verdict(work: Work, name: str, answer: int, lab: Work) -> Verdict | None:
    """The latest verdict on `name`, unless the code that it judged has changed since.

    `answer` is the position of the answer's cell, and `lab` is the unedited notebook.
    """
    saved = [v for at, cell in enumerate(work.cells) for v in _verdicts_in(cell, at, name)]
    if not saved:
        return None
    saved.sort(key=lambda each: work.cells[each.cell].execution_count)
    every = statements(work.cells, [name])
    present = {statement.fingerprint for statement in every}
    code = [(at, cell.source) for at, cell in enumerate(lab.cells) if cell.cell_type == "code"]
    given = {s.fingerprint for at, source in code for s in statements_of(source, at)}
    recorded = [each for each in saved if each.source is not None]
    for each in reversed(recorded or saved[-1:]):
        own = _own_code(every, name, max(each.cell, answer), given)
        if each.source is None:
            is_current = _ran_last(work, each.cell, answer, own)
        else:
            is_current = {s.fingerprint for s in own} <= each.source <= present
        if is_current and each.source != set():
            return each.verdict
    return None


def _verdicts_in(cell: Cell, at: int, name: str) -> Iterator[_SavedVerdict]:
    source = score = None
    for output in cell.outputs:
        score = RecordedScore.read(output.get("metadata")) or score
        match output.get("metadata"):
            case {"labsupport": {"version": 1, "answer": answer, "source": list(hashes)}}:
                source = set(map(str, hashes)) if answer == name else source
                score = None  # Another check begins.
        if source is None and not checks(cell, name):
            continue
        message = str(output.get("evalue"))
        if output.get("ename") == "CheckFailed" and message.startswith(f"✗ {name}:"):
            yield _SavedVerdict(at, Verdict(False, message), source)
        elif f"✓ {name}:" in "".join(map(str, output.get("text") or "")):
            yield _SavedVerdict(at, Verdict.of_pass("", score), source)


def _own_code(
    every: list[Statement], name: str, check: int, given: Collection[str]
) -> list[Statement]:
    """The statements that the student wrote, and that "Run All" would use for this answer."""
    end = sum(statement.cell <= check for statement in every)
    return [s for s in reaching(every, end, [name]) if s.fingerprint not in given]


def _ran_last(work: Work, check: int, answer: int, own: list[Statement]) -> bool:
    """Whether the execution counts show that the check ran after the code that it judged."""
    counts = [cell.execution_count for cell in work.cells]
    cells = {answer, *(statement.cell for statement in own)}
    # Counts begin again after a restart. One that occurs twice may be from a later kernel.
    is_ambiguous = counts.count(counts[answer]) > 1 and counts[check] - counts[answer] > 1
    return not is_ambiguous and all(0 < counts[at] <= counts[check] for at in cells)
