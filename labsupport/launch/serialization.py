"""Serializing a program for the ranks, and their return values for the launcher.

cloudpickle does most of the work. This module adds four things:

- The notebook's functions share one global namespace in a rank, as they do in the notebook.
- Code keeps a file name, such as `cell [7]`, that a traceback can show.
- Tensors are moved to the CPU.
- A returned instance of a notebook's class belongs to the original class, not to a copy.
"""

from __future__ import annotations

import functools
import hashlib
import importlib
import io
import linecache
import marshal
import pickle
import pkgutil
import sys
import threading
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from types import CodeType, FunctionType, ModuleType
from typing import IO, Any

import cloudpickle

from labsupport.code_analysis import closure_variables, names_read_at_definition
from labsupport.launch.errors import LaunchError
from labsupport.launch.tracebacks import REGISTERED

MAX_BYTES = 2**31
MAX_FINGERPRINT_BYTES = 1_000_000
# Guards cloudpickle's global registry of modules to pickle by value.
_registry_lock = threading.Lock()


@dataclass
class Origin:
    """Where a program was written: a notebook, or a script's main module."""

    namespace: dict[str, Any]
    label: Callable[[str], str | None] = lambda filename: None
    """Maps the file name of compiled code to its cell's label, such as `cell [7]`, or to None."""
    local_names: Collection[str] = ()
    """Names that have a different meaning in a rank, and so are not sent."""
    reduce: Callable[[Any], Any] = lambda obj: None
    """Returns a special way to pickle an object, as `__reduce__` would, or None."""


@dataclass
class SerializedProgram:
    """A pickled program, and what the launcher needs to report on it and to load its values."""

    data: bytes
    sources: dict[str, str]
    definitions: dict[int, Any]
    """The classes and functions that were pickled by value, by their id in the launcher."""
    omitted: dict[str, str] = field(default_factory=dict)
    """The optional variables that could not be pickled, each with the reason."""
    code: list[CodeType] = field(default_factory=list)
    """The code objects that were pickled by value, which are the program's own code."""


class _TensorPickler(cloudpickle.Pickler):
    """Pickles each tensor storage once, and moves it to the CPU.

    Plain pickling keeps the device, and copies the entire storage for every view of it.
    """

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.storages: dict[int, Any] = {}

    def reducer_override(self, obj: Any) -> Any:
        if type(obj).__module__ == "torch.storage":
            import torch

            if isinstance(obj, torch.TypedStorage):
                raw = obj._untyped_storage
                return _typed_storage, (self.storages.setdefault(raw._cdata, raw), obj.dtype)
            if isinstance(obj, torch.UntypedStorage):
                as_bytes = torch.empty(0, dtype=torch.uint8, device="cpu").set_(obj.cpu())
                return _storage, (as_bytes.numpy(),)
        return super().reducer_override(obj)


def _storage(array: Any) -> Any:
    import torch

    storage = torch.tensor(array, device="cpu").untyped_storage()
    # In a dry run, mark the storage as fake in the way that torch.load does.
    if storage.device.type == "meta":
        storage._fake_device = torch.device("cpu")
    return storage


def _typed_storage(storage: Any, dtype: Any) -> Any:
    import torch

    return torch.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


