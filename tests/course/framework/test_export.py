"""The code that `labsupport framework` writes."""

import ast
import re
import tomllib
import zipfile
from pathlib import Path

import pytest
from exported import assert_lint_free, export, python_in, student_labs
from submissions import right, run

from labsupport.course.framework.export.course_code import exported_name, original_name, resolve
from labsupport.course.framework.export.imports import Import
from labsupport.course.framework.export.linking import Linker
from labsupport.course.framework.export.repository import repository_files
from labsupport.course.framework.sources import read_modules
from labsupport.moved_names import NAMES
from labsupport.specs import SpecError

COMMENTED = '''\
# Dealt like cards: naïve, but | it <b>works</b>.
@exercise
def deal_batch(tokens, targets, micro_batch, rank, ranks):
    """My own docstring."""
    rows: list[Pair]   = list(zip(tokens.split(micro_batch), targets.split(micro_batch)))  # gaps
    assert len(every_kind_of_import()) == LIMIT
    return rows[rank::ranks]
    # A comment at the end.'''
IMPORTS = """\
import labsupport
import labsupport.parallel.collectives as coll
import scipy
from labsupport import schedules
from labsupport.cost.report import amount
from labsupport.model import Rotation as Pair
from labsupport.parallel.basics.grid import grid_lines as lines
from labsupport.specs import *
LIMIT = 10  # how many forms there are
collectives = "a name that the rewritten imports must not hide"
def every_kind_of_import():
    from labsupport.parallel import ring_all_reduce, ring_shift as shift
    import labsupport.model.mlp as layers
    assert collectives and scipy
    return ["é", ring_all_reduce, shift, coll.ring_shift, layers.MLP.forward, amount, lines,
            TINY_MOE, schedules.classic.gpipe_schedule, labsupport.model.IGNORE]"""


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    root = tmp_path_factory.mktemp("export")
    labs = student_labs(root / "labs", "Trainer5D", "Zero3Unit", deal_batch=[COMMENTED, IMPORTS])
    assert export(labs, root / "out") == 0
    return root / "out"


def test_an_answer_keeps_its_text_and_a_stand_in_is_marked(project):
    text = (project / "framework/data_parallel.py").read_text()
    assert "\n\n\n" + COMMENTED.replace("@exercise\n", "") + "\n" in text
    assert "LIMIT = 10  # how many forms there are\n" in text
    assert re.search(r"# Stand-in: .*\nclass BucketedDDP", text)


def test_every_form_of_import_works_without_the_course(project):
    script = "from framework.data_parallel import every_kind_of_import as f\nimport train\n"
    script += "print(*(getattr(x, '__name__', x) for x in f() if not hasattr(x, 'vocab')))"
    done = python_in(project, "-c", script)
    assert done.stdout.split()[1:] == [
        *("ring_all_reduce", "ring_shift", "ring_shift", "forward", "bytes_text", "grid_lines"),
        *("gpipe_schedule", "-100"),
    ], done.stderr
    assert "No module named" in python_in(project, "-c", "import labsupport.specs").stderr


def test_no_file_imports_the_course_or_has_an_unused_or_undefined_name(project):
    done = python_in(project, "-m", "ruff", "check", "--no-cache", "--select", "F", ".")
    assert done.returncode == 0, done.stdout
    for path in project.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                assert "labsupport" not in ast.unparse(node), path


def test_the_readme_says_who_wrote_what_and_quotes_no_notebook(project):
    readme = (project / "README.md").read_text()
    (row,) = [line for line in readme.splitlines() if "framework/data_parallel.py" in line]
    *_, own, stand_ins, _ = map(str.strip, row.split("|"))
    assert own == "`deal_batch`" and "`BucketedDDP`" in stand_ins
    assert "I wrote 3 of the" in readme and "<b>" not in readme
    for target in re.findall(r"\]\(([^#)]+)\)", readme):
        assert (project / target).exists()
    assert "Permission is hereby granted" in (project / "framework/course/LICENSE").read_text()


def test_the_dependencies_are_the_libraries_that_are_imported(project):
    found = tomllib.loads((project / "pyproject.toml").read_text())["project"]["dependencies"]
    expected = "charset-normalizer huggingface-hub numpy safetensors scipy tokenizers torch"
    assert [line.partition(">")[0] for line in found] == expected.split()


