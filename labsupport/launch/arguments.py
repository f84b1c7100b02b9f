"""Parsing the options of `%%torchrun` and `labsupport run`."""

import argparse
import difflib
import keyword
import re
import shlex
from typing import Any, NoReturn

from labsupport.launch.errors import LaunchError
from labsupport.launch.nodes import RENDEZVOUS, Nodes
from labsupport.launch.options import Options

# Matches a quoted string (kept) or a comment (removed). shlex's own handling of comments would also
# cut a file name at a "#".
COMMENT = re.compile(r"""('[^']*'|"[^"]*")|\s#.*""")


class LaunchOptionParser(argparse.ArgumentParser):
    """The options that the magic and the command share. The magic's docstring describes them."""

    argv_hint: str
    """Where the arguments for the user's own code go. It is shown after an unknown option."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(allow_abbrev=False, **settings)

        def add(*flags: str, **details: Any) -> None:
            self.add_argument(*flags, help=argparse.SUPPRESS, **details)

        add("-n", "--nproc-per-node", "--nproc_per_node", type=int)
        add("--timeout", type=float)
        add("--device", default="auto")
        add("--engine", default="auto")
        add("--record", default="comm")
        add("--max-restarts", "--max_restarts", type=int, default=0)
        add("--share-gpu", action="store_true")
        add("--wait-for-gpus", action="store_true")
        add("--dry-run", action="store_true")
        add("--ranks")
        # Accepted as in torchrun. It is always the default here.
        add("--standalone", action="store_true")
        add("--nnodes", type=int, default=1)
        add("--slurm", action="store_true")
        add("--srun", default="")
        add("--job-dir")
        for name in RENDEZVOUS:
            kind = int if name in ("node_rank", "master_port") else str
            add(f"--{name.replace('_', '-')}", f"--{name}", type=kind)

    @property
    def flags(self) -> dict[str, argparse.Action]:
        """Every spelling of every option."""
        return self._option_string_actions

    def parse_options(self, words: list[str]) -> argparse.Namespace:
        """Parse words that must all be options or their values."""
        words = list(words)
        # Join `--srun` to its value, which argparse would mistake for another option.
        while "--srun" in words[:-1]:
            at = words.index("--srun")
            words[at : at + 2] = [f"--srun={words[at + 1]}"]
        arguments, unknown = super().parse_known_args(words)
        if unknown:
            flag = unknown[0].partition("=")[0]
            near = difflib.get_close_matches(flag, self.flags, 1)
            guess = f" (did you mean {near[0]}?)" if near else ""
            self.error(f"unknown option {flag}{guess}.\n  {self.argv_hint}")
        return arguments


class Parser(LaunchOptionParser):
    """The first line of a `%%torchrun` cell. A mistake raises `LaunchError` instead of exiting."""

    argv_hint = "Arguments for the cell's own code go after --, as in %%torchrun -n 2 -- --lr 0.1"

    def __init__(self) -> None:
        super().__init__(prog="%%torchrun", add_help=False)
        self.add_argument("-o", "--output")
        self.add_argument("--save")
        self.add_argument("--session")

    def error(self, message: str) -> NoReturn:
        raise LaunchError(f"%%torchrun: {message}.\n  `%%torchrun?` lists the options.")

    def parse(self, *lines: str) -> argparse.Namespace:
        """Parse lines of options. A later line overrides an earlier one.

        The result's `argv` holds the words after `--`, from the last line that has a `--`.
        """
        options: list[str] = []
        argv: list[str] = []
        for line in lines:
            try:
                words = shlex.split(COMMENT.sub(r"\1", line))
            except ValueError as error:
                self.error(str(error).lower())
            if "--" in words:
                at = words.index("--")
                words, argv = words[:at], words[at + 1 :]
            options += words
        arguments = self.parse_options(options)
        arguments.argv = argv
        name = arguments.output
        if name is not None and (not name.isidentifier() or keyword.iskeyword(name)):
            self.error(f"-o needs a variable's name, not {name!r}")
        return arguments


def to_options(arguments: argparse.Namespace) -> Options:
    """Convert parsed arguments to validated `Options`."""
    arguments.nodes = Nodes(**{name: getattr(arguments, name) for name in Nodes.__match_args__})
    return Options(**{name: getattr(arguments, name) for name in Options.__match_args__})
