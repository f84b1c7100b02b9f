"""Arguments for a pasted script, after `--` on the magic's line."""

import re
import shlex
import subprocess
import sys

import pytest

from labsupport.launch.arguments import Parser

MAGIC = "%%torchrun -n 1 --device cpu"
PARSES = """
import argparse
parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float, required=True)
print(parser.parse_args().lr)"""


@pytest.mark.parametrize(
    ("defaults", "line", "argv"),
    [
        ("", "-n 2", []),
        ("", "-n 2 -- -n 3 'a # b' '' --srun x -- y#z # it's a comment", None),
        ("-- --lr 1", "-n 2", ["--lr", "1"]),
        ("-n 2 -- --lr 1", "-- --lr 2", ["--lr", "2"]),
        ("-- --lr 1", "-n 2 --", []),
    ],
)
def test_the_words_after_two_dashes_are_not_options(defaults, line, argv):
    arguments = Parser().parse(defaults, line)
    assert (arguments.nproc_per_node, arguments.srun, arguments.session) == (2, "", None)
    tricky = ["-n", "3", "a # b", "", "--srun", "x", "--", "y#z"]
    assert arguments.argv == (tricky if argv is None else argv)


def test_a_pasted_script_parses_its_arguments(kernel):
    kernel.run("rate = 0.25")
    assert kernel.run(f"{MAGIC} -- --lr {{rate}}{PARSES}").lines == ["[rank 0] 0.25"]
    assert "usage:" in kernel.run(f"{MAGIC} -- --help{PARSES}").text
    assert kernel.run(f"{MAGIC}\nsys.argv").lines == ["[rank 0] ['torchrun']"]


def test_a_mistake_says_where_the_arguments_go(kernel):
    assert "go after --" in kernel.fail(f"{MAGIC} --lr 1{PARSES}").error
    result = kernel.fail(MAGIC + PARSES)
    assert "required: --lr" in result.text
    assert f"{result.label}, line 5" in result.error and "Pass arguments after --" in result.error


def test_the_command_of_a_saved_script_has_the_arguments(kernel):
    line = f"{MAGIC} --save given.py -- --log 'a b' --encoding=utf-16"
    result = kernel.run(f"{line}\nprint(sys.argv[1:])")
    _, _, *words = shlex.split(re.search(r"Run it with: (.*)", result.text)[1])
    command = [sys.executable, "-m", "torch.distributed.run", "--local-addr=127.0.0.1"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", *words]
    printed = subprocess.check_output(command, cwd=kernel.folder, text=True)
    assert "['--log', 'a b', '--encoding=utf-16']" in printed
