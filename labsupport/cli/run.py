"""The `labsupport run` command, which runs a user's own script as `%%torchrun` runs a cell."""

from __future__ import annotations

import argparse
import inspect
import itertools
import os
import re
import sys
import tempfile
import textwrap
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from labsupport.cli.options import Commands
from labsupport.launch import RunFailed, RunInterrupted, placement
from labsupport.launch.arguments import LaunchOptionParser, to_options
from labsupport.launch.run import launch
from labsupport.launch.screen import Terminal
from labsupport.launch.script_file import NAME_HINTS, pack_script
from labsupport.specs import SpecError

if TYPE_CHECKING:
    from labsupport.trace import Trace

_SUMMARY = "Run your own script as torchrun does, with hang reports, NCCL's rules and a trace."
_ONLY_IN_A_CELL = {
    **dict.fromkeys(
        ("-o", "--output"), "keeps a run in a notebook's variable. Use --trace DIR for the trace"
    ),
    "--save": "saves a cell as a script, and this is already a script",
    "--session": "keeps ranks alive between a notebook's cells, and a script runs only once",
}


def add_commands(commands: Commands) -> None:
    commands.add_parser("run", help=_SUMMARY)
    commands.choices["run"] = _RunParser()


class _RunParser(LaunchOptionParser):
    """Parses options up to the script's name, and leaves every later word to the script."""

    argv_hint = "The script's own arguments go after its name."

    def __init__(self) -> None:
        super().__init__(
            prog="labsupport run",
            usage="%(prog)s [-n N] [OPTION ...] SCRIPT [ARG ...]",
            description=f"{_SUMMARY} Every word after SCRIPT is passed to the script.",
        )
        self.add_argument(
            "--trace",
            type=Path,
            metavar="DIR",
            help="a new or empty folder for the trace (default: a new folder here, such as "
            "train-trace-2 for train.py)",
        )
        self.set_defaults(command=_run)

    def parse_known_args(self, args: Iterable[str] | None = None, namespace: Any = None) -> Any:
        words, at = list(args or ()), 0
        while at < len(words) and words[at].startswith("-") and words[at] != "--":
            if reason := _ONLY_IN_A_CELL.get(flag := words[at].partition("=")[0]):
                self.error(f"{flag} is only for %%torchrun. It {reason}.")
            at += 2 if words[at] in self.flags and self.flags[words[at]].nargs != 0 else 1
        arguments, rest = self.parse_options(words[:at]), words[at:]
        if "--" in rest[:2]:  # As in torchrun, it may come just before or after the script.
            rest.remove("--")
        if not rest:
            self.error("name the script to run.")
        arguments.script, *arguments.argv = rest
        return arguments, []

    def format_help(self) -> str:
        """Add the descriptions of the shared options, from the magic's docstring."""
        from labsupport.launch.magic import TorchrunMagics  # imports IPython, which is slow

        manual = inspect.getdoc(TorchrunMagics.torchrun) or ""
        entries = re.finditer(r"(?m)^(-[\w-]+).*\n(?: +.*\n)+", manual)
        text = "".join(entry[0] for entry in entries if entry[1] in self.flags)
        text = re.sub(r"\bcell\b", "script", text).replace("notebook's folder", "current folder")
        return f"{super().format_help()}\noptions of the run:\n{textwrap.indent(text, '  ')}"


def _run(args: argparse.Namespace) -> int:
    placement.require_posix()
    options, screen = to_options(args), Terminal()
    program = pack_script(args.script, args.argv)
    if args.trace is not None:
        if options.record == "off":
            raise SpecError("--record off records no trace. Remove it, or remove --trace.")
        _prepare(args.trace)
    try:
        run = launch(program, options, screen, NAME_HINTS)
        status, trace = 0, None if options.record == "off" else run.trace
    except (RunFailed, RunInterrupted) as failure:
        print(failure, file=sys.stderr, flush=True)
        status = 130 if isinstance(failure, RunInterrupted) else 1
        trace = failure.trace
    if trace is not None and options.record != "off":
        screen.write(_save(trace, args.trace, Path(args.script).stem))
    return status


def _prepare(folder: Path) -> None:
    """Create the folder that `--trace` names, so that a mistake is found before the run."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if any(folder.iterdir()):
            problem = "it is not empty"
        elif not os.access(folder, os.W_OK):
            problem = "it is not writable"
        else:
            return
    except OSError as error:
        problem = str(error.strerror)
    raise SpecError(f"Cannot save the trace in {folder}: {problem}. Name a new or empty folder.")


def _new_folder(stem: str) -> Path:
    """Create the first of `STEM-trace`, `STEM-trace-2` and so on that does not exist."""
    for number in itertools.count(1):
        folder = Path(f"{stem}-trace" + (f"-{number}" if number > 1 else ""))
        with suppress(FileExistsError):
            folder.mkdir()
            break
    return folder


def _save(trace: Trace, folder: Path | None, stem: str) -> list[str]:
    """Save the trace, among the temporary files if need be, and return what to tell the user."""
    lines = []
    try:
        trace.save(folder := folder or _new_folder(stem))
    except OSError as error:
        lines.append(f"The trace cannot be saved in {folder or 'this folder'}: {error.strerror}.")
        try:
            trace.save(folder := Path(tempfile.mkdtemp(prefix="trace-")))
        except OSError:
            return lines
    is_one_node = len(trace.ranks) < trace.world_size and not trace.dry_run
    ranks = f", ranks={list(trace.ranks)}" if is_one_node else ""
    cluster = ', "h100"' if trace.dry_run else ""
    return [
        *lines,
        f"The trace is in {folder}. To look at it, run this in a notebook:",
        "  from labsupport import plots",
        "  from labsupport.trace import Trace",
        f"  trace = Trace.load({str(folder)!r}{ranks})",
        f"  plots.timeline(trace{cluster})  # or trace.summary(), for a table",
    ]
