import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from labsupport.cli import main
from labsupport.course.labs import copy_labs, shipped_labs

SHORT = ["train", "--device=cpu", "--dtype=float64", "--steps=3", "--global-batch=4", "--seq-len=8"]


def read_log(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def figures(path):
    return [line[key] for line in read_log(path) for key in ("step", "loss", "grad_norm")]


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    log = tmp_path_factory.mktemp("alone") / "log.jsonl"
    assert main([*SHORT, f"--log={log}"]) == 0
    return log


def test_the_log(alone):
    lines = read_log(alone)
    assert [line["step"] for line in lines] == [1, 2, 3]
    assert list(lines[0]) == ["step", "loss", "grad_norm", "tokens_per_second"]
    assert lines[0]["grad_norm"] > 1  # taken before clipping
    assert lines[-1]["loss"] < lines[0]["loss"]


def test_replicas_and_accumulation_log_what_one_device_logs(alone, tmp_path, capsys):
    log = tmp_path / "new folder" / "log.jsonl"
    assert main([*SHORT, "--dp=2", "--micro-batch=1", f"--log={log}", "--sample=Once"]) == 0
    assert figures(log) == pytest.approx(figures(alone), abs=1e-10)
    shown = "".join(capsys.readouterr())
    assert "3/3" in shown
    assert "Once" in shown


@pytest.mark.full
def test_it_joins_a_world_that_torchrun_started(alone, tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    command = [*torchrun, "-m", "--", "labsupport", *SHORT, "--dp=2", f"--log={tmp_path / 'log'}"]
    subprocess.run(command, check=True)
    assert figures(tmp_path / "log") == pytest.approx(figures(alone), abs=1e-10)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--dp=4", "--global-batch=10", "--micro-batch=2"], "Try 8 or 16"),
        (["--dp=0"], "at least 1"),
        (["--data=absent.txt"], "absent.txt"),
        (["--data=notes.txt", "--seq-len=99"], "needs 100"),
        (["--log=notes.txt"], "not a training log"),
        (["--model=tinny"], "tiny"),
    ],
)
def test_bad_input_is_refused_and_loses_nothing(options, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("notes.txt").write_text("my notes")
    assert main(["train", *options]) == 2
    assert message in capsys.readouterr().err
    assert Path("notes.txt").read_text() == "my notes"


def test_a_run_that_diverges_says_so(capsys):
    assert main([*SHORT, "--dtype=float16", "--lr=1e6", "--steps=20"]) != 0
    message = capsys.readouterr().err
    assert "TrainingDiverged: " in message
    assert "Lower --lr" in message
    assert "labsupport/" not in message


def test_init_copies_every_lab_and_imports_no_torch(tmp_path):
    script = (
        "import sys, labsupport.cli as c; c.main(sys.argv[1:]); sys.exit('torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, "init", tmp_path], check=True)
    names = [path.name for path in sorted(tmp_path.glob("*.ipynb"))]
    assert names == [lab.name for lab in shipped_labs()]
    assert "01_collectives.ipynb" in names


def with_closed_pipe(*arguments, unbuffered=""):
    """The exit status and the errors of a command whose reader has already gone."""
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "w") as pipe:
        command = [sys.executable, "-m", "labsupport", *arguments]
        env = os.environ | {"PYTHONUNBUFFERED": unbuffered}
        done = subprocess.run(command, stdout=pipe, stderr=subprocess.PIPE, text=True, env=env)
    return done.returncode, done.stderr


@pytest.mark.sampled
@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_commands_finish_quietly_on_a_closed_pipe(tmp_path, unbuffered):
    for arguments in (["init", tmp_path, "0-2"], ["progress", tmp_path, "0-2"], ["--help"]):
        assert with_closed_pipe(*arguments, unbuffered=unbuffered) == (0, "")
    assert len(list(tmp_path.glob("*.ipynb"))) == 3


@pytest.mark.full
def test_training_stops_quietly_on_a_closed_pipe():
    assert with_closed_pipe(*SHORT, "--dp=2", "--steps=1000000") == (141, "")


@pytest.mark.full
def test_the_wheel_carries_the_labs_and_the_manual(tmp_path):
    root = Path(__file__).parents[1]
    build = [sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "-w", tmp_path, root]
    subprocess.run(build, check=True)
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path)
    # The working folder comes first on the path, so this runs the wheel's copy of the package.
    subprocess.run([sys.executable, "-m", "labsupport", "init", "labs"], cwd=tmp_path, check=True)
    for name in copy_labs(tmp_path / "from the clone", shipped_labs()):
        expected = (tmp_path / "from the clone" / name).read_bytes()
        assert (tmp_path / "labs" / name).read_bytes() == expected
