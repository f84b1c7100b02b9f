"""The text in which `load_answers` says whose each answer is, and where it comes from."""

import textwrap
from collections.abc import Iterator
from pathlib import Path

from labsupport.course.autograde import find_answer, read_notebook
from labsupport.course.finding import shown
from labsupport.course.framework.sources import LabModule
from labsupport.course.saved_verdicts import saved_verdict

_WIDTH = 100
_STATES = _PASSED, _FAILED, _UNCHECKED, _REFERENCE = (
    "yours ✓",
    "yours ✗",
    "yours ?",
    "reference",
)
_LEGEND = {
    _FAILED: "✗ failed its last saved check. It is used as written, so fix it in its lab.",
    _UNCHECKED: "? has no saved verdict for its current code. Run its check in its lab.",
}


def summary(modules: list[LabModule], folder: Path) -> str:
    """A table of the answers by lab and state, and then notes on the notebooks that were read."""
    if not modules:
        return "There is nothing to load. Import the earlier answers before you call load_answers."
    lines, seen = [], set()
    for module in modules:
        states, title = _states(module), f"Lab {module.lab.stem[:2]}"
        seen |= set(states.values())
        for state in _STATES:
            if names := [name for name in states if states[name] == state]:
                lines.append(_wrapped(", ".join(names), f"{title:8}{state:11}"))
                title = ""
    notes = [text for state, text in _LEGEND.items() if state in seen]
    notes += [note for module in modules for note in _notes(module, folder)]
    notes += _absent(modules, folder)
    notes.append("Only saved notebooks are read. After you edit one, save it and run this again.")
    return "\n".join([*lines, "", *map(_wrapped, notes)])


def _states(module: LabModule) -> dict[str, str]:
    states, unedited = dict.fromkeys(module.answers, _REFERENCE), read_notebook(module.lab)
    for copy in module.copies[:1]:
        for name in states:
            if answer := find_answer(copy.work, name):
                verdict = saved_verdict(copy.work, name, answer.cell, unedited)
                states[name] = (_PASSED if verdict.passed else _FAILED) if verdict else _UNCHECKED
    return states


def _notes(module: LabModule, folder: Path) -> Iterator[str]:
    """Say which file was read, unless it is the only one and has the lab's name."""
    written = [shown(copy.path, folder) for copy in module.copies if copy.answers]
    if written and module.notebook and (written[1:] or module.notebook.name != module.lab.name):
        yield f"Lab {module.lab.stem[:2]} was read from {written[0]}."
    if others := ", ".join(written[1:]):
        yield (
            f"Your answers in {others} were not used. To use a notebook, name it "
            f"{module.lab.name}, and move the other copies to another folder."
        )


def _absent(modules: list[LabModule], folder: Path) -> Iterator[str]:
    if empty := [m for m in modules if m.copies and not m.copies[0].answers]:
        yield f"No answer is written in {_labs(empty)}. If you wrote some, they may be unsaved."
    if missing := [module for module in modules if not module.copies]:
        where = "this folder" if folder == Path() else folder
        yield (
            f"Your copy of {_labs(missing)} was not found, so the reference answers stand in. "
            f"Each lab must be in {where}, or in a folder with its name, such as "
            f"{folder / '..' / missing[0].lab.stem}."
        )


def _labs(modules: list[LabModule]) -> str:
    *others, last = (module.lab.stem[:2] for module in modules)
    return f"labs {', '.join(others)} and {last}" if others else f"lab {last}"


def _wrapped(text: str, start: str = "") -> str:
    return textwrap.TextWrapper(_WIDTH, start, " " * len(start), break_on_hyphens=False).fill(text)
