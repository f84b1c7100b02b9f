"""The installer's choice of a torch build, from what a machine's nvidia-smi answers."""

import os
import runpy
from pathlib import Path

import pytest

INSTALL = runpy.run_path(str(Path(__file__).parents[2] / "scripts" / "install.py"))
OLD_PROGRAM = """case "$1" in *compute_cap*) echo 'Field "compute_cap" is not valid'; exit 2;; esac
echo 470.82.01"""


@pytest.mark.parametrize(
    ("program", "requirement", "index"),
    [
        ("echo 580.65.06, 9.0", "torch==2.13.0", None),
        ("echo 590.44.01, 7.5", "torch==2.13.0", None),
        ("echo 550.54.15, 8.0", "torch==2.13.0+cu126", "cu126"),
        ("echo 580.65.06, 7.0", "torch==2.13.0+cu126", "cu126"),
        ("echo 570.124.06, 12.0", "torch==2.13.0+cu129", "cu129"),
        ("echo 580.65, 6.1; echo 580.65, 9.0", "torch==2.13.0+cu126", "cu126"),
        (OLD_PROGRAM, "torch==2.13.0+cpu", None),
        ("echo 'NVIDIA-SMI has failed'; exit 9", "torch==2.13.0+cpu", None),
    ],
    ids=["H100", "T4", "old driver", "V100", "RTX 5090", "mixed", "ancient driver", "no driver"],
)
def test_the_build_suits_the_driver_and_the_cards(
    tmp_path, monkeypatch, program, requirement, index
):
    for name, text in {
        "nvidia-smi": program,
        "python": f'[ "$3" = install ] && echo "$@" > {tmp_path}/installed',
    }.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setitem(INSTALL["install_torch"].__globals__, "PYTHON", tmp_path / "python")
    assert INSTALL["install_torch"]()
    words = (tmp_path / "installed").read_text().split()
    assert words[-1] == requirement
    assert [word.rpartition("/")[2] for word in words if "://" in word] == [index] * bool(index)
