"""`labsupport run`. Most tests call `main` in this process, so that they share a fork server."""

import json
import re
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from labsupport.cli import main
from labsupport.launch.arguments import LaunchOptionParser
from labsupport.launch.measuring import needs_gpus
from labsupport.launch.script_file import pack_script
from labsupport.trace import Trace

COMMAND = [sys.executable, "-m", "labsupport", "run"]
HEAD = """\
import os, sys, torch, torch.distributed as dist
dist.init_process_group("gloo")
me, x = dist.get_rank(), torch.ones(100)
"""
SURROUNDINGS = f"""\
# -*- coding: latin-1 -*-
{HEAD}import atexit, json, pickle, sibling
class Point: pass
def report():
    seen = [__name__, __file__, __package__, __spec__, sys.argv, sys.path[0], os.getcwd(), "é"]
    seen += [sibling.VALUE, type(pickle.loads(pickle.dumps(Point()))) is Point, x[0].item()]
    seen += [os.environ["LOCAL_RANK"], sorted({{"rank", "world_size", "device"}} & {{*globals()}})]
    with open(f"seen{{me}}.json", "w") as file:
        json.dump(seen, file)
atexit.register(report)
dist.all_reduce(x)
dist.destroy_process_group()
sys.exit(0)
"""
NAME = "my côde/tr'ain #1.py"
ARGUMENTS = ["-n", "7", "--device", "tpu", "--help", "", "a b", "--", "-o", "--trace=x"]


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Write `train.py`, and return the status and the output of a command line."""
    monkeypatch.chdir(tmp_path)

    def call(source, line="-n 2 train.py"):
        Path("train.py").write_bytes(source if isinstance(source, bytes) else source.encode())
        try:
            status = main(["run", "--device", "cpu", *line.split()])
        except SystemExit as stop:
            status = stop.code
        text = "".join(capsys.readouterr())
        assert "Traceback" not in text and str(tmp_path) not in text
        return status, text

    return call


def surroundings(folder, *command):
    script = folder / NAME
    script.parent.mkdir(exist_ok=True)
    script.write_text(SURROUNDINGS, "latin-1", newline="\r\n")
    script.with_name("sibling.py").write_text("VALUE = 42")
    done = subprocess.run([*command, NAME, *ARGUMENTS], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    files = [folder / f"seen{rank}.json" for rank in range(2)]
    seen = [json.loads(file.read_text()) for file in files]
    for file in files:
        file.unlink()
    return seen, done.stdout


def test_a_script_sees_what_python_gives_it_and_the_printed_lines_open_its_trace(
    tmp_path, monkeypatch
):
    seen, printed = surroundings(tmp_path, *COMMAND, "-n", "2", "--device", "cpu")
    script = tmp_path / NAME
    assert seen[1] == [
        *("__main__", str(script), None, None, [NAME, *ARGUMENTS], str(script.parent)),
        *(str(tmp_path), "é", 42, True, 2.0, "1", []),
    ]
    monkeypatch.chdir(tmp_path)
    exec("\n".join(re.findall(r"(?m)^  (.*)", printed)), names := {})
    (call,) = names["trace"].comms(0)
    assert (call.bytes, call.source[:3]) == (400, ("tr'ain #1.py", 14, "dist.all_reduce(x)"))


@pytest.mark.full
def test_both_engines_agree_with_the_real_torchrun(tmp_path):
    real = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    real += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    expected, _ = surroundings(tmp_path, *real)
    for engine in ("fork", "torchrun"):
        options = ["-n", "2", "--device", "cpu", "--engine", engine]
        assert surroundings(tmp_path, *COMMAND, *options)[0] == expected


def test_a_deadlock_names_the_line_and_no_trace_is_overwritten(run):
    Path("train-trace").write_text("mine")
    status, text = run(f"\ufeff{HEAD}dist.recv(x, 1 - me)")
    assert status == 1 and "Deadlock" in text and "train.py, line 4" in text
    assert "The trace is in train-trace-2." in text and Path("train-trace").read_text() == "mine"
    assert [call.op for call in Trace.load("train-trace-2").comms()] == ["recv", "recv"]


def test_a_broken_rule_is_a_warning(run):
    body = "work = dist.isend(x, 1 - me)\ndist.recv(x.clone(), 1 - me)\nwork.wait()"
    status, text = run(HEAD + body, "-n 2 --trace a/b --record full train.py")
    assert status == 0 and "Warning:" in text and "train.py, line 4" in text
    trace = Trace.load("a/b")
    assert trace.violations() and trace.memory(1).peak >= 800
    with pytest.raises(FileExistsError):
        trace.save("a/b")


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("sys.exit(3 * me)", "Rank 1 called exit(3).\n  train.py, line 4:  sys.exit(3 * me)"),
        ("print(rank)", "In a script, write rank = dist.get_rank()."),
        ("torch.cuda.set_device(me)", 'Define it as torch.device(f"cuda:{local_rank}"'),
    ],
)
def test_a_failure_has_status_1(run, body, message):
    status, text = run(HEAD + body, "-n 2 --record off train.py")
    assert status == 1 and message in text and "AttributeError" not in text
    assert [path.name for path in Path().iterdir()] == ["train.py"]


def test_a_dry_run(run):
    source = f"{HEAD}assert sys.argv[1:] == ['-x']\ndist.all_reduce(x)"
    status, text = run(source, "-n 1000 --dry-run --ranks 0,999 train.py -- -x")
    assert status == 0 and 'plots.timeline(trace, "h100")' in text
    assert Trace.load("train-trace").ranks == (0, 999)


def test_a_trace_that_cannot_be_saved_here_goes_to_the_temporary_files(run, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(Path("temp").absolute()))
    Path("temp").mkdir()
    name = "a" * 251 + ".py"  # "-trace" makes it too long.
    Path(name).write_text("pass")
    assert main(["run", "-n", "1", "--device", "cpu", name]) == 0
    assert [Trace.load(folder).world_size for folder in Path("temp").glob("trace-*")] == [1]


@pytest.mark.parametrize(
    ("source", "line", "message"),
    [
        ("", "-n 2", "name the script"),
        ("", "missing.py", "Cannot read the script missing.py: No such file"),
        ("", ".", ". is a folder"),
        ("", "lab.ipynb", "lab.ipynb is a notebook"),
        ("x = 1\nreturn x", "train.py", "outside function\n  train.py, line 2:  return x"),
        ("%%torchrun -n 2\nx", "train.py", "A script is plain Python"),
        ("x = 1".encode("utf-16"), "train.py", "in UTF-8"),
        ("x = 1".encode("utf-16-le"), "train.py", "null bytes"),
        (b"\n\n# \xe9", "train.py", "in UTF-8"),
        ("", "-o run train.py", "-o is only for %%torchrun"),
        ("", "--save=a.py train.py", "already a script"),
        ("", "--session a train.py", "runs only once"),
        ("", "--lr 0.1 train.py", "go after its name"),
        ("", "--timeuot 1 train.py", "did you mean --timeout?"),
        ("", "--trace . train.py", "it is not empty"),
        ("", "--trace train.py train.py", "Name a new or empty folder"),
        ("", "--trace a --record off train.py", "records no trace"),
    ],
)
def test_a_mistake_is_refused_before_any_rank_starts(run, source, line, message):
    status, text = run(source, line)
    assert status == 2 and message in text and "with Gloo" not in text


def test_the_value_of_srun_is_not_taken_for_an_option_or_the_script(run):
    status, text = run("", "--slurm --srun --nodes=3 train.py")
    assert status == 1 and "--srun must not contain --nodes=3" in text


def test_the_help_describes_the_options_that_the_command_takes(run):
    status, text = run("", "--help")
    flags = {action.option_strings[0] for action in LaunchOptionParser()._actions} - {
        "--standalone"
    }
    assert status == 0 and all(flag in text for flag in {*flags, "--trace"})
    assert "number of ranks" in text and not re.search(r"--save|--output|--session", text)


def test_a_busy_hub_can_tell_whether_the_script_needs_gpus(tmp_path):
    for source, expected in {"print(1)": False, "def f(x): x.cuda()": True}.items():
        (script := tmp_path / "a.py").write_text(source)
        assert needs_gpus(pack_script(str(script), []).code) == expected


@pytest.mark.full
def test_ctrl_c_shows_the_line_and_ends_the_ranks(tmp_path, assert_gone):
    (tmp_path / "a.py").write_text("import time\nprint('begun'); time.sleep(600)")
    with subprocess.Popen(
        [*COMMAND, "-n", "1", "--device", "cpu", "a.py"],
        cwd=tmp_path,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        assert any("begun" in line for line in process.stdout)
        children = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(signal.SIGINT)
        assert "rank 0, a.py, line 2" in process.stdout.read()
    assert process.returncode == 130
    assert_gone(children)
    assert Trace.load(tmp_path / "a-trace").ranks == (0,)
