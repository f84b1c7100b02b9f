"""The body of a `%%torchrun` cell: what it needs from the notebook, and how a rank runs it."""

from __future__ import annotations

import ast
import functools
import importlib
import pdb
import sys
import traceback
import warnings
from collections.abc import Set
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from labsupport.code_analysis import code_objects, compile_statement, names_bound, names_read
from labsupport.launch import display, serialization
from labsupport.launch.errors import LaunchError

RANK_NAMES = ("rank", "world_size", "device")
REJECTED = (
    "argparse rejected the cell's arguments, for the reason that it printed above.\n"
    "Pass arguments after -- on the first line, as in %%torchrun -n 2 -- --lr 0.1"
)
# Statements that bind their names unconditionally, unlike `if` or `for`.
ALWAYS_BIND = (
    ast.Assign,
    ast.AnnAssign,
    ast.Import,
    ast.ImportFrom,
    ast.FunctionDef,
    ast.ClassDef,
)


@dataclass(frozen=True)
class TorchrunCell:
    """A `%%torchrun` cell as a picklable program.

    Calling it runs the cell in a rank's `__main__`.
    """

    source: str
    """The cell's text, including the magic's line, so that line numbers match the editor's."""
    label: str
    keeps_value: bool
    """Whether the value of the last expression is returned to the notebook instead of displayed."""
    variables: dict[str, Any] = field(default_factory=dict)
    submodules: tuple[str, ...] = ()
    argv: tuple[str, ...] = ()
    """The arguments that follow `--` on the magic's line."""

    @property
    def body(self) -> str:
        return self.source.partition("\n")[2]

    def statements(self) -> list[ast.stmt]:
        try:
            with warnings.catch_warnings(action="ignore"):
                tree = ast.parse("\n" + self.body, self.label)
                # Some errors, such as `return` outside a function, are found only by compiling.
                compile(tree, self.label, "exec", dont_inherit=True)
        except (SyntaxError, ValueError) as error:
            raise LaunchError(self.describe(error)) from None
        return tree.body

    def describe(self, error: SyntaxError | ValueError) -> str:
        if not isinstance(error, SyntaxError) or not error.lineno:
            return f"{self.label} cannot be compiled: {error}"
        text = "".join(self.source.split("\n")[error.lineno - 1 : error.lineno]).strip()
        message = (
            f"{type(error).__name__}: {error.msg}\n  {self.label}, line {error.lineno}:  {text}"
        )
        if text.startswith(("%", "!")):
            message += "\n  Ranks run plain Python. Put magics and ! commands in another cell."
        return message

    def free_names(self) -> set[str]:
        """The names that the cell may read before it assigns them."""
        free: set[str] = set()
        bound: set[str] = set()
        for statement in self.statements():
            free |= names_read(statement) - bound
            if isinstance(statement, ALWAYS_BIND):
                bound |= names_bound(statement)
        return free

    def bound_names(self) -> set[str]:
        return set(self._bound_names)

    @functools.cached_property  # A run asks several times.
    def _bound_names(self) -> set[str]:
        return set().union(*map(names_bound, self.statements()))

    def pack(
        self, origin: serialization.Origin, also: Set[str] = frozenset()
    ) -> serialization.SerializedProgram:
        """Serialize the cell with the notebook variables that it uses, and if possible `also`."""
        free = self.free_names()
        names = sorted((free | also) & origin.namespace.keys())
        variables = {name: origin.namespace[name] for name in names}
        cell = replace(self, submodules=self.submodules_used(variables))
        optional = self.bound_names() | (also - free)
        program = serialization.pack(
            lambda sent: replace(cell, variables=sent), origin, variables, optional
        )
        program.sources[self.label] = self.source
        program.code += map(compile_statement, self.statements())
        return program

    def submodules_used(self, variables: dict[str, Any]) -> tuple[str, ...]:
        """The submodules that the cell may reach as attributes of the modules in `variables`.

        After `import a.b` the notebook holds only `a`, and a rank would import `a` without `b`.
        """
        attributes = {n for s in self.statements() for c in code_objects(s) for n in c.co_names}
        found = [value.__name__ for value in variables.values() if isinstance(value, ModuleType)]
        roots = len(found)
        for parent in found:  # The loop also visits the names that it appends.
            found += [name for a in sorted(attributes) if (name := f"{parent}.{a}") in sys.modules]
        return tuple(found[roots:])

    def __call__(self) -> Any:
        sys.argv = ["torchrun", *self.argv]
        try:
            return self.run()
        except SystemExit as stop:
            *_, (innermost, _) = traceback.walk_tb(stop.__traceback__)
            if not stop.code or innermost.f_globals.get("__name__") != "argparse":
                raise
            raise ValueError(REJECTED).with_traceback(stop.__traceback__) from None

    def run(self) -> Any:
        namespace = vars(sys.modules["__main__"])
        namespace.update(self.variables)
        for name in self.submodules:
            importlib.import_module(name)
        # A rank has no shell, so IPython's `display` would only print the object.
        if "IPython.display" in self.source:
            vars(importlib.import_module("IPython.display"))["display"] = display.display
        if "IPython.core.debugger" in self.source:
            vars(importlib.import_module("IPython.core.debugger"))["set_trace"] = pdb.set_trace
        if "__file__" in self.source:  # A pasted script may look for files in its own folder.
            namespace.setdefault("__file__", str(Path("cell.py").absolute()))
        statements = ast.parse("\n" + self.body, self.label).body
        last = statements[-1] if statements else None
        if not isinstance(last, ast.Expr):
            exec(self.compile(ast.Module(statements, []), "exec"), namespace)
            return None
        exec(self.compile(ast.Module(statements[:-1], []), "exec"), namespace)
        value = eval(self.compile(ast.Expression(last.value), "eval"), namespace)
        if self.keeps_value:
            return value
        if value is not None and not self.is_silenced(last):
            display.display(value)
        return None

    def compile(self, tree: ast.Module | ast.Expression, mode: str) -> CodeType:
        return compile(tree, self.label, mode, dont_inherit=True)

    def is_silenced(self, last: ast.stmt) -> bool:
        """Whether a semicolon follows the last expression, which hides its value as in any cell."""
        line = self.source.split("\n")[(last.end_lineno or last.lineno) - 1]
        return line.encode()[last.end_col_offset :].lstrip().startswith(b";")
