"""Every module of a release, and every function and class in it, can still be imported."""

import ast
import json
import pickle
import subprocess
import sys
from collections import defaultdict
from importlib import import_module
from pathlib import Path

import pytest

import labsupport
from labsupport.moved_names import MODULES, NAMES

# Each module of the release, with the functions and classes that it defined.
RELEASED = json.loads(Path(__file__).with_name("modules-0.1.0.json").read_text())


def fresh(code):
    """Run `code` in a new interpreter, where any warning is an error."""
    command = [sys.executable, "-W", "error", "-c", code]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


def test_every_released_module_has_its_functions_and_classes():
    missing = []
    for path, names in RELEASED.items():
        try:
            module = import_module(path)
        except ImportError:
            missing.append(path)
        else:
            missing += [f"{path}:{name}" for name in names.split() if not hasattr(module, name)]
    assert not missing, "\n".join(missing)


def test_a_moved_module_is_one_object_under_both_paths():
    for old, new in MODULES.items():
        if new:
            module = import_module(f"labsupport.{old}")
            assert module is import_module(f"labsupport.{new}")
            assert module.__spec__.name == f"labsupport.{new}"


def test_the_table_lists_only_what_was_released_and_has_moved():
    package = Path(labsupport.__file__).parent
    for old in MODULES:
        assert f"labsupport.{old}" in RELEASED
        assert not (package / f"{old.replace('.', '/')}.py").exists()
    for old in NAMES:
        path, name = old.split(":")
        module = import_module(f"labsupport.{path}")
        assert f"labsupport.{path}" in RELEASED
        assert name not in vars(module)
        assert getattr(module, name) is not None


@pytest.mark.sampled
@pytest.mark.parametrize(
    "code",
    [
        "import labsupport.cost.basics.planning as old; old.ring_beta",
        "import labsupport.cost.zero; labsupport.cost.zero.largest_model",
        "from labsupport.cost.basics import planning; planning.ring_beta",
        "from labsupport.course.marking import carrying; carrying.Answer",
        "from labsupport import plots; plots.zero.zero3_step",
        "from labsupport.cost.kernels import *; compute, Roofline",
        "import importlib, labsupport.plots as p; assert callable(importlib.reload(p).collectives)",
        "from concurrent.futures import ThreadPoolExecutor as Pool\n"
        "line = 'from labsupport.cost.goodput import steps_between_saves'\n"
        "list(Pool(8).map(exec, [line] * 8, [{} for _ in range(8)]))",
        "from labsupport.plots import *; ring, zero_stages, bars",
        "from labsupport.plots.collectives import ring; from labsupport import plots\n"
        "assert callable(plots.collectives) and plots.ring is ring",
    ],
)
def test_each_way_to_import_an_old_name_works_first_and_without_a_warning(code):
    fresh(code)


def test_a_pickle_that_names_an_old_path_loads():
    from labsupport.labs.lab18_failures import Reliability

    assert pickle.loads(b"clabsupport.cost.goodput\nReliability\n.") is Reliability


def test_a_name_that_never_existed_is_still_an_error():
    with pytest.raises(ImportError):
        from labsupport.plots import no_such_figure  # noqa: F401
    with pytest.raises(ModuleNotFoundError):
        import_module("labsupport.parallel.basics.no_such_module")


def test_no_two_classes_share_a_name():
    files = defaultdict(list)
    for file in Path(labsupport.__file__).parent.rglob("*.py"):
        for node in ast.parse(file.read_text()).body:
            if isinstance(node, ast.ClassDef):
                files[node.name.lstrip("_")].append(str(file))
    assert {name: where for name, where in files.items() if len(where) > 1} == {}