def test_only_the_needed_code_is_copied(tmp_path, capsys):
    assert export(student_labs(tmp_path / "labs", "deal_batch"), tmp_path / "out") == 0
    output = capsys.readouterr().out
    assert re.search(r"Lab 04 +yours . +deal_batch\n", output) and "Warning" not in output
    text = "".join(path.read_text() for path in (tmp_path / "out").rglob("*.py"))
    for name in ("Architecture", "Pipeline", "Trainer", "TrainingJob", "Trainer3D", "Cluster"):
        assert not re.search(rf"(?m)^class {name}\b", text)
    assert_lint_free(tmp_path / "out")


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("reveal(1, 2)", "uses labsupport.reveal"),
        ("plots.table([])", "uses labsupport.plots"),
        ("from labsupport.launch import current_device", "uses labsupport.launch.current_device"),
        ("from labsupport.model import nothing", "labsupport.model.nothing, which does not exist"),
        ("import labsupport.model as m; print(m)", "module labsupport.model as a value"),
        ("import my_helpers", "your own file my_helpers"),
        ("%time print(1)", "uses a magic"),
    ],
)
def test_code_that_needs_the_notebook_is_refused_with_its_cell(tmp_path, line, reason):
    answer = f"{right('deal_batch')}    {line}\n".replace("    return ", "    result = ")
    labs = student_labs(tmp_path / "labs", deal_batch=answer)
    (labs / "my_helpers.py").touch()
    with pytest.raises(SpecError) as refusal:
        repository_files(read_modules(labs, ["deal_batch"]), Linker(labs))
    message = str(refusal.value)
    assert re.match(r"04_data_parallel.ipynb, cell \d+: `deal_batch` cannot be exported", message)
    assert reason in message and "Remove that use" in message


def test_leftover_lines_are_dropped_and_an_undefined_name_is_reported(tmp_path, capsys):
    answer = "@exercise\ndef deal_batch(*args):\n    return typo\n\nreveal(1, 2)\nplots.table([])"
    assert export(student_labs(tmp_path / "labs", deal_batch=answer), tmp_path / "out") == 0
    assert re.search(r"Warning: 04_\S+, cell \d+: `typo` is not defined", capsys.readouterr().out)
    assert "reveal" not in (tmp_path / "out/framework/data_parallel.py").read_text()


def test_a_helper_that_is_defined_twice_keeps_both_meanings_and_its_comments(tmp_path):
    def cell(name, value):
        helper = f"# Gives {value}.\ndef helper():\n    return {value}  # constant"
        return f"\n\n{helper}\n\n@exercise\ndef {name}():\n    return helper()"

    names = ["average_gradients", "deal_batch"]
    labs = student_labs(tmp_path, **{name: cell(name, at) for at, name in enumerate(names)})
    text = repository_files(read_modules(labs, names), Linker(labs))["framework/data_parallel.py"]
    exec(text, namespace := {})
    assert [namespace[name]() for name in names] == [0, 1]
    assert "# Gives 0.\n" in text and "# Gives 1.\n" in text and text.count("# constant") == 2


def test_released_names_resolve_and_exported_names_lead_back():
    released = [old.split(":") for old in NAMES if old.startswith(("cost.", "parallel."))]
    labs = [("labs.lab14_composition", "coordinates"), ("parallel.basics.zero", "padded")]
    for path, name in [*released, *labs, ("framework", "Stage")]:
        found = resolve(Import(f"labsupport.{path}", name))
        assert found.name and original_name(exported_name(found.module)) == found.module


@pytest.mark.full
def test_a_wheel_exports_the_same_project(project, tmp_path):
    root = Path(__file__).parents[3]
    run("pip", "wheel", "--quiet", "--no-deps", "-w", tmp_path, root, cwd=tmp_path)
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path)
    # The working folder comes first on the path, so this runs the wheel's copy of the package.
    run("labsupport", "framework", project.parent / "labs", "out", cwd=tmp_path)
    record = ".labsupport-framework.json"  # it has the checksum of every file
    assert (tmp_path / "out" / record).read_text() == (project / record).read_text()
