"""Finding where the course defines a name, and where the exported project keeps that module."""

import inspect
import pkgutil
import re
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

from labsupport import aliases, labs
from labsupport.course.framework.export.imports import PACKAGE, Import, imports_in
from labsupport.statements import Statement, statements_of, with_effects

COURSE = f"{PACKAGE}.course"
"""The subpackage that holds the course's code."""

# The rest of the package needs a notebook, the launcher or its recorder.
_EXPORTABLE = re.compile(
    r"labsupport(\.(cli|cost|framework|model|parallel|schedules|specs|train)(\.\w+)*"
    r"|\.labs(\.lab\d\w+(\.(?!checks|figures|usage)\w+)?)?)?"
)


class NotExportable(Exception):
    """Some code cannot be exported. The message completes a sentence that starts with "it"."""


@cache
def read_module(module: str) -> tuple[str, list[Statement]]:
    """The text and the statements of one of the course's modules."""
    file = vars(import_module(module)).get("__file__")
    text = Path(file).read_text(encoding="utf-8") if file else ""
    return text, with_effects(statements_of(text))


def resolve(wanted: Import) -> Import:
    """Follow re-exports and released paths to the definition, or to a module as a whole.

    The result has no alias. An import from another library is returned as it is.
    """
    if wanted.package != "labsupport":
        return wanted._replace(alias=None)
    path = ".".join(filter(None, [wanted.module, wanted.name]))
    if not _EXPORTABLE.fullmatch(wanted.module):
        raise NotExportable(f"uses {path}, which works only with the course installed")
    try:
        module = import_module(wanted.module)
    except ImportError:
        raise NotExportable(f"imports {wanted.module}, which does not exist") from None
    if (name := wanted.name) is None:
        return Import(module.__name__)
    if binders := [s for s in read_module(module.__name__)[1] if name in s.assigns]:
        imports = imports_in(binders[-1].node)
        return resolve(imports[0]) if imports else Import(module.__name__, name)
    if moved := aliases.new_location(module, name):
        return resolve(Import(moved[0], moved[1] or None))
    if hasattr(module, "__path__") and find_spec(f"{module.__name__}.{name}"):
        return resolve(Import(f"{module.__name__}.{name}"))
    if home := inspect.getmodule(getattr(module, name, None)):  # a lazy export
        if home is not module and _EXPORTABLE.fullmatch(home.__name__):
            return resolve(Import(home.__name__, name))
        raise NotExportable(f"uses {path}, which works only with the course installed")
    raise NotExportable(f"imports {path}, which does not exist")


def star_names(module: str) -> list[str]:
    """The names that `from module import *` binds."""
    try:
        loaded = import_module(module)
    except ImportError:
        return []
    return getattr(loaded, "__all__", [name for name in vars(loaded) if not name.startswith("_")])


def exported_name(module: str) -> str:
    """The name of the course's `module` in the exported project."""
    path = module.removeprefix("labsupport").removeprefix(".framework")
    return COURSE + re.sub(r"^\.labs\.(lab\d+)\w+\.", r".labs.\1_", path).removesuffix("_answers")


def original_name(exported: str) -> str:
    """The inverse of `exported_name`."""
    path = re.sub(r"^\.labs\.lab\d+$", r"\g<0>_answers", exported.removeprefix(COURSE))
    for lab in pkgutil.iter_modules(labs.__path__):
        start = f".labs.{lab.name[:5]}_"
        if path.startswith(start) and path != f".labs.{lab.name}":
            return f"labsupport.labs.{lab.name}.{path.removeprefix(start)}"
    is_part = path.count(".") == 1 and find_spec(f"labsupport.framework{path}")
    return f"labsupport.framework{path}" if is_part else f"labsupport{path}"
