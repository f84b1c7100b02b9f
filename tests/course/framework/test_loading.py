"""`load_answers` in a real kernel, on students' notebooks that are saved next to it."""

import os
import re
import subprocess
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient
from nbformat.v4 import new_code_cell, new_notebook, new_output
from submissions import answered, save, shipped

from labsupport import solution
from labsupport.course.editions import exercises_in, solved_edition, student_copy
from labsupport.course.framework.sources import read_modules
from labsupport.course.labs import shipped_labs

LAB, CLIP = "05_zero_1_2.ipynb", "clip_sharded_gradients"
LOAD = """\
import torch
from labsupport import check, exercise, load_answers, torchrun
from labsupport.labs.lab05_zero_1_2.answers import clip_sharded_gradients as clip
from labsupport.labs.lab05_zero_1_2.answers import zero1_step, zero2_step as second
load_answers(globals())"""


class Project:
    """A project notebook whose cells are added and run one at a time."""

    def __init__(self):
        self.client = NotebookClient(new_notebook(), allow_errors=True, record_timing=False)

    def run(self, source):
        """What the cell shows, including its error."""
        cells = self.client.nb.cells
        cells.append(new_code_cell(source))
        self.client.execute_cell(cells[-1], len(cells) - 1)
        parts = (o.get("text") or "\n".join(o.get("traceback", [])) for o in cells[-1].outputs)
        return re.sub(r"\x1b\[[\d;]*m", "", "".join(parts)).rstrip()


@pytest.fixture(scope="module")
def kernel():
    project = Project()
    with project.client.setup_kernel():
        yield project


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "labs").mkdir()
    return tmp_path / "labs"


@pytest.fixture
def run(kernel, folder):
    kernel.run(f"%reset -f\nimport os; os.chdir({str(folder)!r})")
    return kernel.run


def lab5(**answers):
    return answered(student_copy(shipped(5)), **answers)


def returning(value, name="zero1_step"):
    return f"@exercise\ndef {name}(*args):\n    return {value}"


def place(work, text):
    (at,) = (at for at, cell in enumerate(work.cells) if text in cell.source)
    return f"{LAB}, cell {at + 1}"


def flat(text):
    return " ".join(text.split())


def test_the_text_is_the_same_without_notebooks_and_next_to_the_shipped_ones(run):
    text = run(LOAD)
    assert text.splitlines()[0] == f"Lab 05  reference  zero1_step, zero2_step, {CLIP}"
    assert (
        "lab 05 was not found" in text and "this folder" in flat(text) and "../05_zero_1_2" in text
    )
    assert "Only saved notebooks are read" in text
    assert run(f"import os; os.chdir({str(shipped_labs()[0].parent)!r})\n{LOAD}") == text


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_each_answer_is_shown_with_its_saved_verdict(run, folder, encoding, newline):
    names = CLIP, "zero1_step", "zero2_step"
    work = lab5(**{name: returning(repr(name), name) for name in names})
    cells = {exercise.name: exercise for exercise in exercises_in(work)}
    for count, cell in enumerate(work.cells, 1):
        if cell.cell_type == "code":
            cell.execution_count, cell.source = count, cell.source.replace("\n", newline)
    work.cells[cells[names[0]].check].outputs = [new_output("stream", text=f"✓ {CLIP}: ok")]
    failure = new_output("error", ename="CheckFailed", evalue="✗ zero1_step: wrong")
    work.cells[cells[names[1]].check].outputs = [failure]
    save(work, folder / LAB, encoding, newline)
    text = run(LOAD)
    assert text.splitlines()[:3] == [
        f"Lab 05  yours ✓    {CLIP}",
        "        yours ✗    zero1_step",
        "        yours ?    zero2_step",
    ]
    assert "failed its last saved check" in text and "no saved verdict" in text
    assert run("print(clip(), zero1_step(), second())") == " ".join(names)


def test_a_second_call_picks_up_edits_and_leaves_a_redefined_name_alone(run, folder):
    save(lab5(), folder / LAB)
    assert "No answer is written in lab 05. If you wrote some, they may be unsaved." in run(LOAD)
    for value in (1, 2):
        save(lab5(zero2_step=returning(value, "zero2_step")), folder / LAB)
        text = run("zero1_step = 'mine'\nload_answers(globals())\nprint(second(), zero1_step)")
        assert text.endswith(f"\n{value} mine")


