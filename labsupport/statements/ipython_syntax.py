"""Translating a cell with IPython's syntax, such as `max?`, `%time` or `x = !ls`, to Python."""

import ast
import re
import warnings
from typing import Any

_CODE_CELL_MAGIC = re.compile(r"\A\s*%%(?:time|capture|prun)\b.*")
_LEADING_BLANK_LINES = re.compile(r"\A(?:[ \t]*\n)+")
_OPTIONS = re.compile(r"\A(?:--[a-z-]+\s+)+")


def translate(source: str) -> str:
    """The cell as Python, in which a magic is a call on `get_ipython()`. It may be invalid.

    The body of `%%time`, `%%capture` or `%%prun` counts as a plain cell. The body of any other cell
    magic, such as `%%torchrun`, does not run in the notebook's namespace, and is left out.
    """
    while _CODE_CELL_MAGIC.match(source):
        source = _CODE_CELL_MAGIC.sub("", source)
    if source.lstrip().startswith("%%"):
        return ""
    source = _LEADING_BLANK_LINES.sub("", source)  # as IPython does, so that line numbers agree
    try:
        ast.parse(source)
    except SyntaxError:
        from IPython.core.inputtransformer2 import TransformerManager  # slow to import

        return TransformerManager().transform_cell(source)
    return source


def skipped_lines(source: str) -> int:
    """How many lines `translate` removes from the top of a cell."""
    return re.findall(r"\A(?:[ \t]*(?:%%(?:time|capture|prun)\b.*)?\n)*", source)[0].count("\n")


def syntax_error(source: str) -> SyntaxError | None:
    """The error that keeps a cell from running, with a line number in its translation."""
    try:
        with warnings.catch_warnings(action="ignore"):
            compile(translate(source), "<cell>", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, True)
    except SyntaxError as error:
        return error
    return None


def shell_call(node: ast.AST) -> list[str] | None:
    """The arguments of a translated magic or shell command, such as `["time", "f(x)"]`."""
    match node:
        case ast.Call(ast.Attribute(ast.Call(ast.Name("get_ipython"))), arguments):
            return [str(each.value) for each in arguments if isinstance(each, ast.Constant)]
    return None


def without_magics(node: ast.stmt) -> list[ast.stmt]:
    """What a translated statement contributes to the notebook's state.

    `%time` is replaced by the code that it times. A line that only calls another magic or a shell
    command contributes nothing, unless it is `%env`.
    """
    if isinstance(node, ast.Expr | ast.Assign) and (call := shell_call(node.value)) is not None:
        match node, call:
            case _, ["time", code]:
                timed: list[Any] = ast.parse(translate(_OPTIONS.sub("", code))).body
                if isinstance(node, ast.Assign) and timed and isinstance(timed[-1], ast.Expr):
                    timed[-1] = ast.Assign(node.targets, timed[-1].value)
                for part in (part for each in timed for part in ast.walk(each)):
                    ast.copy_location(part, node)
                return [part for each in timed for part in without_magics(each)]
            case ast.Expr(), _ if not sets_environment(node):
                return []
    return [node]


def sets_environment(node: ast.stmt) -> bool:
    call = shell_call(node.value) if isinstance(node, ast.Expr) else None
    return call is not None and len(call) == 2 and call[0] in ("env", "set_env")
