"""Which variables a statement changes in place, directly or through the notebook's functions.

The source cannot show what a library's code changes, so these rules stand in for that:

- A method changes its object if its result is discarded, or if its name says so (`pop`, `add_`).
- A library's function changes its first argument if its name says so (`shuffle`, `zeros_`).
- A module is changed only by a setter on a line of its own, or through an attribute (`sys.path`).

Running an answer, launching ranks and drawing are experiments, and never count as set-up.
"""

import ast
import contextlib
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from labsupport.statements.dependencies import needed
from labsupport.statements.ipython_syntax import sets_environment
from labsupport.statements.parsing import Definition, Statement, statements_of

_Function = ast.FunctionDef | ast.AsyncFunctionDef

_MUTATING_METHOD = re.compile(
    r"(append|extend|pop)(left)?|insert|add|update|setdefault|sort|reverse|remove|discard|clear"
    r"|popitem|__(set|del)(item|attr)__|[a-z]\w*_"
)
_MUTATING_FUNCTION = re.compile(
    r"(set|del)(attr|item)|next|shuffle|heap(ify|push|pop|replace|pushpop)|insort\w*|copyto"
    r"|fill_diagonal|[a-z]\w*_"
)
_SETTER = re.compile(r"set\w+|use_\w+|register\w*|putenv")
# These return their object's or their arguments' own items, and not copies.
_VIEW_METHODS = {"get", "setdefault", "values", "items", "parameters", "view"}
_VIEW_FUNCTIONS = {"enumerate", "zip", "reversed", "sorted", "getattr", "vars"}
_EXPERIMENTS = {"torchrun", "experiment", "time_it", "check", "reveal", "plots", "figures", "plt"}


def statements(cells: Iterable[Any], exercises: Collection[str] = ()) -> list[Statement]:
    """The statements of a notebook's code cells, in order and with their effects."""
    code = [(at, cell.source) for at, cell in enumerate(cells) if cell.cell_type == "code"]
    return with_effects([s for at, source in code for s in statements_of(source, at)], exercises)


def with_effects(found: Sequence[Statement], exercises: Collection[str] = ()) -> list[Statement]:
    """The same statements, with the names that each one changes in place added to its `binds`.

    `exercises` names the answers that may lack the `@exercise` decorator.
    """
    notebook = _Notebook(found, exercises)
    scope = _Scope(notebook)
    result = []
    for statement in found:
        scope.follows_calls = not notebook.is_experiment(statement)
        changed = notebook.modules_changed_by(statement.node)
        with contextlib.suppress(RecursionError):  # a chain of hundreds of functions
            changed |= scope.changed_by([statement.node])
        result.append(replace(statement, binds=statement.assigns | changed))
    return result


def without_experiments(found: Sequence[Statement], exercises: Collection[str]) -> list[Statement]:
    """Leave out the statements that launch ranks, check or draw when they run."""
    notebook = _Notebook(found, exercises)
    return [s for s in found if isinstance(s.node, Definition) or not notebook.is_experiment(s)]