class _ProgramPickler(_TensorPickler):
    def __init__(self, file: IO[bytes], origin: Origin, excluded: Collection[str] | None) -> None:
        """`excluded` names the globals that are not pickled. None excludes all globals."""
        super().__init__(file)
        self.origin, self.excluded = origin, excluded
        self.sources: dict[str, str] = {}
        self.definitions: dict[int, Any] = {}
        self.code: list[CodeType] = []
        self.variables: list[tuple[str, Any]] = []
        # cloudpickle would give the notebook's functions a new globals dictionary. This placeholder
        # is replaced by the rank's namespace when they are unpickled.
        self.namespace: dict[str, Any] = {}
        self.globals_ref[id(origin.namespace)] = self.namespace

    def persistent_id(self, obj: Any) -> str | None:
        if obj is self.namespace:
            return "namespace"
        if type(obj) is FunctionType and obj.__module__ == "IPython.core.display_functions":
            return "display" if obj.__name__ == "display" else None
        if type(obj) is FunctionType and obj.__module__ == "IPython.core.debugger":
            return "set_trace" if obj.__name__ == "set_trace" else None  # a kernel's pdb.set_trace
        return None

    def reducer_override(self, obj: Any) -> Any:
        if reduced := self.origin.reduce(obj):
            return reduced
        if isinstance(obj, CodeType):
            self.code.append(obj)
            return marshal.loads, (marshal.dumps(self.relabel(obj)),)
        if type(obj).__name__ == "_lru_cache_wrapper" and not _importable(obj.__module__):
            return _cached, (obj.__wrapped__, obj.cache_parameters())
        if isinstance(obj, ModuleType) and _importable(obj.__name__):
            # cloudpickle handles only plain modules, but some of torch's, such as its configs, are
            # instances of a subclass.
            return importlib.import_module, (obj.__name__,)
        if isinstance(obj, ModuleType):
            # An extension's submodule, such as `torch._C._functions`, may be only an attribute.
            parent, _, name = obj.__name__.rpartition(".")
            if _importable(parent) and vars(sys.modules[parent]).get(name) is obj:
                return pkgutil.resolve_name, (f"{parent}:{name}",)
        if isinstance(obj, type) and obj.__module__ == "builtins" and (exporter := _exporter(obj)):
            return pkgutil.resolve_name, (f"{exporter}:{obj.__name__}",)
        if not isinstance(obj, FunctionType | type):
            return super().reducer_override(obj)
        module = sys.modules.get(obj.__module__)
        if module is None or _importable(obj.__module__):
            reduced = super().reducer_override(obj)
        else:
            with _registry_lock:
                cloudpickle.register_pickle_by_value(module)
                try:
                    reduced = super().reducer_override(obj)
                finally:
                    cloudpickle.unregister_pickle_by_value(module)
        if reduced is not NotImplemented and len(reduced) > 2:
            self.definitions[id(obj)] = obj
            if isinstance(obj, FunctionType):
                used = reduced[2][1]["__globals__"]
                # cloudpickle misses the globals that the body of a nested class reads.
                names = names_read_at_definition(obj.__code__) & obj.__globals__.keys()
                used |= {name: obj.__globals__[name] for name in sorted(names)}
                self.note_variables(obj, used)
        return reduced

    def note_variables(self, function: FunctionType, used: dict[str, Any]) -> None:
        """Remove excluded names from a function's globals, and list the variables that it uses."""
        if self.excluded is None:
            used.clear()
        elif function.__globals__ is self.origin.namespace:
            for name in self.excluded:
                used.pop(name, None)
        self.variables += [*used.items(), *closure_variables(function).items()]

    def relabel(self, code: CodeType) -> CodeType:
        """Replace the file name of a cell's code with the cell's label, and record its source."""
        name = code.co_filename
        label = name if name in REGISTERED else self.origin.label(name)
        if label is None:
            return code
        self.sources[label] = "".join(linecache.getlines(code.co_filename))
        constants = (self.relabel(c) if isinstance(c, CodeType) else c for c in code.co_consts)
        return code.replace(co_filename=label, co_consts=tuple(constants))


def _cached(function: FunctionType, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _exporter(kind: type) -> str | None:
    """Find a module that exports this class. Classes of Rust extensions claim to be `builtins`."""
    for name, module in list(sys.modules.items()):
        if getattr(module, "__dict__", {}).get(kind.__name__) is kind and _importable(name):
            return None if name == "builtins" else name
    return None


def _importable(name: str) -> bool:
    """Whether a new interpreter with the same `sys.path` would import the same module."""
    module = sys.modules.get(name)
    if name == "__main__" or not isinstance(module, ModuleType):
        return False
    spec = getattr(module, "__spec__", None)
    if spec is not None and type(spec.loader).__module__.startswith("_pytest"):
        # Send a test module by value: importing it would import all of the test suite's needs.
        return False
    top = name.partition(".")[0]
    return _findable(top, getattr(sys.modules.get(top), "__file__", None), tuple(sys.path))


@functools.lru_cache(maxsize=1024)
def _findable(name: str, file: str | None, path: tuple[str, ...]) -> bool:
    for finder in sys.meta_path:
        if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, None)):
            return not spec.has_location or spec.origin == file
    return False