@pytest.mark.parametrize(
    ("files", "used", "unused"),
    [
        (["05_zero_1_2-Copy1.ipynb"], 0, None),
        (["my lab 5.ipynb"], 0, None),
        (["../05_zero_1_2/05_zero_1_2.ipynb"], 0, None),
        ([LAB, "my lab 5.ipynb"], 0, 1),
        (["my lab 5.ipynb", "05_zero_1_2-Copy1.ipynb"], 1, 0),
        ([LAB, "05_zero_1_2.new.ipynb"], 1, 0),
        (["05_zero_1_2.new2.ipynb", LAB], 1, 0),
    ],
)
def test_a_lab_is_found_under_other_names(run, folder, files, used, unused):
    save(lab5(), folder / LAB)  # as `labsupport init` restores it
    (folder / "notes.ipynb").write_text("{")
    for number, name in enumerate(files):
        os.utime(save(lab5(zero1_step=returning(number)), folder / name), (number, number))
    text = flat(run(f"{LOAD}\nprint(zero1_step())"))
    assert text.endswith(f" {used}")
    assert (f"was read from {files[used]}." in text) == (not files[0].startswith(".."))
    if unused is not None:
        assert f"answers in {files[unused]} were not used" in text and f"name it {LAB}" in text


def test_a_damaged_lab_is_an_error(run, folder):
    path = save(lab5(zero1_step=returning(1)), folder / LAB)
    path.write_bytes(path.read_bytes()[:5000])
    assert run(LOAD).startswith(f"{LAB} is not a Jupyter notebook, or is incomplete.\n  Restore")


@pytest.mark.parametrize(
    ("cells", "line", "message"),
    [
        (["\n" + returning("BAD +")], 4, "your answer to zero1_step has a syntax error"),
        ([returning(1) + "\nreturn BAD"], 4, "your answer to zero1_step has a syntax error"),
        ([returning("f()"), "def f(:\n    BAD"], 1, "your zero1_step uses has a syntax error"),
        ([returning("SIZE"), "\n\nSIZE = {}['BAD']"], 3, "KeyError: 'BAD'"),
    ],
)
def test_code_that_cannot_run_is_an_error_that_names_its_cell(run, folder, cells, line, message):
    save(work := lab5(zero1_step=cells), folder / LAB)
    text = run(LOAD)
    assert message in text and f"{place(work, 'BAD')}, line {line}:" in text
    assert "labsupport/" not in text and "Traceback" not in text


def test_answers_keep_their_own_helpers_and_no_experiment_runs(run, folder):
    first = """\
import math as m
SIZES = [1]
def helper(x):
    return m.floor(x) + sum(SIZES)"""
    later = """\
import cmath as m
SIZES.append(10)
def helper(x, SIZES=SIZES):  # é, helper
    return m.sqrt(x) + sum(SIZES)
class Box:
    helper = 5
    def get(self):
        return helper(-4, SIZES=[self.helper]), helper(0)"""
    experiments = [
        "%%torchrun\nSIZES.append(100)",
        "SIZES.append(torchrun(lambda: open('ran', 'w').close(), 1))",
        "print('a demonstration')",
    ]
    work = lab5(
        zero1_step=[returning("helper(2.5)"), first, *experiments],
        zero2_step=[returning("Box().get()", "zero2_step"), later],
    )
    save(work, folder / LAB)
    text = run(f"{LOAD}\nprint(zero1_step(), second())")
    assert text.endswith("\n3 ((5+2j), (11+0j))") and "demonstration" not in text
    assert not (folder / "ran").exists()
    # The export writes the text, which must behave the same.
    (module,), namespace = read_modules(folder, ["zero1_step", "zero2_step"]), {}
    exec(source := "\n".join(each.statement.source for each in module.code), namespace)
    assert (namespace["zero1_step"](), namespace["zero2_step"]()) == (3, (5 + 2j, 11))
    assert "# é, helper\n" in source


