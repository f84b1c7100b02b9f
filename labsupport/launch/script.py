"""`--save`: writing a cell, with what it uses from the notebook, as a script for torchrun."""

from __future__ import annotations

import ast
import copy
import dataclasses
import hashlib
import inspect
import math
import shlex
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from labsupport.code_analysis import names_bound, names_read, names_read_at_definition
from labsupport.launch.cell import RANK_NAMES, TorchrunCell
from labsupport.launch.errors import LaunchError
from labsupport.launch.serialization import Origin

STAMP = "# Saved by %%torchrun (format 1), which replaces this file only while it is unedited: "
MAX_ELEMENTS = 1000
SETUP = """\
rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
{device}
torch.manual_seed(1000 + rank)
random.seed(1000 + rank)"""
DEVICE = {
    "cpu": 'device = torch.device("cpu")',
    "cuda": 'device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))\n'
    "torch.cuda.set_device(device)",
    "auto": """\
if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
else:
    device = torch.device("cpu")""",
}
INIT = 'dist.init_process_group("nccl" if device.type == "cuda" else "gloo")'
SHOW = """\
value = {expression}
if value is not None:
    print(f"[rank {{rank}}] {{value!r}}\\n", end="")  # One write, so that lines never mix."""
DESTROY = """\
dist.barrier()  # A rank that left early would close sockets under its peers.
dist.destroy_process_group()"""


@dataclass
class Definition:
    """The source that defines one name, and the other names that this source needs."""

    text: str
    needs: set[str]
    needs_first: set[str]
    """The names that must be defined earlier in the file: base classes, decorators and defaults."""


