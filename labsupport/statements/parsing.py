"""Splitting a cell into top-level statements, each with the names that it binds and needs."""

import ast
import copy
import hashlib
import re
import warnings
from dataclasses import dataclass, replace
from functools import lru_cache

from labsupport.code_analysis import (
    compile_statement,
    names_bound,
    names_read,
    names_read_at_definition,
)
from labsupport.statements.control_flow import reads_before_assigning
from labsupport.statements.ipython_syntax import shell_call, translate, without_magics

Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef

_DEFINITION = re.compile(r"^(?:@.*\n)*(?:def|class|import|from) |^\w+ = ", re.MULTILINE)
_UNPARSABLE = (SyntaxError, ValueError, RuntimeError, MemoryError)


@dataclass(frozen=True, eq=False)
class Statement:
    """One top-level statement, with the index of its cell."""

    cell: int
    node: ast.stmt
    source: str
    binds: frozenset[str]
    """The names that it assigns and, after `with_effects`, those whose values it changes.

    The name `*` means that it may affect any name, as a star import or a change to `sys.path` does.
    """
    needs: frozenset[str]
    """The global names that it reads, including in the bodies of its functions."""
    assigns: frozenset[str] = frozenset()
    """The names that it may assign, define or import itself."""
    replaces: frozenset[str] = frozenset()
    """The names that it assigns whichever branches it takes."""
    needs_at_once: frozenset[str] = frozenset()
    """The names that it reads outside the bodies of its functions."""
    fingerprint: str = ""
    """A hash of the code that ignores comments, docstrings and layout."""

    @property
    def is_import(self) -> bool:
        return isinstance(self.node, ast.Import | ast.ImportFrom)

    def defines(self, name: str) -> bool:
        """Whether the statement defines `name` with `def`, `class` or a plain assignment."""
        match self.node:
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                return self.node.name == name
            case ast.Assign(targets=[ast.Name(id=target)]):
                return target == name
        return False


def statements_of(source: str, cell: int = 0) -> list[Statement]:
    """The statements of one cell, which may use IPython's syntax.

    A cell with a syntax error gives the definitions that can be parsed on their own.
    """
    return [replace(statement, cell=cell) for statement in _parsable(source)]


@lru_cache(maxsize=2048)  # Every check of every submission parses the same lab.
def _parsable(source: str) -> list[Statement]:
    if (found := _parse(source)) is not None:
        return found
    starts = [match.start() for match in _DEFINITION.finditer(source)]
    parts = [source[a:b] for a, b in zip([0, *starts], [*starts, len(source)], strict=True)]
    if source.lstrip().startswith("%%"):
        parts = parts[1:]
    return [statement for part in parts for statement in _parse(part) or []]


def plain_python(source: str) -> str:
    """A cell's statements without its other IPython lines. A syntax error is left in place."""
    found = _parse(source)
    if not found or not re.search(r"[%!?]", source):
        return source
    return "\n\n".join(statement.source for statement in found)


def _parse(source: str) -> list[Statement] | None:
    try:
        # Ignore warnings about the student's code, such as invalid escape sequences.
        with warnings.catch_warnings(action="ignore"):
            text = translate(source)
            lines = text.split("\n")
            nodes = [part for node in ast.parse(text).body for part in without_magics(node)]
            return [_statement(n, lines) for node in nodes for n in _one_name_each(node)]
    except _UNPARSABLE:
        return None


def _one_name_each(node: ast.stmt) -> list[ast.stmt]:
    """Split `from a import b, c` into one import per name, so that each can be used on its own."""
    if not isinstance(node, ast.Import | ast.ImportFrom):
        return [node]
    imports = [copy.copy(node) for _ in node.names]
    for each, name in zip(imports, node.names, strict=True):
        each.names = [name]
    return [*imports]


def _statement(node: ast.stmt, lines: list[str]) -> Statement:
    source = ast.unparse(node)
    fingerprint = _fingerprint(source)
    if isinstance(node, Definition):  # Keep the original text, with its comments.
        first = min(part.lineno for part in [node, *node.decorator_list])
        text = "\n".join(lines[first - 1 : node.end_lineno])
        source = source if text.startswith("get_ipython()") else text
    try:
        code = compile_statement(node, ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
    except SyntaxError:  # Keep the statement, so that running it reports the error.
        assigns = frozenset([node.name] if isinstance(node, Definition) else [])
        return Statement(0, node, source, assigns, frozenset(), assigns, fingerprint=fingerprint)
    assigns = frozenset(names_bound(code))
    replaces: set[str] = set()
    needs = frozenset(names_read(code) & reads_before_assigning([node], replaces))
    if "get_ipython" in needs:  # A magic's argument may name variables, as in `x = !ls {folder}`.
        arguments = (call[-1] for part in ast.walk(node) if (call := shell_call(part)))
        needs |= set(re.findall(r"[^\W\d]\w*", " ".join(arguments)))
    if isinstance(node, ast.ImportFrom) and node.names[0].name == "*":
        assigns |= {"*"}
    at_once = needs & names_read_at_definition(code)
    return Statement(
        0, node, source, assigns, needs, assigns, frozenset(replaces), at_once, fingerprint
    )


def _fingerprint(source: str) -> str:
    tree = ast.parse(source)
    for node in ast.walk(tree):
        if isinstance(node, Definition) and ast.get_docstring(node) is not None:
            del node.body[0]
    return hashlib.sha256(ast.unparse(tree).encode(errors="replace")).hexdigest()[:12]