def test_a_project_s_imports_mean_what_they_did_in_its_notebook(run, folder):
    package = "labsupport.labs.lab20_project_data_parallel"
    cells = [
        returning("early(), prefetch.__module__, late.__module__", "make_strategy"),
        f"from {package} import *",
        f"from {package} import zero1_step as early\nload_answers(globals())",
        f"from {package} import zero2_step as late",
    ]
    save(lab5(zero1_step=returning(1), zero2_step=returning(2, "zero2_step")), folder / LAB)
    project = answered(student_copy(shipped(20)), make_strategy=cells)
    save(project, folder / "20_project_data_parallel.ipynb")
    run(LOAD)
    here = run("\n".join([*cells, "print(make_strategy())"])).splitlines()[-1]
    assert here == "(1, 'your_lab06', 'labsupport.labs.lab05_zero_1_2.answers')"
    loaded = f"from {package}.answers import make_strategy\n{LOAD}\nprint(make_strategy())"
    assert run(loaded).splitlines()[-1] == here


def test_errors_name_the_lab_the_cell_and_the_line(run, folder):
    mixing = "def helper(chunks, *rest, **options):\n    chunks[0].sum()[None] + torch.zeros(1)\n"
    work = lab5(
        zero1_step="%%time\n\n" + returning("{}['BAD']"),
        clip_sharded_gradients=[
            returning("helper(*args)", CLIP).replace("*args", "*args, **options"),
            solution(CLIP).replace(f"def {CLIP}(", "def clip(", 1),
            f"{mixing}    return clip(chunks, *rest, **options)",
        ],
    )
    save(work, folder / LAB)
    run(LOAD)
    text = run("zero1_step()")
    assert f"{place(work, 'BAD')}:5" in text and re.search(r"-> 5 +return {}\['BAD'\]", text)
    where = f"{place(work, 'BAD')}, line 5, in zero1_step:  return {{}}['BAD']"
    assert where in run("torchrun(zero1_step, 1, device='cpu')")
    assert where in run("check(zero1_step)")
    assert f"put on the CPU at {place(work, mixing)}, line 2:  chunks[0]" in run("check(clip)")


def test_a_stand_in_under_another_name_does_not_pass(run):
    run(f"from labsupport.labs.lab10_pipelines.answers import *\n{LOAD}")
    assert run("check(gpipe_schedule)") == "○ gpipe_schedule: not attempted"
    run("kept = gpipe_schedule\ndef gpipe_schedule(p, m):\n    return kept(p, m)")
    assert "it uses the reference answer" in run("check(gpipe_schedule)")


def test_a_stand_in_runs_the_earlier_answer_and_a_failed_check_names_it(run, folder):
    wrong = returning("one_f_one_b_schedule(*args)", "gpipe_schedule")
    save(answered(student_copy(shipped(10)), gpipe_schedule=wrong), folder / "10_pipelines.ipynb")
    run(
        "from labsupport.labs.lab21_project_3d import *\nfrom labsupport.specs import Layout\n"
        f"from labsupport.schedules import Schedule\n{LOAD}"
    )
    run("@exercise\ndef make_schedule(layout):\n    raise NotImplementedError")
    layout = "Layout(pp=2, global_batch=4, micro_batch=1, schedule='gpipe')"
    assert run(f"print(make_schedule({layout}) == one_f_one_b_schedule(2, 4))") == "True"
    verdict = run(f"{solution('make_schedule')}\ncheck(make_schedule)")
    assert verdict.startswith("✗ make_schedule")
    assert "It uses your gpipe_schedule from lab 10, which fails" in verdict


@pytest.mark.full
@pytest.mark.parametrize("edition", ["today", "fe21e39"])
def test_every_answer_of_an_edition_loads_with_the_names_that_it_needs(run, folder, edition):
    names = []
    for lab in shipped_labs()[4:15]:
        if edition == "today":
            notebook = nbformat.read(lab, 4)
        else:
            command = ["git", "show", f"{edition}:notebooks/{lab.name}"]
            shown = subprocess.run(command, cwd=Path(__file__).parent, capture_output=True)
            if shown.returncode:
                pytest.skip("needs the git history")
            notebook = nbformat.reads(shown.stdout.decode(), 4)
        save(solved_edition(notebook), folder / lab.name)
        names += [exercise.name for exercise in exercises_in(notebook)]
    run("from labsupport import load_answers\nfrom labsupport.checks.registry import exercises")
    text = run(f"globals().update({{n: exercises()[n].reference for n in {names}}})\n{LOAD}")
    assert set(names) <= set(re.findall(r"\w+", text)) and "reference" not in text
    for module in read_modules(folder, names):
        needs = {name for each in module.code for name in each.statement.needs}
        bound = {name for each in module.code for name in each.statement.assigns}
        assert needs - bound - set(__builtins__) == set(), module.lab
