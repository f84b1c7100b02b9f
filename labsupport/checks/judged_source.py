"""Recording, next to a verdict, which source it judged. `labsupport progress` reads the record.

The record is the metadata of an output with no content. Notebooks save it and do not show it, and
nbval does not compare it. It lists the fingerprints of the statements that made the answer, which
come from the cells that the kernel has run.
"""

import traceback
from typing import Any

from labsupport.launch.notebook import running_shell
from labsupport.statements import Statement, reaching, statements_of, with_effects

_VERSION = 1  # `course/saved_verdicts.py` reads this format.

_failed_at: dict[tuple[int, str], int] = {}
"""For each cell in the history that raised an error, by position and source, the error's line."""


def record_source(answer: Any) -> None:
    """Add the record to the running cell's outputs. Outside a notebook, this does nothing."""
    shell = running_shell()
    if not hasattr(shell, "kernel"):
        return
    name, source = answer.__name__, []
    if shell.user_ns.get(name) is answer:
        ran = with_effects(_statements_run(shell), [name])
        source = sorted({statement.fingerprint for statement in reaching(ran, len(ran), [name])})
    record = {"version": _VERSION, "answer": name, "source": source}
    shell.display_pub.publish({}, metadata={"labsupport": record})


def record_score(seconds: float, peak_bytes: int, medal: str | None, text: str) -> None:
    """Add a project's score to the cell's outputs, apart from any text that an answer can print."""
    if hasattr(shell := running_shell(), "kernel"):
        score = {
            "seconds": float(seconds),
            "peak_bytes": int(peak_bytes),
            "medal": medal,
            "text": text,
        }
        shell.display_pub.publish(
            {}, metadata={"labsupport": {"version": _VERSION, "score": score}}
        )


def _statements_run(shell: Any) -> list[Statement]:
    ran = []
    for at, source in enumerate(shell.history_manager.input_hist_raw):
        line = _failed_at.get((at, source))
        found = statements_of(source)
        ran += [s for s in found if line is None or (s.node.end_lineno or 0) < line]
    return ran


def _note_failure(result: Any) -> None:
    if result is None or result.success or not result.info.store_history:
        return
    history = running_shell().history_manager.input_hist_raw
    frames = traceback.walk_tb(result.error_in_exec and result.error_in_exec.__traceback__)
    lines = (line for frame, line in frames if frame.f_code.co_name == "<module>")
    _failed_at[len(history) - 1, history[-1]] = next(lines, 0)


if _shell := running_shell():
    _shell.events.register("post_run_cell", _note_failure)