class ScriptWriter:
    """Collects source for the notebook's names, from their values and the cells that have run."""

    def __init__(self, origin: Origin, history: Sequence[str]) -> None:
        self.origin = origin
        self.imports = {"import os", "import random", "import torch"}
        self.definitions: dict[str, Definition] = {}
        self.seen = set(origin.local_names)
        self.rebuilt: list[str] = []
        self.latest: dict[str, tuple[ast.stmt, str]] = {}
        for source in history:
            try:
                found = [(s, name) for s in ast.parse(source).body for name in names_bound(s)]
            except (SyntaxError, ValueError):
                continue
            for statement, name in found:
                # Reinsert the name, to keep the dictionary in order of execution.
                self.latest.pop(name, None)
                self.latest[name] = statement, source

    def include(self, name: str) -> None:
        """Add an import or a definition for `name`, and for every name that it needs in turn."""
        if name in self.seen or name not in self.origin.namespace:
            return
        self.seen.add(name)
        value = self.origin.namespace[name]
        statement, source = self.latest.get(name, (None, ""))
        if isinstance(statement, ast.Import | ast.ImportFrom):
            narrowed = copy.copy(statement)
            narrowed.names = [
                a for a in statement.names if name in (a.asname, a.name.split(".")[0])
            ]
            self.imports.add(ast.unparse(narrowed))
        elif line := _import_of(value, name):
            # This covers an unwritten exercise, whose name refers to the reference answer.
            self.imports.add(line)
        elif isinstance(statement, ast.FunctionDef | ast.ClassDef):
            self.copy_statement(name, statement, source)
        elif (text := self.expression(value)) is not None:
            needs = names_read(ast.parse(text).body[0])
            self.define(name, Definition(f"{name} = {text}", needs, needs))
        elif statement and names_read(statement).isdisjoint({name, "get_ipython"}):
            self.copy_statement(name, statement, source)
            if not inspect.isroutine(value):
                self.rebuilt.append(name)
        else:
            raise LaunchError(
                f"--save cannot write the variable `{name}` ({type(value).__name__}) as source.\n"
                "  Create it inside the cell, or load it there from a file."
            )

    def copy_statement(self, name: str, statement: ast.stmt, source: str) -> None:
        """Define `name` by copying its statement from a cell, without any `@exercise` decorator."""
        lines = source.split("\n")
        text = ast.get_source_segment(source, statement) or ""
        first = names_read(statement)
        if isinstance(statement, ast.FunctionDef | ast.ClassDef):
            start = min(node.lineno for node in [statement, *statement.decorator_list])
            marks = {
                line
                for mark in statement.decorator_list
                if ast.unparse(mark).partition("(")[0].rpartition(".")[2] == "exercise"
                for line in range(mark.lineno, (mark.end_lineno or mark.lineno) + 1)
            }
            span = range(start, (statement.end_lineno or start) + 1)
            text = "\n".join(lines[number - 1] for number in span if number not in marks)
            statement = ast.parse(text).body[0]
            first = names_read_at_definition(statement)
        self.define(name, Definition(text, names_read(statement), first))

    def define(self, name: str, definition: Definition) -> None:
        self.definitions[name] = definition
        for needed in sorted(definition.needs):
            self.include(needed)

    def expression(self, value: Any) -> str | None:
        """An expression for the current value, or None if the value is too large or complex."""
        kind, torch = type(value), sys.modules.get("torch")
        if kind is float and not math.isfinite(value):
            return f'float("{value}")'
        if kind in (int, float, bool, str, bytes, range, type(None)):
            return repr(value)
        if torch and kind in (torch.dtype, torch.device):
            return str(value) if kind is torch.dtype else f'torch.device("{value}")'
        if torch and kind is torch.Tensor and 0 < value.numel() <= MAX_ELEMENTS:
            grad = ", requires_grad=True" if value.requires_grad else ""
            data = self.expression(value.tolist())
            return data and f"torch.tensor({data}, dtype={value.dtype}{grad})"
        if kind in (list, tuple) and len(value) <= MAX_ELEMENTS:
            opening, closing = "[]" if kind is list else ("(", ",)" if len(value) == 1 else ")")
            return self.listing(opening, [("", item) for item in value], closing)
        if kind is dict and all(type(key) in (str, int) for key in value):
            return self.listing("{", [(f"{key!r}: ", item) for key, item in value.items()], "}")
        if dataclasses.is_dataclass(kind) and self.origin.namespace.get(kind.__name__) is kind:
            given = [f.name for f in dataclasses.fields(kind) if f.init]
            return self.listing(
                f"{kind.__name__}(", [(f"{n}=", getattr(value, n)) for n in given], ")"
            )
        return None

    def listing(self, opening: str, items: list[tuple[str, Any]], closing: str) -> str | None:
        texts = []
        for prefix, item in items:
            if (text := self.expression(item)) is None:
                return None
            texts.append(prefix + text)
        return opening + ", ".join(texts) + closing

    def ordered(self) -> list[str]:
        """The definitions in order of execution, but with each one after those that it depends on.

        The two orders differ if a cell was run again after another cell that uses it.
        """
        texts: dict[str, None] = {}
        visited: set[str] = set()

        def visit(name: str, runs: bool) -> None:
            if name in self.definitions and name not in visited:
                visited.add(name)
                definition = self.definitions[name]
                runs = runs or name in self.rebuilt
                for needed in sorted(definition.needs if runs else definition.needs_first):
                    visit(needed, runs)
                texts[definition.text] = None

        for name in (*self.latest, *self.definitions):
            visit(name, False)
        return list(texts)


def _import_of(value: Any, name: str) -> str | None:
    if isinstance(value, ModuleType):
        return f"import {value.__name__}" + ("" if value.__name__ == name else f" as {name}")
    module, own = getattr(value, "__module__", "__main__"), getattr(value, "__name__", "")
    if module == "__main__" or getattr(sys.modules.get(module), str(own), object()) is not value:
        return None
    return f"from {module} import {own}" + ("" if own == name else f" as {name}")


