"""`labsupport framework` never loses a student's files."""

import json
import os
import shlex

import pytest
from exported import export, student_labs
from submissions import contents, right

from labsupport.course.copying import sync_folder


def test_a_second_export_updates_only_what_the_student_has_not_changed(tmp_path, capsys):
    uses_ring = [right("deal_batch").replace("    return ", "    ring_all_reduce\n    return ")]
    uses_ring.append("from labsupport.parallel import ring_all_reduce")
    labs, out = tmp_path / "my labs", tmp_path / "it's $mine [é]"
    (out / ".git").mkdir(parents=True)
    assert export(student_labs(labs, deal_batch=uses_ring), out) == 0
    assert f"cd {shlex.quote(str(out))}\n" in capsys.readouterr().out
    edited = out / "framework/data_parallel.py"
    edited.write_text(mine := edited.read_text() + "# mine\n")
    (out / "tests/test_one_device.py").unlink()
    (out / "mine.py").write_text("from framework.pipelines import run_pipeline\n")

    assert export(student_labs(labs, "deal_batch", "zero1_step"), out) == 0
    report = {line.split()[0]: line for line in capsys.readouterr().out.splitlines() if line}
    assert edited.read_text() == mine and "kept" in report["framework/data_parallel.py"]
    assert "updated" in report["framework/zero_1_2.py"] and "updated" in report["README.md"]
    assert not (out / "tests/test_one_device.py").exists()
    assert "you deleted it" in report["tests/test_one_device.py"]
    # The student's files still find what they import.
    assert "def ring_all_reduce" in (out / "framework/course/parallel/collectives.py").read_text()
    assert "def run_pipeline" in (out / "framework/pipelines.py").read_text()


def test_files_that_are_no_longer_generated_go_only_if_unchanged(tmp_path):
    record = tmp_path / ".record"
    sync_folder(record, {"a": b"1", "b/c": b"2", "d": b"3"})
    (tmp_path / "d").write_text("mine")
    assert sync_folder(record, {"a": b"4"}) == {"a": "updated", "b/c": "removed", "d": "left over"}
    assert sync_folder(record, {"a": b"4", "d": b"3"}) == {"a": "current", "d": "kept"}
    assert (tmp_path / "d").read_text() == "mine" and not (tmp_path / "b/c").exists()
    assert json.loads(record.read_text())["version"] == 2


def test_an_emptied_folder_is_written_again_and_a_damaged_record_loses_nothing(tmp_path):
    record, files = tmp_path / ".record", {"a": b"1", ".b": b"2"}
    sync_folder(record, files)
    (tmp_path / "a").unlink()
    assert sync_folder(record, files) == {"a": "new", ".b": "current"}
    record.write_text("<<<<<<< HEAD")
    assert sync_folder(record, {"a": b"3"}) == {"a": "kept"}
    assert (tmp_path / "a").read_text() == "1" and (tmp_path / ".b").exists()


@pytest.mark.parametrize(
    ("labs", "out", "message"),
    [
        ("missing", "out", "missing is not a folder"),
        ("drafts", "out", "drafts has no labs"),
        ("labs", "notes/todo.txt", "todo.txt is not a folder"),
        ("labs", "notes/../labs", "is the folder of your labs"),
        ("labs", "notes", "has other files, such as todo.txt"),
        ("labs", "notes/todo.txt/out", "Cannot write the project"),
        ("labs", "x" * 300, "Cannot write the project"),
        pytest.param(
            *("labs", "locked", "Cannot write the project"),
            marks=pytest.mark.skipif(os.geteuid() == 0, reason="root can write anywhere"),
        ),
    ],
)
def test_an_unsuitable_folder_gets_a_message_and_no_change(tmp_path, capsys, labs, out, message):
    student_labs(tmp_path / "labs", "deal_batch")
    (tmp_path / "locked").mkdir(0o500)
    (tmp_path / "drafts").mkdir()
    (tmp_path / "drafts/Untitled.ipynb").write_text('{"cells": []}')
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes/todo.txt").write_text("mine")
    before = contents(tmp_path)
    assert export(tmp_path / labs, tmp_path / out) == 2
    assert message in capsys.readouterr().err
    assert contents(tmp_path) == before