def pack(
    make_program: Callable[[dict[str, Any]], Callable[[], Any]],
    origin: Origin,
    variables: dict[str, Any],
    optional: Collection[str] = (),
) -> SerializedProgram:
    """Pickle `make_program(variables)`, omitting any `optional` variable that cannot be pickled."""
    omitted: dict[str, str] = {}
    while True:
        excluded = {*origin.local_names, *omitted}
        sent = {name: value for name, value in variables.items() if name not in excluded}
        file = io.BytesIO()
        pickler = _ProgramPickler(file, origin, excluded)
        try:
            pickler.dump(make_program(sent))
            pickler.dump(dict(pickler.definitions))
        except Exception as error:
            name, reason = _find_unpicklable([*sent.items(), *pickler.variables], origin, error)
            if name not in optional or name in omitted:
                raise LaunchError(reason) from None
            omitted[name] = reason
            continue
        if file.tell() > MAX_BYTES:
            raise LaunchError(
                f"The variables that this code uses total {file.tell() / 1e9:.1f} GB, and every "
                f"rank would get a copy. The limit is {MAX_BYTES / 1e9:.1f} GB.\n"
                "  Create or load large data inside the ranks."
            )
        return SerializedProgram(
            file.getvalue(), pickler.sources, pickler.definitions, omitted, pickler.code
        )


def _find_unpicklable(
    variables: list[tuple[str, Any]], origin: Origin, error: Exception
) -> tuple[str, str]:
    """Return the name of the innermost variable that cannot be pickled, and a message about it."""
    name, subject = "", "An argument of the function"
    for candidate, value in reversed(variables):
        try:
            _ProgramPickler(io.BytesIO(), origin, None).dump(value)
        except Exception as own_error:
            name, error = candidate, own_error
            subject = f"The variable `{name}` ({type(value).__name__})"
            break
    return name, (
        f"{subject} cannot be sent to the ranks: {error}.\n"
        "  Ranks are separate processes, so they need a copy of it. Create it inside the ranks "
        "instead."
    )


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes], known: Any) -> None:
        super().__init__(file)
        self.known = known

    def persistent_load(self, key: Any) -> Any:
        return self.known[key]


def unpack(file: IO[bytes], **known: Any) -> tuple[Callable[[], Any], dict[int, Any]]:
    """In a rank, load the program and this rank's copies of `SerializedProgram.definitions`."""
    unpickler = _Unpickler(file, known)
    return unpickler.load(), unpickler.load()


class ValuePickler(_TensorPickler):
    """Pickles a rank's return value, and refers to the launcher's own classes by their id.

    If a class were sent back by value, cloudpickle would overwrite the methods of the original.
    """

    def __init__(self, file: IO[bytes], definitions: dict[int, Any]) -> None:
        super().__init__(file)
        self.keys = {id(definition): key for key, definition in definitions.items()}

    def persistent_id(self, obj: Any) -> int | None:
        return self.keys.get(id(obj))


def dump_value(value: Any, file: IO[bytes], definitions: dict[int, Any]) -> None:
    ValuePickler(file, definitions).dump(value)


def load_value(file: IO[bytes], program: SerializedProgram) -> Any:
    return _Unpickler(file, program.definitions).load()


def load_bytes(data: bytes, known: dict[int, Any]) -> Any:
    """Load a pickle that refers to the objects in `known` by their keys."""
    return _Unpickler(io.BytesIO(data), known).load()


class _FingerprintPickler(_TensorPickler):
    """Hashes a value's pickle, in which functions, classes and modules are only named."""

    def __init__(self) -> None:
        self.hash, self.size = hashlib.sha256(), 0
        file: Any = self
        super().__init__(file)

    def write(self, data: Any) -> None:
        self.size += memoryview(data).nbytes
        if self.size > MAX_FINGERPRINT_BYTES:
            raise OverflowError
        self.hash.update(data)

    def persistent_id(self, obj: Any) -> int | None:
        return id(obj) if isinstance(obj, FunctionType | type | ModuleType) else None


def fingerprint(value: Any) -> bytes | None:
    """A hash that changes when `value` is changed in place, or None if the value is too large."""
    if isinstance(value, type):  # A class may be used to hold settings.
        value = {name: each for name, each in vars(value).items() if not name.startswith("_")}
    pickler = _FingerprintPickler()
    try:
        pickler.dump(value)
    except Exception:
        return None
    return pickler.hash.digest()