def render(cell: TorchrunCell, writer: ScriptWriter, command: str, device: str) -> str:
    """Return the text of the script: imports, definitions, process group setup, and the cell."""
    statements = cell.statements()
    for name in sorted(cell.free_names()):
        writer.include(name)
    submodules = cell.submodules_used({n: writer.origin.namespace.get(n) for n in writer.seen})
    writer.imports |= {
        f"import {name}" for name in submodules if not name.startswith(("torch.", "os."))
    }
    lines = cell.body.split("\n")
    last = statements[-1] if statements else None
    if isinstance(last, ast.Expr) and not cell.keeps_value and not cell.is_silenced(last):
        text = ast.get_source_segment(cell.source, last) or ""
        alone = len(statements) == 1 or (statements[-2].end_lineno or 0) < last.lineno
        if alone and not text.startswith(("print(", "dist.", "main(")):
            shown = SHOW.format(expression=text if _stands_alone(text) else f"({text})")
            lines[last.lineno - 2 : (last.end_lineno or last.lineno) - 1] = [shown]
    futures = [line for line in lines if line.startswith("from __future__ import")]
    body = "\n".join(line for line in lines if line not in futures).strip("\n")
    setup = SETUP.format(device=DEVICE[device])
    ending = []
    used = cell.free_names().union(*(each.needs for each in writer.definitions.values()))
    if "display" in used:
        setup += "\ndisplay = print"
    code = ast.unparse(ast.Module(statements, [])) + "".join(writer.ordered())
    if "numpy" in code or any("numpy" in line for line in writer.imports):
        writer.imports.add("import numpy")
        setup += "\nnumpy.random.seed(1000 + rank)"
    if "init_process_group(" not in code:
        writer.imports.add("import torch.distributed as dist")
        setup += f"\n{INIT}"
        ending = [] if "destroy_process_group(" in code else [DESTROY]
    imports = "\n".join([*futures, *sorted(writer.imports, key=lambda x: (x[0] == "f", x))])
    # Build the notebook's objects before seeding by rank, so that they are equal on all ranks.
    same_seed = ["torch.manual_seed(0)"] if writer.rebuilt else []
    parts = [imports, *same_seed, *writer.ordered(), setup, body, *ending]
    # Python would read an argument such as --encoding=utf-16 on line 2 as the file's encoding.
    comment = "\n# ".join(["", *command.splitlines()]) if cell.argv else f" {command}"
    return f"# Run with:{comment}\n\n" + "\n\n\n".join(parts) + "\n"


def _stands_alone(expression: str) -> bool:
    """Whether an expression is still valid without the parentheses that it may have had."""
    try:
        ast.parse(f"value = {expression}")
    except SyntaxError:
        return False
    return True


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def _is_unedited(path: Path) -> bool:
    stamp, _, text = path.read_text("utf-8-sig", errors="replace").partition("\n")
    return stamp == STAMP + _digest(text)


def save(
    name: str, cell: TorchrunCell, origin: Origin, history: Sequence[str], ranks: int, device: str
) -> list[str]:
    """Write the script, and return what to tell the user."""
    if not name.isprintable():
        raise LaunchError(f"--save needs a file name without control characters, not {name!r}.")
    path = Path(name).expanduser()
    # Without "--", torchrun takes an argument such as --log for a short form of its own options.
    program = ["--", name, *cell.argv] if cell.argv else [name]
    command = f"torchrun --standalone --nproc-per-node {ranks} {shlex.join(program)}"
    writer = ScriptWriter(origin, history)
    writer.seen.update(RANK_NAMES)
    text = render(cell, writer, command, device)
    try:
        if path.exists() and not _is_unedited(path):
            return [
                f"Not saved: {name} contains your own changes. Delete it, or choose another name."
            ]
        path.write_text(f"{STAMP}{_digest(text)}\n{text}", "utf-8")
    except OSError as error:
        raise LaunchError(f"--save cannot write {name}: {error.strerror}.") from None
    notes = [f"Saved {name}. Run it with: {command}"]
    if writer.rebuilt:
        names = ", ".join(f"`{each}`" for each in writer.rebuilt)
        notes.append(f"The script creates {names} again, without any changes made by later cells.")
    return notes