class _Notebook:
    """The functions and imports of a notebook, and what a call of each function changes."""

    def __init__(self, found: Sequence[Statement], exercises: Collection[str]) -> None:
        self.imported = {name for s in found if s.is_import for name in s.assigns}
        self.modules = {name for s in found if type(s.node) is ast.Import for name in s.assigns}
        self.import_paths = {"sys.path", "sys.modules"}
        if any(statement.source == "from sys import path" for statement in found):
            self.import_paths.add("path")
        self.definitions: defaultdict[str, list[Statement]] = defaultdict(list)
        self.functions: defaultdict[str, list[_Function]] = defaultdict(list)
        self.methods: defaultdict[str, list[_Function]] = defaultdict(list)
        self.summaries: dict[_Function, set[str]] = {}
        answers = set(exercises)
        for statement in found:
            if isinstance(node := statement.node, _Function | ast.ClassDef):
                self.definitions[node.name].append(statement)
                if any(ast.unparse(each) == "exercise" for each in node.decorator_list):
                    answers.add(node.name)
        self.experiments = _EXPERIMENTS - self.definitions.keys()
        used_by_answers = self._reached_from(answers)
        for name in self.definitions.keys() - answers:
            for statement in self.definitions[name]:
                if isinstance(node := statement.node, ast.ClassDef):
                    for method in (m for m in node.body if isinstance(m, _Function)):
                        self.methods[method.name].append(method)
                        self.methods[f"{name}.{method.name}"].append(method)
                # If an answer calls it for its result, what it changes is a cache or a counter.
                elif isinstance(node, _Function) and not (
                    statement in used_by_answers and _returns_value(node)
                ):
                    self.functions[name].append(node)

    def _reached_from(self, names: Iterable[str]) -> set[Statement]:
        return needed(names, lambda name: self.definitions.get(name, ()))

    def is_experiment(self, statement: Statement) -> bool:
        reached = [statement, *self._reached_from(statement.needs)]
        return any(each.needs & self.experiments for each in reached)

    def changed_in(self, function: _Function) -> set[str]:
        """The globals and the parameters that a call of `function` changes."""
        if function not in self.summaries:
            self.summaries[function] = set()  # for a recursive call
            nodes = list(ast.walk(function))
            declared = {name for n in nodes if isinstance(n, ast.Global) for name in n.names}
            stored = {n.id for n in nodes if isinstance(n, ast.Name) and type(n.ctx) is ast.Store}
            local = stored - declared - set(_parameters(function))
            changed = _Scope(self, is_function=True).changed_by(function.body)
            self.summaries[function] = (changed - local) | (stored & declared)
        return self.summaries[function]

    def modules_changed_by(self, node: ast.stmt) -> set[str]:
        if sets_environment(node):
            return {"*"}
        match node:
            case ast.Expr(ast.Call(ast.Attribute(attr="addsitedir"))):
                return {"*"}
            case ast.Expr(ast.Call(ast.Attribute(owner, method))) if _SETTER.fullmatch(method):
                return _roots(owner) & self.imported
        return set()


class _Scope:
    """Reads statements in order, and tracks which names refer to a part of another's value."""

    def __init__(self, notebook: _Notebook, is_function: bool = False) -> None:
        self.notebook, self.is_function = notebook, is_function
        self.aliases: dict[str, set[str]] = {}
        """After `row = table[0]`, a change to `row` is a change to `table`."""
        self.holders: defaultdict[str, set[str]] = defaultdict(set)
        """After `table = [row]`, a change to `row` is one to `table` too, but not the reverse."""
        self.follows_calls = True

    def changed_by(self, body: Sequence[ast.stmt]) -> set[str]:
        changed: set[str] = set()
        discarded = set()
        for node in (node for statement in body for node in self._executed(statement)):
            match node:
                case ast.Attribute(ctx=ast.Store() | ast.Del()):
                    changed |= self._owners(node)
                case ast.Subscript(ctx=ast.Store() | ast.Del()):
                    changed |= self._owners(node)
                case ast.AugAssign(ast.Name() as target):
                    changed |= self._owners(target)
                case ast.Assign(targets, value):
                    self._alias(targets, value)
                case ast.For(target, value) | ast.comprehension(target, value):
                    items = value.elts if isinstance(value, ast.Tuple | ast.List) else [value]
                    self._alias([target], *items)
                case ast.Expr(value):
                    discarded.add(value)
                case ast.Call():
                    changed |= self._changed_by_call(node, node in discarded)
                case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                    for each in node.decorator_list:  # It may register the definition.
                        call = each if isinstance(each, ast.Call) else ast.Call(each, [], [])
                        changed |= self._changed_by_call(call, is_discarded=True)
        while holders := {holder for name in changed for holder in self.holders[name]} - changed:
            changed |= holders
        return changed

    def _executed(self, node: ast.AST) -> Iterator[ast.AST]:
        """The nodes that run with `node`. A function is assumed to call those nested in it."""
        yield node
        if self.is_function or not isinstance(node, _Function | ast.Lambda):
            children = list(ast.iter_child_nodes(node))
            for child in sorted(children, key=lambda c: not isinstance(c, ast.comprehension)):
                yield from self._executed(child)

    def _alias(self, targets: Sequence[ast.expr], *values: ast.expr) -> None:
        owners = {name for value in values for name in self._owners(value)}
        for node in (node for target in targets for node in ast.walk(target)):
            if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                self.holders[node.id].clear()
                for others in [*self.aliases.values(), *self.holders.values()]:
                    others.discard(node.id)
                self.aliases[node.id] = owners - self.notebook.imported - {"*"}
        for target in targets:
            self._hold(target, values)

    def _hold(self, holder: ast.expr, values: Sequence[ast.expr]) -> None:
        for name in {name for value in values for name in _held_in(value)} - self.notebook.imported:
            self.holders[name] |= _held_in(holder)

    def _owners(self, node: ast.expr) -> set[str]:
        """The names whose values change if the value of `node` does."""
        is_name = isinstance(node, ast.Name | ast.Attribute | ast.Subscript)
        if is_name and ast.unparse(node).partition("[")[0] in self.notebook.import_paths:
            return {"*"}
        roots = _roots(node)
        return roots.union(*(self.aliases.get(root, ()) for root in roots))

    def _changed_by_call(self, call: ast.Call, is_discarded: bool) -> set[str]:
        notebook = self.notebook
        changed: list[ast.expr] = [each.value for each in call.keywords if each.arg == "out"]
        callees: list[tuple[_Function, list[ast.expr]]] = []
        match call.func:
            case ast.Attribute(owner, name):
                is_imported = bool(_roots(owner) & notebook.imported)
                is_module = isinstance(owner, ast.Name) and owner.id in notebook.modules
                if _MUTATING_FUNCTION.fullmatch(name) and (is_imported or name == "shuffle"):
                    changed += call.args[:1]
                elif _MUTATING_METHOD.fullmatch(name) and not is_module:
                    changed.append(owner)
                    self._hold(owner, call.args)
                elif not is_imported and name in notebook.methods:
                    callees = [(method, [owner, *call.args]) for method in notebook.methods[name]]
                elif not is_imported and is_discarded and self.follows_calls:
                    changed.append(owner)
            case ast.Name(name):
                callees = [(function, call.args) for function in notebook.functions.get(name, ())]
                for method in notebook.methods.get(f"{name}.__init__", ()):
                    callees.append((method, [ast.Constant(None), *call.args]))
                if not callees and _MUTATING_FUNCTION.fullmatch(name):
                    changed += call.args[:1]
                elif is_discarded and self.follows_calls and self.aliases.get(name):
                    changed.append(call.func)  # as after `add = words.append`
        for function, positional in callees if self.follows_calls else ():
            inside, parameters = notebook.changed_in(function), _parameters(function)
            passed = dict(zip(parameters, positional, strict=False))
            passed |= {each.arg: each.value for each in call.keywords if each.arg}
            passed = _defaults(function) | passed
            changed += [value for parameter, value in passed.items() if parameter in inside]
            changed += [ast.Name(name) for name in inside.difference(parameters)]
        return {name for value in changed for name in self._owners(value)}


