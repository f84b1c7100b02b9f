"""Copying the statements that the exported project needs, and pointing their imports at the copies.

A lab's code, a template and a module of the course are all an `OutputModule`. Including one
statement includes every statement that it needs, in its own module or in another.
"""

import ast
import builtins
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from labsupport.course.framework.export import course_code
from labsupport.course.framework.export.course_code import NotExportable, resolve
from labsupport.course.framework.export.imports import Import, import_block, imports_in
from labsupport.course.framework.export.text import (
    as_written,
    names_in_annotations,
    parse,
    replace_nodes,
)
from labsupport.specs import SpecError
from labsupport.statements import Statement
from labsupport.statements.parsing import Definition


class SourceStatement(NamedTuple):
    """A statement that a module may include."""

    statement: Statement
    source: str
    """The text that its line numbers refer to."""
    label: str = ""
    """The lab and the cell, if it comes from a notebook."""
    comment: str = ""
    """A line to put above it."""


@dataclass
class OutputModule:
    """One Python file of the exported project."""

    docstring: str
    candidates: Sequence[SourceStatement]
    answers: Mapping[str, str] = field(default_factory=dict)
    """The answers that it takes from other labs, each with the name of its module."""
    spare: Sequence[Import] = ()
    """Imports for the names that only an annotation uses, if no candidate binds them."""
    imports: set[Import] = field(default_factory=set)
    body: dict[SourceStatement, str] = field(default_factory=dict)
    module_names: dict[str, str] = field(default_factory=dict)
    """The variable for each module of the course that it uses through attributes."""

    def imports_of(self, name: str) -> list[Import]:
        """The top-level imports that give `name` its value."""
        nodes = [each.statement.node for each in self.candidates]
        found = [i for node in nodes for i in imports_in(node) if i.variable == name]
        # `import a.b` adds to `a`, but any other import replaces the earlier ones.
        is_plain = all(not (each.name or each.alias) for each in found)
        return found if is_plain or name == "*" else found[-1:]

    def text(self) -> str:
        future = [i for i in self.imports_of("annotations") if i.module == "__future__"]
        head = [f'"""{self.docstring}"""', import_block([*self.imports, *future])]
        text, gap = "\n\n".join(filter(None, head)), 2
        for each in filter(self.body.__contains__, self.candidates):
            is_block = isinstance(each.statement.node, Definition)
            text += "\n" * max(gap, 3 if is_block else 2 if each.comment else 1)
            text += "\n".join(filter(None, [each.comment, self.body[each]]))
            gap = 3 if is_block else 1
        return text + "\n"


