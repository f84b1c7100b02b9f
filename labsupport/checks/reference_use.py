"""Finding the code that an answer uses, and whether that includes its own reference answer.

The answer's code is inspected, not run. This finds direct uses, through an import, an alias, a
helper or a base class. It cannot find a copy of the source, or a name that is built at run time.
"""

import functools
import inspect
import sys
from collections.abc import Iterable, Iterator
from importlib import import_module
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from labsupport.aliases import old_attributes
from labsupport.code_analysis import (
    ATTRIBUTE_READS,
    closure_variables,
    code_objects,
    names_read,
    operands,
)
from labsupport.moved_names import MODULES

_PACKAGE = __name__.partition(".")[0]
_LIBRARIES = {_PACKAGE, "torch", "numpy", "IPython", *sys.stdlib_module_names} - {"__main__"}
_FOLLOWED = (_PACKAGE, "answers")  # modules that may lead to a reference
_MAX_ITEMS = 256  # A larger container is assumed to hold data, not functions.


def uses_reference(answer: Any, reference: Any) -> bool:
    """Whether `answer` can reach `reference`, or one of its methods, through the names it uses."""
    return bool(references_used(answer, [reference]))


def references_used(answer: Any, references: Iterable[Any]) -> list[Any]:
    """Those of `references` that `answer` uses, either themselves or as stand-ins."""
    values = list(reachable(answer))
    functions = [value for value in values if type(value) is FunctionType]
    locations, files = set(map(_location, functions)), {f.__code__.co_filename for f in functions}
    return [
        reference
        for reference in references
        if any(value is reference for value in values)
        or stand_in_label(reference) in files
        or not locations.isdisjoint(map(_location, _functions_of(reference)))
    ]


def stand_in_label(reference: Any) -> str:
    """The file name under which a project notebook compiles its copy of a reference answer."""
    return f"the reference answer to {reference.__name__}"


def _functions_of(reference: Any) -> Iterator[FunctionType]:
    members = vars(reference).values() if inspect.isclass(reference) else [reference]
    functions = [getattr(member, "__func__", member) for member in members]
    return filter(_is_in_package, (inspect.unwrap(f) for f in functions if type(f) is FunctionType))


def own_code(answer: Any) -> list[CodeType]:
    """The code of `answer` and of the helpers that it uses, without that of any library."""
    functions = (value for value in reachable(answer) if type(value) is FunctionType)
    return [code for f in functions if not _is_library(f) for code in code_objects(f.__code__)]


def reachable(answer: Any) -> Iterator[Any]:
    """Yield `answer`, and every object that it can reach through the names that it uses."""
    seen, pending = {}, [answer]
    while pending:
        value = pending.pop()
        if id(value) not in seen:
            seen[id(value)] = value  # Keep the value alive, so that its id is not reused.
            yield value
            pending += _reachable_from(value)


def _location(function: FunctionType) -> object:
    """Identifies a function, even if `import answers` has loaded a second copy of its module."""
    code = function.__code__
    is_generated = code.co_filename.startswith("<")  # such as the `__init__` of every dataclass
    return id(code) if is_generated else (code.co_filename, code.co_firstlineno)


def _reachable_from(value: Any) -> list[Any]:
    """The objects that `value` refers to directly, and through which it could call other code."""
    kind = type(value)
    if kind is FunctionType:
        return _used_by(value)
    if issubclass(kind, type):
        own = [] if _is_library(value) else vars(value).values()
        return [*value.__bases__, *own]
    if kind in (staticmethod, classmethod):
        return [value.__func__]
    if kind is MethodType:
        return [value.__func__, value.__self__]
    if kind is property:
        return [value.fget]
    if kind is functools.partial:
        return [value.func, value.args, value.keywords]
    if kind in (dict, list, tuple, set, frozenset):
        items = value.values() if kind is dict else value
        return list(items) if len(value) <= _MAX_ITEMS else []
    if issubclass(kind, ModuleType):
        return []
    attributes = getattr(value, "__dict__", {})
    return [kind, attributes.get("__wrapped__") if _is_library(kind) else attributes]


def _used_by(function: FunctionType) -> list[Any]:
    """The objects that a function refers to: its closure, defaults, globals and imports."""
    closure = closure_variables(function).values()
    wrapped = getattr(function, "__wrapped__", None)
    if _is_library(function) and not _is_in_package(function):
        return [wrapped, *closure]  # a decorator's wrapper
    found = [wrapped, *closure, *(function.__defaults__ or ())]
    found += (function.__kwdefaults__ or {}).values()
    code = function.__code__
    # A student's strings may be arguments of `getattr` or `import_module`.
    strings = set() if _is_in_package(function) else operands(code, ["LOAD_CONST"])
    imports = operands(code, ["IMPORT_NAME"])
    modules = strings | imports | {name.partition(".")[0] for name in imports}
    attributes = strings | operands(code, ATTRIBUTE_READS)
    found += map(function.__globals__.get, names_read(code))
    for name in modules:
        has_moved = name.startswith(f"{_PACKAGE}.") and name.partition(".")[2] in MODULES
        found.append(import_module(name) if has_moved else sys.modules.get(name))
    # The loop also visits what it appends, as when `labsupport.parallel` leads to
    # `parallel.collectives`.
    for value in found:
        if isinstance(value, ModuleType) and value.__name__.partition(".")[0] in _FOLLOWED:
            known = vars(value).keys() | old_attributes(value)
            named = [getattr(value, name) for name in attributes & known]
            found += [item for item in named if not any(item is other for other in found)]
    if _is_in_package(function):
        # In this package's code, follow only direct references. A table of all schedules does not
        # show which one is used.
        return [value for value in found if isinstance(value, FunctionType | type)]
    return found


def _defining_module(definition: Any) -> str:
    """The module that defines a function or class, even if `functools.wraps` set `__module__`."""
    if type(definition) is FunctionType:
        return str(definition.__globals__.get("__name__"))
    return str(definition.__module__)


def _is_in_package(definition: Any) -> bool:
    return _defining_module(definition).partition(".")[0] == _PACKAGE


def _is_library(definition: Any) -> bool:
    return _defining_module(definition).partition(".")[0] in _LIBRARIES
