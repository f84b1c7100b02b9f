"""A user's own script as the program of a run, for `labsupport run`."""

from __future__ import annotations

import atexit
import sys
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.machinery import SourceFileLoader
from importlib.util import decode_source
from pathlib import Path
from types import CodeType

from labsupport.launch import serialization, tracebacks
from labsupport.launch.cell import RANK_NAMES
from labsupport.launch.errors import report
from labsupport.specs import SpecError

NAME_HINTS = {
    name: f"Only a %%torchrun cell is given `{name}`. In a script, write {name} = {value}."
    for name, value in {
        "rank": "dist.get_rank()",
        "world_size": "dist.get_world_size()",
        "device": 'torch.device("cuda" if torch.cuda.is_available() else "cpu")',
    }.items()
}


@dataclass(frozen=True)
class ScriptFile:
    """A script as a picklable program. Calling it runs the script as `python SCRIPT ARGS` would.

    `runpy.run_path` differs: it makes `__file__` equal to `sys.argv[0]`, and removes the script's
    `__main__` before its threads and exit handlers have finished.
    """

    file: str
    """The script's absolute path."""
    source: str
    """Its text when the run began, which every rank and every restart uses."""
    argv: tuple[str, ...]
    import_path: tuple[str, ...]

    def compile(self) -> CodeType:
        return compile(self.source, self.file, "exec", dont_inherit=True)

    def __call__(self) -> None:
        from labsupport.launch import interpreter  # imports torch

        namespace = vars(sys.modules["__main__"])
        for name in RANK_NAMES:  # A script that used them would fail under the real torchrun.
            namespace.pop(name, None)
        loader = SourceFileLoader("__main__", self.file)
        namespace.update(__file__=self.file, __cached__=None, __loader__=loader)
        sys.argv, sys.path[:] = list(self.argv), self.import_path
        try:
            exec(self.compile(), namespace)
        except SystemExit as stop:
            if stop.code in (None, 0):  # A rank takes these steps only if its program returns.
                interpreter.join_threads()
                atexit._run_exitfuncs()
            raise


def pack_script(name: str, arguments: Sequence[str]) -> serialization.SerializedProgram:
    """Serialize the script called `name`. Raises `SpecError` if it cannot be read or compiled."""
    source, path = _read(name), Path(name).absolute()
    # Python puts the folder of the program that it runs first on the path, unless it has -P.
    folders = sys.path if sys.flags.safe_path else [str(path.resolve().parent), *sys.path[1:]]
    script = ScriptFile(str(path), source, (name, *arguments), tuple(folders))
    try:
        with warnings.catch_warnings(action="ignore"):  # The ranks show them.
            code = script.compile()
    except SyntaxError as error:
        line = error.lineno or 1
        where = tracebacks.describe((script.file, line, "<module>"), {script.file: source})
        is_magic = source.split("\n")[:line][-1].lstrip().startswith(("%", "!"))
        hint = "A script is plain Python. Remove magics and ! commands." if is_magic else ""
        raise SpecError(report(f"{type(error).__name__}: {error.msg}", where, hint)) from None
    program = serialization.pack(lambda _: script, serialization.Origin({}), {})
    program.sources[script.file] = source
    program.code.append(code)
    return program


def _read(name: str) -> str:
    path = Path(name)
    if path.suffix.lower() == ".ipynb":
        raise SpecError(
            f"{name} is a notebook, not a Python script.\n"
            "  Run it in Jupyter, or save one of its cells with %%torchrun --save FILE."
        )
    try:
        source = decode_source(path.read_bytes())
    except IsADirectoryError:
        raise SpecError(f"{path} is a folder. Name the Python script in it.") from None
    except OSError as error:
        raise SpecError(
            f"Cannot read the script {name}: {error.strerror}. Check its path."
        ) from None
    except (SyntaxError, UnicodeError, LookupError) as error:
        reason = str(error)
    else:
        if "\0" not in source:
            return source
        reason = "it contains null bytes"
    raise SpecError(f"Cannot read {name} as Python source: {reason}.\n  Save it as text, in UTF-8.")
