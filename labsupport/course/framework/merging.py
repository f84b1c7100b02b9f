"""Merging the code that each of a lab's answers needs into one module.

A notebook can give one name several meanings in turn, such as a `helper` for each answer. A module
has only one, so the later meanings get names of their own: `helper_2`, and so on.
"""

import ast
import copy
import re
from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import replace
from itertools import count
from typing import Literal, NamedTuple

from labsupport.statements import Statement, needed, statements_of
from labsupport.statements.parsing import Definition

Author = Literal["student", "course", "stand-in"]


class LabCode(NamedTuple):
    """One top-level statement of a lab's module, and the cell that it comes from."""

    statement: Statement
    author: Author
    label: str
    """Names the lab and the cell, for tracebacks."""
    cell_source: str
    """The text that the line numbers of `statement.node` refer to."""
    loads: str = ""
    """If it is an import that `load_answers` replaces with an earlier answer, that exercise."""


def merge(programs: Sequence[list[LabCode]], exercises: Collection[str]) -> list[LabCode]:
    """Join `programs`, each of which defines one answer, so that each keeps its behaviour.

    What they have in common appears once. The names of `exercises` never change.
    """
    words = {w for code in programs for each in code for w in re.findall(r"\w+", each.cell_source)}
    given: dict[Hashable, str] = {}  # the name in the module, for each meaning
    merged: list[LabCode] = []
    for code in programs:
        assigned = sorted({n for each in code for n in each.statement.assigns} - {"*", *exercises})
        meanings = {name: (name, _meaning(name, code)) for name in assigned}
        fresh = {name for name in assigned if meanings[name] not in given}
        # A statement that runs again must not change a value that an earlier answer uses.
        changed = [set(each.statement.binds) for each in code if not each.statement.is_import]
        variables = {n for e in code if not e.statement.is_import for n in e.statement.assigns}
        while more := {n for s in changed if s & fresh for n in s & variables} - {
            *fresh,
            *exercises,
        }:
            fresh |= more
        taken = {each_name for each in merged for each_name in each.statement.assigns}
        names = {name: given.get(meanings[name], name) for name in assigned}
        for name in sorted(fresh & taken):
            names[name] = next(new for n in count(2) if (new := f"{name}_{n}") not in words)
            words.add(names[name])
        for name in fresh:
            given.setdefault(meanings[name], names[name])
        present = {each.statement.fingerprint for each in merged}
        for each in code:
            renamed = each.statement
            for name in sorted((renamed.binds | renamed.needs) & names.keys()):
                renamed = _renamed(renamed, name, names[name]) if names[name] != name else renamed
            if each.statement.binds & fresh or renamed.fingerprint not in present:
                merged.append(each._replace(statement=renamed))
    return merged


def _meaning(name: str, code: list[LabCode]) -> Hashable:
    """What gives `name` its value in `code`."""
    last = [each for each in code if name in each.statement.assigns][-1]
    match last.statement.node:
        case ast.Import(names=[ast.alias(name=module, asname=asname)]):
            return module if asname else name  # `import a.b` binds the same `a` as `import a`
        case ast.ImportFrom():
            return last.loads or last.statement.fingerprint
    every = [each.statement for each in code]
    used = needed([name], lambda other: (s for s in every if other in s.binds))
    return tuple(
        (each.statement.fingerprint, each.loads) for each in code if each.statement in used
    )


def _renamed(statement: Statement, old: str, new: str) -> Statement:
    """The statement with the global `old` called `new`, in both its tree and its text."""
    node = copy.deepcopy(statement.node)
    for use in _uses(node, old):
        _rename(use, old, new)
    source = ast.unparse(node)
    if isinstance(node, Definition):  # Keep its comments and layout.
        lines = [line.encode() for line in statement.source.split("\n")]
        uses = _uses(ast.parse(statement.source).body[0], old)
        for line, column in sorted({(u.lineno - 1, u.col_offset) for u in uses}, reverse=True):
            rest = re.sub(rf"\b{old}\b", new, lines[line][column:].decode(), count=1)
            lines[line] = lines[line][:column] + rest.encode()
        source = b"\n".join(lines).decode()
    (parsed,) = statements_of(source, statement.cell)
    binds = frozenset(new if name == old else name for name in statement.binds)
    return replace(parsed, node=node, source=source, binds=binds)


def _uses(node: ast.AST, name: str) -> Iterator[ast.Name | ast.Global | ast.alias | Definition]:
    """The nodes that spell the variable `name`, apart from parameters and class attributes."""
    children = list(ast.iter_child_nodes(node))
    match node:
        case ast.Name() if node.id == name:
            yield node
        case ast.Global() if name in node.names:
            yield node
        case ast.alias() if (node.asname or node.name) == name:
            yield node
        case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef() if node.name == name:
            yield node
    match node:
        case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.Lambda():
            if any(isinstance(a, ast.arg) and a.arg == name for a in ast.walk(node.args)):
                children = [node.args, *getattr(node, "decorator_list", [])]
        case ast.ClassDef():
            # Only the bodies of its methods still see a global that an attribute hides.
            members = (part for each in node.body for part in statements_of(ast.unparse(each)))
            if any(name in member.assigns for member in members):
                methods = [each for each in node.body if isinstance(each, Definition)]
                yield from (u for m in methods for u in _uses(m, name) if u is not m)
                children = [*node.bases, *node.decorator_list]
    for child in children:
        yield from _uses(child, name)


def _rename(use: ast.Name | ast.Global | ast.alias | Definition, old: str, new: str) -> None:
    match use:
        case ast.Name():
            use.id = new
        case ast.Global():
            use.names = [new if name == old else name for name in use.names]
        case ast.alias():
            use.asname = new
        case _:
            use.name = new
