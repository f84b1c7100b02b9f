"""Exporting a made-up student's framework, and running it where labsupport cannot be imported."""

import json
import os
import subprocess
import sys
from collections import defaultdict

from submissions import answered, right, save, shipped

from labsupport.cli import main
from labsupport.course.framework.sources import lab_of


def student_labs(folder, *correct, **answers):
    """Save labs in which `correct` have the reference's source, and `answers` the given cells."""
    by_lab = defaultdict(dict)
    for name, cells in ({name: right(name) for name in correct} | answers).items():
        by_lab[lab_of(name)][name] = cells
    for lab, cells in by_lab.items():
        save(answered(shipped(lab.stem), **cells), folder / lab.name)
    return folder


def export(labs, out):
    return main(["framework", str(labs), str(out)])


def python_in(project, *arguments):
    blocker = project.parent / "blocker"
    blocker.mkdir(exist_ok=True)
    (blocker / "sitecustomize.py").write_text("import sys\nsys.modules['labsupport'] = None\n")
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=project,
        env=os.environ | {"PYTHONPATH": str(blocker)},
        capture_output=True,
        text=True,
    )


def torchrun_in(project, ranks, *options):
    start = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node", ranks]
    return python_in(project, *start, "--", "train.py", *options)


def assert_lint_free(project):
    done = python_in(project, "-m", "ruff", "check", "--no-cache", "--select", "F,I", ".")
    assert done.returncode == 0, done.stdout + done.stderr


def read_log(path):
    lines = [json.loads(line) for line in path.read_text().splitlines()]
    assert all(list(line) == ["step", "loss", "grad_norm", "tokens_per_second"] for line in lines)
    return [line[key] for line in lines for key in ("step", "loss", "grad_norm")]