class Linker:
    """Collects the course's code that the included statements need."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        """The student's labs."""
        self.course: dict[str, OutputModule] = {}
        """The modules of the course that are needed, by their original names."""
        self.libraries: set[str] = set()
        self.warnings: list[str] = []

    def include_all(self, module: OutputModule) -> None:
        for each in module.candidates:
            if not each.statement.is_import:
                self._include(module, each)

    def copy(self, wanted: Import) -> Import:
        """Copy the definition that `wanted` imports, and return the import of the copy."""
        if wanted.package != "labsupport":
            self.libraries.add(wanted.package)
            return wanted
        found = resolve(wanted)
        if found.package == "labsupport":
            if found.name is None:
                raise NotExportable(f"uses the module {found.module} as a value")
            if found.module not in self.course:
                text, statements = course_code.read_module(found.module)
                code = [SourceStatement(statement, text) for statement in statements]
                self.course[found.module] = OutputModule("", code)
            self._require(self.course[found.module], found.name)
            found = found._replace(module=course_code.exported_name(found.module))
        return found.named(wanted.variable)

    def _copy_into(self, module: OutputModule, wanted: Import) -> Import:
        """Like `copy`, but a lab's code may not import a file next to its notebook."""
        if wanted.package != "labsupport" and any(each.label for each in module.candidates):
            paths = (self.folder / f"{wanted.package}{end}" for end in (".py", "/__init__.py"))
            if not wanted.package or any(path.is_file() for path in paths):
                raise NotExportable(f"imports your own file {wanted.module}, which is not a lab")
        return self.copy(wanted)

    def _require(self, module: OutputModule, name: str) -> bool:
        """Include what gives `name` its value in `module`, and return whether anything does."""
        binders = [each for each in module.candidates if name in each.statement.binds]
        for each in binders:
            if not each.statement.is_import:
                self._include(module, each)
        # A definition replaces an import, unless it is computed from the imported value.
        defining = [each.statement for each in binders if not each.statement.is_import]
        if any(name in s.replaces and name not in s.needs_at_once for s in defining[:1]):
            return True
        if name in module.answers:
            module.imports.add(Import(module.answers[name], name))
            return True
        imports = module.imports_of(name)
        if not binders:
            stars = [i for i in module.imports_of("*") if name in self._star_names(module, i)][-1:]
            imports = [each._replace(name=name) for each in stars]
        module.imports.update([self._copy_into(module, each) for each in imports])
        return bool(binders or imports) or hasattr(builtins, name)

    def _star_names(self, module: OutputModule, star: Import) -> list[str]:
        if star.package != "labsupport":
            self._copy_into(module, star)  # refuses the student's file before it is imported
        return course_code.star_names(star.module)

    def _include(self, module: OutputModule, candidate: SourceStatement) -> None:
        if candidate in module.body:
            return
        statement = candidate.statement
        module.body[candidate] = text = as_written(statement, candidate.source)
        try:
            if "get_ipython" in statement.needs:
                raise NotExportable("uses a magic or a shell command, which needs IPython")
            if "__file__" in statement.needs and module in self.course.values():
                raise NotExportable("needs one of the course's data files")
            tree = parse(text)
            # The text has no `@exercise`, so it may need fewer names than the statement.
            needs = statement.needs & {n.id for n in ast.walk(tree) if isinstance(n, ast.Name)}
            annotated = names_in_annotations(tree) - needs
            replacements, modules = self._redirect(module, needs | annotated, tree)
            module.body[candidate] = replace_nodes(text, replacements)
            for name in sorted(needs - modules):
                if not self._require(module, name) and candidate.label:
                    self.warnings.append(f"{candidate.label}: `{name}` is not defined.")
            for name in sorted(annotated - modules):
                if not self._require(module, name):
                    spare = [each for each in module.spare if each.variable == name]
                    module.imports.update([self.copy(each) for each in spare[:1]])
        except NotExportable as reason:
            if not candidate.label:
                raise
            subject = " and ".join(f"`{name}`" for name in sorted(statement.assigns))
            raise SpecError(
                f"{candidate.label}: {subject or 'a statement'} cannot be exported, because it "
                f"{reason}.\n  Remove that use, or define what you need in the notebook. Then "
                "save the notebook, and run this command again."
            ) from None

    def _redirect(
        self, module: OutputModule, needs: frozenset[str], tree: ast.Module
    ) -> tuple[dict[ast.stmt | ast.expr, str], set[str]]:
        """Rewrite a statement's nested imports, and its uses of the course's modules as a whole.

        Returns the new text of those nodes, and the variables that referred to such modules.
        """
        replacements: dict[ast.stmt | ast.expr, str] = {}
        visible = [i for name in needs for i in module.imports_of(name)]
        modules = {i.variable: found for i in visible if (found := _course_module(i))}
        for node in ast.walk(tree):
            if isinstance(node, ast.Import | ast.ImportFrom):
                imports = imports_in(node)
                modules |= {i.variable: found for i in imports if (found := _course_module(i))}
                copies = [self._copy_into(module, i) for i in imports if not _course_module(i)]
                if copies != imports:
                    replacements[node] = "\n".join(map(str, copies)) or "pass"
        for node, variable, target in _attribute_chains(tree, modules):
            copy = self.copy(target)
            if copy.name is None:
                raise NotExportable(f"reaches {copy.module} through a module of the course")
            parent, _, leaf = copy.module.rpartition(".")
            alias = _module_name(module, copy.module, leaf, variable)
            module.imports.add((Import(parent, leaf) if parent else Import(leaf)).named(alias))
            replacements[node] = f"{alias}.{copy.name}"
        return replacements, set(modules)


def _course_module(wanted: Import) -> Import | None:
    """The module of the course that an import binds to its variable, if it binds one."""
    if wanted.package != "labsupport":
        return None
    if not (wanted.name or wanted.alias):
        return Import("labsupport")
    found = resolve(wanted)
    return found if found.package == "labsupport" and found.name is None else None


def _attribute_chains(
    node: ast.AST, modules: Mapping[str, Import]
) -> Iterator[tuple[ast.expr, str, Import]]:
    """Find each `variable.a.b` that starts at one of `modules`, and what it leads to."""
    chain = [node]
    while isinstance(link := chain[-1], ast.Attribute):
        chain.append(link.value)
    if isinstance(link, ast.Name) and link.id in modules:
        end: ast.expr = link
        target = modules[link.id]
        for step in reversed(chain):
            if isinstance(step, ast.Attribute) and target.name is None:
                end, target = step, resolve(Import(target.module, step.attr))
        yield end, link.id, target
    else:
        for child in ast.iter_child_nodes(link):
            yield from _attribute_chains(child, modules)


def _module_name(module: OutputModule, path: str, leaf: str, variable: str) -> str:
    """A variable for the module at `path` that hides no other name of `module`."""
    if path not in module.module_names:
        words = {w for each in module.candidates for w in re.findall(r"\w+", each.statement.source)}
        name = leaf
        while name in words - {variable} or name in module.module_names.values():
            name = f"course_{name}"
        module.module_names[path] = name
    return module.module_names[path]
