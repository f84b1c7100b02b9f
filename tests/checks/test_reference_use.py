import ast
import subprocess
import sys

import nbformat
import pytest

from labsupport import CheckFailed, check, solution
from labsupport.checks.reference_use import uses_reference
from labsupport.checks.registry import exercises
from labsupport.course.editions import exercises_in
from labsupport.course.labs import shipped_labs
from labsupport.statements import statements

MODULE = "labsupport.parallel.collectives"
IMPORT = f"from {MODULE} import ring_shift as theirs\n"
CLASS = "from labsupport.labs.lab08_tensor_parallel.answers import CopyToGroup as Theirs\n"


def define(source, name):
    names = {"__name__": "__main__"}
    exec(source, names)
    return names[name]


@pytest.mark.parametrize(
    "source",
    [
        IMPORT + "def answer(x): return theirs(x)",
        IMPORT + "def helper(x): return [theirs(y) for y in x]\ndef answer(x): return helper(x)",
        IMPORT + "def answer(x, f=theirs): return f(x)",
        IMPORT + "answer = (lambda f: lambda x: f(x))(theirs)",
        IMPORT + "ways = {'a': [theirs]}\ndef answer(x): return ways['a'][0](x)",
        IMPORT + "import functools\nf = functools.partial(theirs)\ndef answer(x): return f(x)",
        IMPORT + "import functools\nf = functools.cache(theirs)\ndef answer(x): return f(x)",
        IMPORT + "import functools\n@functools.wraps(len)\ndef answer(x): return theirs(x)",
        IMPORT + "import torch\nanswer = torch.no_grad()(theirs)",
        IMPORT + "answer = type(theirs)(theirs.__code__, theirs.__globals__)",
        IMPORT + "class A: pass\na = A()\na.f = theirs\ndef answer(x): return a.f(x)",
        f"import {MODULE}\ndef answer(x): return {MODULE}.ring_shift(x)",
        "import labsupport.parallel as p\ndef answer(x): return getattr(p, 'ring_shift')(x)",
        "def answer(x):\n from labsupport.parallel import ring_shift as f\n return f(x)",
        f"def answer(x):\n import {MODULE}\n return {MODULE}.ring_shift(x)",
        f"import importlib as i\ndef answer(x): return i.import_module('{MODULE}').ring_shift(x)",
        f"from {MODULE} import ring_all_gather\ndef answer(x): return ring_all_gather(x)[0]",
    ],
)
def test_a_function_that_reaches_its_reference(source):
    assert uses_reference(define(source, "answer"), exercises()["ring_shift"].reference)


@pytest.mark.parametrize(
    "source",
    [
        "class Mine(Theirs): pass",
        "class Mine:\n backward = staticmethod(Theirs.backward)",
        "class Mine:\n @staticmethod\n def forward(ctx, x): return Theirs.apply(x)",
    ],
)
def test_a_class_that_reaches_its_reference(source):
    assert uses_reference(define(CLASS + source, "Mine"), exercises()["CopyToGroup"].reference)


@pytest.mark.parametrize(
    "source",
    [
        IMPORT + "def answer(x): return x",
        IMPORT + "def answer(x):\n theirs = x.theirs\n return theirs",
        "def ring_shift(x): return ring_shift(x)\nanswer = ring_shift",
        "from labsupport import check, plots\ndef answer(x): return plots.ring(), check",
    ],
)
def test_a_reference_that_is_only_nearby(source):
    assert not uses_reference(define(source, "answer"), exercises()["ring_shift"].reference)


@pytest.mark.parametrize("path", shipped_labs(), ids=lambda path: path.stem)
def test_a_pasted_reference_stands_alone_while_earlier_ones_stand_in(path):
    lab = nbformat.read(path, 4)
    names = {"__name__": "__main__"}
    for exercise in exercises_in(lab):
        for statement in statements(lab.cells[: exercise.answer]):
            if isinstance(statement.node, ast.Import | ast.ImportFrom):
                exec(statement.source, names)
        reference = exercises()[exercise.name].reference
        exec(f"from __future__ import annotations\n{solution(exercise.name)}", names)
        assert not uses_reference(names[exercise.name], reference), exercise.name
        names[exercise.name] = reference


def test_check_says_why_it_refuses():
    source = "from labsupport.schedules import classic\nf = lambda *a: classic.gpipe_schedule(*a)"
    with pytest.raises(CheckFailed, match="it works, but it uses the reference answer"):
        check(define(source, "f"), against="gpipe_schedule")


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("name", "statement"),
    [
        ("zero1_step", "from labsupport.parallel.basics.zero import zero1_step as f"),
        ("zero1_step", "from labsupport.parallel.basics import zero; f = zero.zero1_step"),
        ("corrupt_replicas", "from labsupport.train.faults import corrupt_replicas as f"),
    ],
)
def test_a_reference_is_recognised_under_its_released_path(name, statement):
    code = f"""
from labsupport.checks.reference_use import uses_reference
from labsupport.checks.registry import exercises
def answer():
    {statement}
    return f()
assert uses_reference(answer, exercises()[{name!r}].reference)"""
    subprocess.run([sys.executable, "-c", code], check=True)  # No old path is imported there yet.
