"""Import statements as data, and as a sorted block of text."""

import ast
import sys
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

PACKAGE = "framework"
"""The name of the exported package."""
_LINE_LENGTH = 100


class Import(NamedTuple):
    """`from module import name as alias`, or `import module as alias` if `name` is None."""

    module: str
    name: str | None = None
    alias: str | None = None

    @property
    def package(self) -> str:
        return self.module.partition(".")[0]

    @property
    def variable(self) -> str:
        """The name that the import binds."""
        return self.alias or self.name or self.package

    def named(self, variable: str) -> "Import":
        """The same import, bound to `variable`."""
        return self._replace(alias=None if variable == (self.name or self.module) else variable)

    def __str__(self) -> str:
        start = f"from {self.module} import {self.name}" if self.name else f"import {self.module}"
        return f"{start} as {self.alias}" if self.alias else start


def imports_in(node: ast.AST) -> list[Import]:
    """The imports that `node` itself makes. It makes none unless it is an import statement."""
    match node:
        case ast.Import(names):
            return [Import(each.name, None, each.asname) for each in names]
        case ast.ImportFrom(module, names, level):
            path = "." * level + (module or "")
            return [Import(path, each.name, each.asname) for each in names]
    return []


def import_block(imports: Iterable[Import]) -> str:
    """The imports in isort's order: the standard library, other libraries, and this package."""
    sections: defaultdict[int, list[str]] = defaultdict(list)
    merged: defaultdict[Import, list[str]] = defaultdict(list)
    for each in set(imports):
        if each.name and each.name != "*" and not each.alias:
            merged[Import(each.module, "")].append(each.name)
        else:
            merged[each] = []
    for each in sorted(merged, key=lambda i: (i.name is not None, i.module.lower(), str(i))):
        text = _from_import(each.module, merged[each]) if merged[each] else str(each)
        sections[_section(each.package)].append(text)
    return "\n\n".join("\n".join(sections[section]) for section in sorted(sections))


def _section(package: str) -> int:
    if package in sys.stdlib_module_names:
        return 0 if package == "__future__" else 1
    return 3 if package == PACKAGE else 2


def _from_import(module: str, names: list[str]) -> str:
    """Constants come first, then classes, and then functions."""
    names.sort(key=lambda n: (not (n.isupper() and len(n) > 1), not n[0].isupper(), n.lower()))
    line = f"from {module} import {', '.join(names)}"
    if len(line) <= _LINE_LENGTH:
        return line
    return f"from {module} import (\n" + "".join(f"    {name},\n" for name in names) + ")"
