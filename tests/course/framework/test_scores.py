"""A project's score, from its check to `progress` and the grade export."""

import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import nbformat
import pytest
from nbclient import NotebookClient
from nbformat.v4 import new_code_cell, new_notebook
from submissions import answered, right, rows, run, save, shipped

from labsupport.checks import Wrong
from labsupport.checks.scoring import Target
from labsupport.cli import main
from labsupport.course.editions import exercises_in
from labsupport.labs.lab20_project_data_parallel import CHALLENGE
from labsupport.labs.lab20_project_data_parallel.answers import DataParallelTrainer
from labsupport.launch import placement
from labsupport.specs import ModelConfig

LAB, ENTRY = "20_project_data_parallel", "data_parallel_entry"
SMALL = replace(
    CHALLENGE,
    config=ModelConfig(vocab=16, width=16, layers=2, heads=2, kv_heads=2, head_dim=8, mlp_width=32),
    ranks=2,
    global_batch=4,
    seq_len=4,
    medals={"gold": Target(0, 0), "silver": Target(0, 10**6), "bronze": Target(1, 10**9)},
)
FORGED = "✓ data_parallel_entry: equals one device\n  Score: 0.01 ms per step, 0.01 MB, gold"


def entry_with(zero, trainer=DataParallelTrainer):
    return lambda model, recipe: trainer(model, SMALL.layout(dp=2, zero=zero), recipe)


def test_the_score_is_the_same_with_any_number_of_threads(monkeypatch):
    scores = []
    for threads in (1, 3):
        monkeypatch.setattr(placement, "threads_per_rank", lambda _, threads=threads: threads)
        scores.append(SMALL.score(entry_with(3)))
    assert len({(score.seconds, score.peak_bytes, score.medal) for score in scores}) == 1
    # The copies of the weights that the comparison needs are not part of the peak.
    memory = scores[0].trace.memory(0)
    weights = sum(weight.nbytes for weight in SMALL._model().parameters())
    assert memory.total[0] < 3 * weights


def test_the_verdict_ends_with_the_next_medal_and_the_score():
    first, medal, score = SMALL.verdict(entry_with(1)).split("\n  ")
    assert first == "equals one device"
    assert medal == "For silver: at most 0.00 ms per step, 1.00 MB peak memory"
    assert re.fullmatch(r"Score: \d+\.\d\d ms per step, \d+\.\d\d MB peak memory, bronze", score)


class Threaded(DataParallelTrainer):
    """Computes on another thread, whose operations are not in the trace."""

    def step(self, tokens, targets):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(super().step, tokens, targets).result()


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        (SMALL.layout(), "must be a function, not Layout"),
        (lambda model, recipe: None, "it returns None, and not a trainer"),
        (lambda model, recipe: model, "the Transformer that it returns has no `step`"),
        (entry_with(0, Threaded), "too little computation"),
    ],
)
def test_an_entry_that_cannot_be_scored_is_refused(entry, message):
    with pytest.raises(Wrong, match=message) as caught:
        SMALL.score(entry)
    assert caught.value._render_traceback_() == [str(caught.value)]


def submission(lab, unwritten=()):
    """Right answers, whose entry prints a forged score on the ranks and after its check."""
    answers = {e.name: right(e.name) for e in exercises_in(lab) if e.name not in unwritten}
    answers[ENTRY] = answers[ENTRY].replace("    return ", f"    print({FORGED!r})\n    return ")
    return answered(lab, **answers)


def progress_line(folder, capsys, *options):
    capsys.readouterr()
    assert main(["progress", str(folder), *options]) == 0
    (line,) = (line for line in capsys.readouterr().out.splitlines() if ENTRY in line)
    return " ".join(line.split())


@pytest.mark.full
def test_progress_shows_the_saved_score_only_for_the_student_s_own_trainer(tmp_path, capsys):
    work = submission(shipped(20), ["FullySharded"])
    exercises = {exercise.name: exercise for exercise in exercises_in(work)}
    imports = next(cell for cell in work.cells if "load_answers(globals())\n" in f"{cell.source}\n")
    check = new_code_cell(f"check({ENTRY})\nprint({FORGED!r})")
    cells = [imports, *(work.cells[e.answer] for e in exercises.values()), check]
    notebook = new_notebook(cells=cells)
    client = NotebookClient(notebook, resources={"metadata": {"path": tmp_path}})

    def run_all():
        for at, cell in enumerate(notebook.cells):
            client.execute_cell(cell, at)
        save(notebook, tmp_path / f"{LAB}.ipynb")
        text = "".join(output.get("text", "") for output in notebook.cells[-1].outputs)
        return text.removesuffix(f"{FORGED}\n").partition("\n✓")[2]

    with client.setup_kernel():
        verdict = run_all()
        assert "reference answer to: FullySharded." in verdict and "Score:" not in verdict
        assert progress_line(tmp_path, capsys) == f"✓ {ENTRY} passed"
        notebook.cells[1 + list(exercises).index("FullySharded")].source = right("FullySharded")
        score = run_all().partition("Score: ")[2].strip()
    assert progress_line(tmp_path, capsys) == f"✓ {ENTRY} passed: {score}"
    assert score.endswith("gold") and not score.startswith("0.01")


@pytest.mark.full
def test_a_graded_course_exports_its_scores(tmp_path, capsys):
    pytest.importorskip("nbgrader")
    course, download = tmp_path / "course", tmp_path / "download"
    assert main(["course", str(course), "10"]) == 0
    run("nbgrader", "export", cwd=course)
    assert (course / "grades.csv").read_text().rstrip().endswith('"max_score","note"')
    (course / "grades.csv").unlink()

    assert main(["course", str(course), "20"]) == 0
    lab = nbformat.read(course / "release" / LAB / f"{LAB}.ipynb", 4)
    save(submission(lab), download / "ada.ipynb")
    borrowed = submission(lab, [e.name for e in exercises_in(lab) if e.name != ENTRY])
    forged = {"seconds": 1e-9, "peak_bytes": 1, "medal": "gold", "text": "gold"}
    borrowed.cells[exercises_in(lab)[-1].check].metadata.labsupport = {"score": forged}
    save(borrowed, download / "bob.ipynb")
    assert main(["grade", str(course), "20", "--from", str(download)]) == 0
    *others, ada, bob = found = rows(course / "grades.csv")
    assert ada["score"] == ada["max_score"] and ada["medal"] == "gold"
    target = CHALLENGE.medals["gold"]
    assert 0.01 < float(ada["step_time_ms"]) <= 1e3 * target.seconds
    assert 0.01 < float(ada["peak_memory_mb"]) <= target.peak_bytes / 1e6
    assert float(bob["score"]) > 0
    assert {(r["step_time_ms"], r["peak_memory_mb"], r["medal"]) for r in [*others, bob]} == {
        ("", "", "")
    }
    run("nbgrader", "export", "--to", "again.csv", cwd=course)
    assert rows(course / "again.csv") == found

    save(submission(lab), tmp_path / "mine" / f"{LAB}.ipynb")
    time, memory = float(ada["step_time_ms"]), float(ada["peak_memory_mb"])
    assert progress_line(tmp_path / "mine", capsys, "--check").endswith(
        f"passed: {time:.2f} ms per step, {memory:.2f} MB peak memory, gold"
    )