def _roots(node: ast.expr) -> set[str]:
    """The names that an expression takes its value from without a copy: `a` for `a.b[0]`."""
    match node:
        case ast.Name(name):
            return {name}
        case ast.Attribute(value) | ast.Subscript(value) | ast.Starred(value):
            return _roots(value)
        case ast.Call(ast.Attribute(value, method)) if method in _VIEW_METHODS:
            return _roots(value)
        case ast.Call(ast.Name(function), parts) if function in _VIEW_FUNCTIONS:
            return {name for part in parts for name in _roots(part)}
    return set()


def _held_in(node: ast.expr) -> set[str]:
    """The names whose values an expression keeps a reference to: `a` for `{1: a}` or `Box(a)`."""
    match node:
        case ast.Dict(values=parts) | ast.Tuple(parts) | ast.List(parts):
            return {name for part in parts for name in _held_in(part)}
        case ast.Call(ast.Name(function) | ast.Attribute(attr=function), arguments, keywords) if (
            function[0].isupper() or function in ("dict", "partial")
        ):
            return _held_in(ast.List([*arguments, *(each.value for each in keywords)]))
    return _roots(node)


def _parameters(function: _Function) -> list[str]:
    arguments = function.args
    every = [*arguments.posonlyargs, *arguments.args, arguments.vararg, *arguments.kwonlyargs]
    return [argument.arg for argument in [*every, arguments.kwarg] if argument]


def _defaults(function: _Function) -> dict[str, ast.expr]:
    arguments = function.args
    positional = reversed([*arguments.posonlyargs, *arguments.args])
    pairs = [
        *zip(positional, reversed(arguments.defaults), strict=False),
        *zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True),
    ]
    return {argument.arg: value for argument, value in pairs if value}


def _returns_value(function: _Function) -> bool:
    return any(isinstance(node, ast.Return) and node.value for node in ast.walk(function))
