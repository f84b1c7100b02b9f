"""The course's own modules in the fork server. Ranks inherit them until one of them is edited.

Importing them again in every rank would take longer than most checks do. They must not compute or
start a thread while they are imported, because forking would then be unsafe.
"""

import contextlib
import pkgutil
import sys
from pathlib import Path
from types import ModuleType

Stamp = tuple[int, int] | None  # a file's modification time and size, if it exists

_PACKAGE = Path(__file__).parents[1]
# This imports the model and the techniques too. It is a string, because `launch` is below `checks`.
_IMPORT_LABS = "labsupport.checks.registry:import_shipped_checks"


class PreloadedCourse:
    """The shipped labs' answers and checks, with all that they import from this package."""

    def __init__(self) -> None:
        self._modules: dict[str, ModuleType] = {}
        self._stamps: dict[Path, Stamp] = {}

    def load(self) -> None:
        """Import the modules, and remember the state of their files."""
        stamps = {str(path): _stamp(path) for path in _PACKAGE.rglob("*.py")}
        before = set(sys.modules)
        with contextlib.suppress(Exception):  # A rank that needs a broken module reports the error.
            pkgutil.resolve_name(_IMPORT_LABS)()
        self._modules = {
            name: module
            for name, module in sys.modules.items()
            if name not in before and name.startswith(f"{_PACKAGE.name}.")
        }
        files = {vars(module).get("__file__") for module in self._modules.values()}
        self._stamps = {Path(file): stamp for file, stamp in stamps.items() if file in files}

    def forget_if_edited(self) -> None:
        """After an edit to any of the modules, make every later rank import all of them itself."""
        if all(_stamp(path) == stamp for path, stamp in self._stamps.items()):
            return
        for name, module in self._modules.items():
            del sys.modules[name]
            parent, _, attribute = name.rpartition(".")
            if parent not in self._modules and vars(sys.modules[parent]).get(attribute) is module:
                delattr(sys.modules[parent], attribute)
        self._modules, self._stamps = {}, {}


def _stamp(path: Path) -> Stamp:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_mtime_ns, status.st_size
