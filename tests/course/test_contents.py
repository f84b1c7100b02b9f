"""The student's progress in the contents notebook."""

import re
import shutil
import subprocess
import sys
from urllib.parse import unquote

import nbformat
import pytest
from markdown_it import MarkdownIt
from nbclient import NotebookClient
from nbformat.v4 import new_output
from submissions import answered, contents, run, save, shipped

from labsupport import show_progress
from labsupport.cli import main
from labsupport.course.editions import PROGRESS, exercises_in, has_tag


def work_on(number, *verdicts, score=None):
    """A lab whose first exercises are "passed", "failed" or "written"."""
    lab = shipped(number)
    chosen = list(zip(exercises_in(lab), verdicts, strict=False))
    work = answered(lab, **{e.name: f"@exercise\ndef {e.name}():\n    return 1" for e, _ in chosen})
    for exercise, verdict in chosen:
        work.cells[exercise.check].outputs = {
            "passed": [new_output("stream", text=f"✓ {exercise.name}: ok")],
            "failed": [new_output("error", ename="CheckFailed", evalue=f"✗ {exercise.name}: no")],
            "written": [],
        }[verdict]
    if score:
        record = new_output("display_data", metadata={"labsupport": {"score": score}})
        work.cells[chosen[-1][0].check].outputs.insert(0, record)
    return work


def init(folder, *labs):
    assert main(["init", str(folder), *map(str, labs)]) == 0


def table(text):
    """The cells of each row, by the lab's number."""
    rows = [[c.strip() for c in line.split("|")[1:-1]] for line in re.findall(r"\| \[.*", text)]
    return {row[0][1:3]: row[1:] for row in rows}


def stored(folder):
    (cell,) = (c for c in nbformat.read(folder / "contents.ipynb", 4).cells if has_tag(c, PROGRESS))
    return "".join(output.data["text/markdown"] for output in cell.outputs)


def test_the_cell_shows_the_progress_and_running_it_is_not_an_edit(tmp_path, capsys):
    init(tmp_path, "0-2", "contents")
    assert stored(tmp_path) == ""
    save(work_on(0, "passed", "passed"), tmp_path / "00_ranks.ipynb")
    save(work_on(1, "passed", "failed", "written"), tmp_path / "01_collectives.ipynb")
    page = nbformat.read(tmp_path / "contents.ipynb", 4)
    NotebookClient(page, resources={"metadata": {"path": tmp_path}}).execute()
    save(page, tmp_path / "contents.ipynb")
    text = stored(tmp_path)
    assert list(table(text)) == ["00", "01", "02"]
    assert table(text)["01"][:4] == ["✓ 1", "✗ 1", "? 1", "○ 1"]
    assert "**3 of " in text and "(01_collectives.ipynb), fix `ring_reduce_scatter`" in text

    before = contents(tmp_path)
    init(tmp_path, "contents")
    assert contents(tmp_path) == before
    save(work_on(1, *["passed"] * 4), tmp_path / "01_collectives.ipynb")
    init(tmp_path, "contents")
    assert "**Next:** start [02 Networks" in stored(tmp_path)
    assert "left as it is" not in capsys.readouterr().out


def test_an_edited_page_is_never_written(tmp_path):
    init(tmp_path, 0, "contents")
    page = nbformat.read(tmp_path / "contents.ipynb", 4)
    next(cell for cell in page.cells if has_tag(cell, PROGRESS)).source += "  # mine"
    save(page, tmp_path / "contents.ipynb")
    save(work_on(0, "passed"), tmp_path / "00_ranks.ipynb")
    before = contents(tmp_path)
    init(tmp_path, 0, "contents")
    assert contents(tmp_path) == before


def test_a_project_comes_in_its_place_and_shows_its_best_medal(tmp_path):
    init(tmp_path, "6-7", 20)
    count = sum(not exercise.extension for exercise in exercises_in(shipped(20)))
    save(work_on(6, *["passed"] * 9), tmp_path / "06_zero_3.ipynb")
    assert "start [20 Project" in repr(show_progress(tmp_path))
    for medal, seconds in (("bronze", 1.0), ("gold", 2.0), (None, 0.5)):
        score = {"seconds": seconds, "peak_bytes": 1, "medal": medal, "text": f"1 MB, {medal}"}
        save(work_on(20, *["passed"] * count, score=score), tmp_path / f"{medal}.ipynb")
    rows = table(repr(show_progress(tmp_path)))
    assert list(rows) == ["06", "20", "07"]
    assert (rows["20"][0], rows["20"][-1]) == (f"✓ {count}", "1 MB, gold")


def test_renamed_damaged_and_unrelated_notebooks(tmp_path, capsys):
    assert "no lab in this folder" in repr(show_progress(tmp_path))
    init(tmp_path, "0-2")
    name = "week 1/my [ring] (é) | #1.ipynb"
    save(work_on(1, "passed", "failed"), tmp_path / name)
    save(nbformat.v4.new_notebook(), tmp_path / "notes.ipynb")
    for damaged in ("02_networks.ipynb", "00_ranks <b>.ipynb", "other.ipynb"):
        (tmp_path / damaged).write_text("{")
    text = repr(show_progress(tmp_path))
    assert list(table(text)) == ["00", "01"] and table(text)["01"][:4] == ["✓ 1", "✗ 1", "", "○ 2"]
    html = MarkdownIt().enable("table").render(text)
    assert {unquote(link) for link in re.findall(r'href="(.*?)"', html)} == {"00_ranks.ipynb", name}
    assert re.findall(r"<li>(.*) is not a", html) == [
        "00_ranks &lt;b&gt;.ipynb",
        "02_networks.ipynb",
    ]
    assert main(["progress", str(tmp_path), "1"]) == 0
    assert f"{name}\n  ✓ ring_all_gather" in capsys.readouterr().out


def test_an_instructor_s_lab_is_listed_under_any_name(tmp_path):
    assert main(["new-lab", str(tmp_path / "40_mine")]) == 0
    init(student := tmp_path / "student", 0, tmp_path / "40_mine")
    shutil.move(student / "40_mine/40_mine.ipynb", student / "40_mine/homework.ipynb")
    text = repr(show_progress(student))
    assert list(table(text)) == ["00", "40"] and "[40 mine](40_mine/homework.ipynb)" in text


def test_the_table_needs_no_torch(tmp_path):
    save(work_on(0, "passed"), tmp_path / "00_ranks.ipynb")
    code = "import sys, labsupport as l; print(l.show_progress()); sys.exit('torch' in sys.modules)"
    assert b"**1 of 2**" in subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path)


@pytest.mark.full
def test_strict_nbval_passes_whatever_table_is_stored(tmp_path):
    init(tmp_path, 0, "contents")
    shutil.copy(tmp_path / "contents.ipynb", tmp_path / "fresh.ipynb")
    save(work_on(0, "passed"), tmp_path / "00_ranks.ipynb")
    init(tmp_path, "contents")
    assert "**1 of 2**" in stored(tmp_path)
    save(work_on(0, "failed"), tmp_path / "00_ranks.ipynb")
    pages = ["contents.ipynb", "fresh.ipynb"]
    assert "2 passed" in run("pytest", "--nbval", "--nbval-current-env", *pages, cwd=tmp_path)
