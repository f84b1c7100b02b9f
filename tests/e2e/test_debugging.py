"""The debugger's prompt in JupyterLab. This needs no hub."""

import pytest
from playwright.sync_api import expect

pytestmark = pytest.mark.e2e


@pytest.fixture
def notebook():
    return "debugging.ipynb", [
        "%load_ext labsupport\nimport torch\nimport torch.distributed as dist",
        "%%torchrun -n 2 --device cpu\n"
        "x = torch.tensor([rank + 1.0])\nbreakpoint()\ndist.all_reduce(x)\nx",
        "%%torchrun -n 2 --device cpu\nwanted = 1 - rank\ndist.recv(torch.ones(1), src=wanted)",
        "%debug",
    ]


def answer(student, prompt, command):
    waiting = student.output.locator(".jp-Stdin")
    expect(waiting).to_have_text(prompt)
    box = waiting.locator("input").element_handle()
    box.fill(command)
    box.press("Enter")
    student.page.wait_for_function("box => !box.isConnected", arg=box)
    expect(student.output).to_contain_text(f"{prompt} {command}")


def test_a_student_stops_ranks_and_looks_into_a_deadlock(student, tmp_path):
    student.open("debugging.ipynb")
    student.run("%load_ext")

    student.start("breakpoint()")
    for rank, command in [(0, "x *= 10"), (0, "c"), (1, "p x")]:
        answer(student, f"(rank {rank})", command)
    expect(student.output).to_contain_text("tensor([2.])")
    student.page.screenshot(path=tmp_path / "breakpoint.png")
    answer(student, "(rank 1)", "c")
    assert "[rank 1] tensor([12.])" in student.finish()

    assert "run %debug" in student.run("dist.recv")
    student.start("%debug")
    answer(student, "(rank 0)", "rank 1")
    answer(student, "(rank 1)", "p wanted + 700")
    answer(student, "(rank 1)", "q")
    assert "\n700" in student.finish()
    student.page.screenshot(path=tmp_path / "post-mortem.png")
