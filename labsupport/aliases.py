"""An import finder that keeps the paths and names in `moved_names` working, without a warning.

A moved module is the same object under both paths. A moved name is imported on first use, so the
library never imports a lab by itself, and mypy still reports our own use of an old name.
"""

import pkgutil
import sys
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from importlib import import_module
from importlib.abc import Loader
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

from labsupport.moved_names import MODULES, NAMES

_PREFIX = "labsupport."


def _current(path: str) -> str:
    return _PREFIX + (MODULES.get(path) or path)


def _old_attributes() -> dict[str, dict[str, str]]:
    """For each current module, the attributes that it had, as `pkgutil.resolve_name` takes them."""
    found: dict[str, dict[str, str]] = defaultdict(dict)
    for old in MODULES:
        parent, _, name = old.rpartition(".")
        found[_current(parent)][name] = f"{_PREFIX}{old}:"
    for old, new in NAMES.items():
        path, name = old.split(":")
        found[_current(path)][name] = _PREFIX + new if ":" in new else f"{_current(path)}:{new}"
    return dict(found)


_OLD_ATTRIBUTES = _old_attributes()


def old_attributes(module: ModuleType) -> set[str]:
    """The released names that `module` resolves on first use, and so lacks in its `vars`."""
    return set(_OLD_ATTRIBUTES.get(module.__name__, ()))


def new_location(module: ModuleType, name: str) -> list[str]:
    """The path and the name that a released attribute of `module` has now, or an empty list.

    The name is empty if the attribute is a submodule.
    """
    new = _OLD_ATTRIBUTES.get(module.__name__, {}).get(name)
    return new.split(":") if new else []


def install() -> None:
    sys.meta_path.insert(0, _Finder())


class _Finder:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name.startswith(_PREFIX) and name.removeprefix(_PREFIX) in MODULES:
            return ModuleSpec(name, _MovedModule(), is_package=True)
        spec = PathFinder.find_spec(name, path) if name in _OLD_ATTRIBUTES else None
        if spec and spec.origin:
            spec.loader = _ModuleWithOldNames(name, spec.origin)
        return spec


class _MovedModule(Loader):
    def create_module(self, spec: ModuleSpec) -> ModuleType:
        placeholder = ModuleType(spec.name)
        if new := MODULES[spec.name.removeprefix(_PREFIX)]:
            # Another thread can get the placeholder before `exec_module` has replaced it.
            vars(placeholder)["__getattr__"] = partial(getattr, import_module(_PREFIX + new))
        return placeholder

    def exec_module(self, module: ModuleType) -> None:
        if new := MODULES[module.__name__.removeprefix(_PREFIX)]:
            sys.modules[module.__name__] = sys.modules[_PREFIX + new]
        else:
            _add_old_attributes(module)


class _ModuleWithOldNames(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _add_old_attributes(module)


def _add_old_attributes(module: ModuleType) -> None:
    old, namespace = _OLD_ATTRIBUTES[module.__name__], vars(module)
    renamed = [name for name, new in old.items() if not new.endswith(":")]  # not submodules
    lazy_export = namespace.get("__getattr__")

    def find(name: str) -> Any:
        if name in old:
            return pkgutil.resolve_name(old[name])
        if name == "__all__":  # for `import *` from a module that has no such list
            return [*(own for own in namespace if not own.startswith("_")), *renamed]
        if lazy_export:
            return lazy_export(name)
        raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")

    namespace["__getattr__"] = find
    for name in renamed:
        namespace.get("__all__", []).append(name)  # for `from labsupport.plots import *`
        # `plots.collectives` was a module too, which would hide the function once it is imported.
        if (path := f"{module.__name__}.{name}").removeprefix(_PREFIX) in MODULES:
            import_module(path)
            namespace.pop(name, None)
