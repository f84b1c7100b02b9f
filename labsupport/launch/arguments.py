"""Parsing the options on the first line of a `%%torchrun` cell."""

import argparse
import difflib
import keyword
import re
import shlex
from typing import NoReturn

from labsupport.launch.errors import LaunchError
from labsupport.launch.nodes import RENDEZVOUS, Nodes
from labsupport.launch.options import Options

# Matches a quoted string (kept) or a comment (removed). shlex's own handling of comments would also
# cut a file name at a "#".
COMMENT = re.compile(r"""('[^']*'|"[^"]*")|\s#.*""")


class Parser(argparse.ArgumentParser):
    """The options of `%%torchrun`. A mistake raises `LaunchError` instead of exiting."""

    def __init__(self) -> None:
        super().__init__(prog="%%torchrun", add_help=False, allow_abbrev=False)
        self.add_argument("-n", "--nproc-per-node", "--nproc_per_node", type=int)
        self.add_argument("-o", "--output")
        self.add_argument("--save")
        self.add_argument("--session")
        self.add_argument("--timeout", type=float)
        self.add_argument("--device", default="auto")
        self.add_argument("--engine", default="auto")
        self.add_argument("--record", default="comm")
        self.add_argument("--max-restarts", "--max_restarts", type=int, default=0)
        self.add_argument("--share-gpu", action="store_true")
        self.add_argument("--wait-for-gpus", action="store_true")
        self.add_argument("--dry-run", action="store_true")
        self.add_argument("--ranks")
        # Accepted as in torchrun. It is always the default here.
        self.add_argument("--standalone", action="store_true")
        self.add_argument("--nnodes", type=int, default=1)
        self.add_argument("--slurm", action="store_true")
        self.add_argument("--srun", default="")
        self.add_argument("--job-dir")
        for name in RENDEZVOUS:
            kind = int if name in ("node_rank", "master_port") else str
            self.add_argument(f"--{name.replace('_', '-')}", f"--{name}", type=kind)

    def error(self, message: str) -> NoReturn:
        raise LaunchError(f"%%torchrun: {message}.\n  `%%torchrun?` lists the options.")

    def parse(self, *lines: str) -> argparse.Namespace:
        """Parse lines of options. A later line overrides an earlier one."""
        try:
            words = [word for line in lines for word in shlex.split(COMMENT.sub(r"\1", line))]
        except ValueError as error:
            self.error(str(error).lower())
        # Join `--srun` to its value, which argparse would mistake for another option.
        while "--srun" in words[:-1]:
            at = words.index("--srun")
            words[at : at + 2] = [f"--srun={words[at + 1]}"]
        arguments, unknown = self.parse_known_args(words)
        if unknown:
            flag = unknown[0].partition("=")[0]
            near = difflib.get_close_matches(flag, self._option_string_actions, 1)
            self.error(f"unknown option {flag}" + (f" (did you mean {near[0]}?)" if near else ""))
        name = arguments.output
        if name is not None and (not name.isidentifier() or keyword.iskeyword(name)):
            self.error(f"-o needs a variable's name, not {name!r}")
        return arguments


def to_options(arguments: argparse.Namespace) -> Options:
    """Convert parsed arguments to validated `Options`."""
    arguments.nodes = Nodes(**{name: getattr(arguments, name) for name in Nodes.__match_args__})
    return Options(**{name: getattr(arguments, name) for name in Options.__match_args__})
