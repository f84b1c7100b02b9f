"""Cutting a statement out of its source with its comments, and editing parts of it."""

import ast
import contextlib
import re
import warnings
from collections.abc import Mapping

from labsupport.statements import Statement

_EXERCISE = re.compile(r"@\s*(labsupport\.)?exercise\s*(#.*)?")


def parse(text: str) -> ast.Module:
    """Parse without warnings about the student's code, such as invalid escape sequences."""
    with warnings.catch_warnings(action="ignore"):
        return ast.parse(text)


def as_written(statement: Statement, source: str) -> str:
    """The text of `statement` in `source`, with the comments around it and without `@exercise`."""
    node, lines = statement.node, source.split("\n")
    start = first = min(part.lineno for part in [node, *getattr(node, "decorator_list", [])]) - 1
    end = last = node.end_lineno or node.lineno
    while 0 < start <= len(lines) and (
        re.fullmatch(r"#.*|\s*", lines[start - 1]) or _EXERCISE.fullmatch(lines[start - 1])
    ):
        start -= 1
    while end < len(lines) and re.fullmatch(r"\s+#.*|\s*", lines[end]):
        end += 1
    # The lines may differ from the statement: a name in it may have been changed, or they may hold
    # a second statement after a semicolon, or a magic.
    for own in (lines[first:last], [statement.source], [ast.unparse(node)]):
        every = [*lines[start:first], *own, *lines[last:end]]
        kept = [match[2] if (match := _EXERCISE.fullmatch(line)) else line for line in every]
        text = "\n".join(line for line in kept if line is not None).strip()
        with contextlib.suppress(SyntaxError):
            if [ast.dump(found) for found in parse(text).body] == [ast.dump(node)]:
                return text
    return ast.unparse(node)


def names_in_annotations(tree: ast.AST) -> set[str]:
    """The names in all annotations, including the quoted and local ones that Python never reads."""
    names = set()
    pending = [getattr(n, key, None) for n in ast.walk(tree) for key in ("annotation", "returns")]
    while pending:
        match node := pending.pop():
            case ast.Name(name):
                names.add(name)
            case ast.Subscript(value) if ast.unparse(value).endswith("Literal"):
                pending.append(value)
            case ast.Constant(str(text)):
                with contextlib.suppress(SyntaxError, ValueError):
                    pending.append(parse(text))
            case ast.AST():
                pending += ast.iter_child_nodes(node)
    return names


def replace_nodes(text: str, replacements: Mapping[ast.stmt | ast.expr, str]) -> str:
    """Replace nodes of `parse(text)` that do not overlap, and leave all other text as it is.

    A replacement for a statement may be several statements, one per line.
    """
    data = text.encode()  # a node's column counts bytes
    starts = [0, *(match.end() for match in re.finditer(b"\n", data))]
    for node in sorted(replacements, key=lambda n: (n.lineno, n.col_offset), reverse=True):
        assert node.end_lineno is not None and node.end_col_offset is not None
        first = starts[node.lineno - 1] + node.col_offset
        last = starts[node.end_lineno - 1] + node.end_col_offset
        before = data[starts[node.lineno - 1] : first]
        separator = b"; " if before.strip() else b"\n" + before
        data = data[:first] + replacements[node].encode().replace(b"\n", separator) + data[last:]
    return data.decode()
