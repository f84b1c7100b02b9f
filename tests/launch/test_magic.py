"""The variables, output and results of a `%%torchrun` cell, tested through a real kernel."""

import base64
import re
import subprocess
import sys

import nbformat
import pytest

from labsupport.launch.arguments import Parser

SCRIPT = """
import os, sys
import torch
import torch.distributed as dist

def main():
    assert os.path.dirname(__file__) == os.getcwd()
    dist.init_process_group("gloo")
    x = torch.tensor(int(os.environ["LOCAL_RANK"]) + 1)
    dist.all_reduce(x)
    print(int(x))
    dist.destroy_process_group()

if __name__ == "__main__":
    sys.exit(main())
"""


def test_a_cell_keeps_its_values_and_trace(kernel):
    result = kernel.run(
        "%%torchrun --nproc_per_node=3 --device cpu -o run  # a comment\n"
        "x = torch.full((300,), float(rank), device=device)\ndist.all_reduce(x)\nx[0], world_size"
    )
    assert result.text == "3 ranks on the CPU with Gloo (as asked)\n"
    kernel.run("assert run.values == [(3, 3)] * 3 and run.trace.bytes_sent(0) == 1600")
    (shown,) = kernel.run("run.trace.summary()").of_type("execute_result")
    for text in (shown["data"]["text/plain"], shown["data"]["text/html"]):
        assert "1,600" in text
        assert f"{result.label}, line 3:  dist.all_reduce(x)" in text


def test_both_engines_give_the_same_result(kernel):
    body = (
        "import random, numpy\nx = torch.rand(2)\ndist.all_reduce(x)\n"
        "print(x, torch.rand(1), random.random(), numpy.random.rand(), list({'a', 'b', 'c'}))"
    )
    forked, real = (
        kernel.run(f"%%torchrun -n 2 --device cpu --engine {engine}\n{body}").lines
        for engine in ("fork", "torchrun")
    )
    assert forked == real and forked[0][8:] != forked[1][8:]
    kernel.assert_clean()


def test_earlier_functions_share_the_namespace_of_the_cell(kernel):
    kernel.run(
        "import functools, xml.dom.minidom\nscale, rank = 1, 99\n"
        "@torch.no_grad()\ndef scaled(x):\n    return x * scale + rank\n"
        "@functools.cache\ndef bump():\n    global scale\n    scale += 1"
    )
    result = kernel.run(
        "%%torchrun -n 2\nscale = 10\nbump(), bump()\nassert xml.dom.minidom\nscaled(2), scale"
    )
    assert result.lines == ["[rank 0] (22, 11)", "[rank 1] (23, 11)"]
    kernel.run("assert (scale, rank) == (1, 99)")


def test_classes_go_out_and_come_home_as_themselves(kernel):
    kernel.run("""
import dataclasses
factor = 2
class Times(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * factor
    @staticmethod
    def backward(ctx, grad):
        return grad * factor
class Net(torch.nn.Linear):
    def __init__(self):
        super().__init__(1, 1)
    def forward(self, x):
        return Times.apply(super().forward(x))
@dataclasses.dataclass
class Report:
    model: Net
    grad: torch.Tensor
forward = Net.forward
""")
    kernel.run(
        "%%torchrun -n 2 -o run\nnet = Net()\nnet(torch.ones(1)).backward()\n"
        "Report(net, net.bias.grad)"
    )
    kernel.run("""
report = run.values[1]
assert type(report) is Report and type(report.model) is Net and report.grad == 2
assert Net.forward is forward
factor = 0
assert report.model(torch.ones(1)) == 0
""")


def test_a_torchrun_script_runs_unchanged(kernel, magic):
    assert kernel.run(magic + SCRIPT).lines == ["[rank 0] 3", "[rank 1] 3"]


def test_an_edited_module_is_read_anew(kernel):
    for version in (1, 2, 3):  # The same size and often the same second, which fools a .pyc.
        (kernel.folder / "mine.py").write_text(f"def version():\n    return {version}\n")
        kernel.run("from mine import version")
        assert kernel.run("%%torchrun -n 1\nversion()").lines == [f"[rank 0] {version}"]


def test_ranks_follow_the_notebooks_environment_and_flush_their_files(kernel):
    kernel.run("os.environ['GREETING'] = 'héllo'")
    kernel.run(
        "%%torchrun -n 1\nlog = open('log.txt', 'w', encoding='utf-8')\n"
        "log.write(os.environ['GREETING'])"
    )
    assert (kernel.folder / "log.txt").read_text("utf-8") == "héllo"


def test_output_is_whole_labelled_and_ordered(kernel, magic):
    result = kernel.run(
        f"{magic}\nprint('half', end='', flush=1)\ndist.barrier()\ntime.sleep(0.4 * (not rank))\n"
        "print(' a line', file=sys.stderr)\nos.system('echo child')\nos.write(1, b'\\xff');"
    )
    texts = ("half a line", "child", "\ufffd")
    assert result.lines == [f"[rank {rank}] {text}" for rank in (0, 1) for text in texts]
    assert {content["name"] for content in result.of_type("stream")} == {"stdout"}
    assert result.displays == []


def test_every_ranks_output_and_bar_show_while_the_cell_runs(kernel):
    request = kernel.send(
        "%%torchrun -n 2\nfrom tqdm.auto import tqdm\nprint('hello')\nfor _ in tqdm(range(3)):\n"
        "    while not os.path.exists('go'):\n        time.sleep(0.01)",
        watched=True,
    )

    def previews(result):
        shown = result.of_type("display_data", "update_display_data")
        return [content["data"].get("text/plain", "") for content in shown]

    def all_shown(result):
        latest = "".join(previews(result)[-1:])
        return "[rank 0] hello" in result.text and "[rank 1] hello" in latest and "0/3" in latest

    result = kernel.receive(request, until=all_shown)
    (kernel.folder / "go").touch()
    kernel.receive(request, result=result)
    assert previews(result)[-1] == ""
    assert [line[:13] for line in result.lines] == [
        f"[rank {rank}] {text}" for rank in (0, 1) for text in ("hell", "100%")
    ]


def test_a_bar_leaves_no_timing_when_nobody_watches(kernel):
    result = kernel.run(
        "%%torchrun -n 1\nfrom tqdm.notebook import trange\n"
        "for _ in trange(3, postfix='loss=2'): pass"
    )
    assert result.lines == ["[rank 0] 100%|██████████| 3/3 [loss=2]"]


def test_a_flood_is_cut_and_saved(kernel):
    result = kernel.run("%%torchrun -n 2\nfor i in range(100_000):\n    print(i)", watched=True)
    assert len(result.lines) < 500 and len(str(result.messages)) < 1_000_000
    assert "[rank 1] … 99,790 lines omitted …" in result.lines and "[rank 1] 99999" in result.lines
    saved = re.fullmatch(r"The full output is in (\S+)\.", result.lines[-1])[1]
    expected = [f"[rank {rank}] {i}" for rank in (0, 1) for i in range(100_000)]
    assert (kernel.folder / saved).read_text().splitlines() == expected


def test_figures_and_rich_values(kernel):
    kernel.run("class Rich:\n    def _repr_html_(self):\n        return f'<b>{rank}</b>'")
    result = kernel.run(
        "%%torchrun -n 2\nif rank == 0:\n    import matplotlib.pyplot as plt\n"
        "    plt.plot([1, 2])\n    plt.show()\n    plt.plot([2, 1])\nRich()"
    )
    first, rich, unshown, other = result.displays
    assert base64.b64decode(first["image/png"]).startswith(b"\x89PNG")
    assert unshown["image/png"] != first["image/png"]
    assert (rich["text/html"], other["text/html"]) == ("<b>0</b>", "<b>1</b>")


def test_defaults_are_a_setting_that_a_cell_overrides(kernel):
    kernel.run("%config TorchrunMagics.defaults = '-n 3 --device cpu'")
    try:
        assert kernel.run("%%torchrun\npass").text.startswith("3 ranks on the CPU")
        assert kernel.run("%%torchrun -n 1\npass").text.startswith("1 rank on the CPU")
    finally:
        kernel.run("%config TorchrunMagics.defaults = ''")


def test_the_manual_has_every_option(kernel):
    manual = kernel.run("print(get_ipython().object_inspect_text('%%torchrun'))").text
    flags = {action.option_strings[0] for action in Parser()._actions} - {"--standalone"}
    assert all(flag in manual for flag in flags)


def test_loading_imports_no_torch():
    code = "import sys, labsupport.launch.magic; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], timeout=120).returncode == 0


@pytest.mark.full
def test_nbval_compares_output_and_fails_faults_with_defaults_from_a_profile(tmp_path):
    profile = tmp_path / "ipython" / "profile_default"
    profile.mkdir(parents=True)
    (profile / "ipython_config.py").write_text("c.TorchrunMagics.defaults = '-n 2 --device cpu'")
    text = "2 ranks on the CPU with Gloo (as asked)\n[rank 0] 0\n[rank 1] 1\n"
    v4 = nbformat.v4
    cells = [
        v4.new_code_cell("%load_ext labsupport", execution_count=1),
        v4.new_code_cell(
            "%%torchrun\nimport time\nprint(rank)\ntime.sleep(1)",
            outputs=[v4.new_output("stream", text=text)],
            execution_count=2,
        ),
        v4.new_code_cell("%%torchrun --nonsense\n1", execution_count=3),
        v4.new_code_cell("%%torchrun\n1 / rank", execution_count=4),
    ]
    nbformat.write(v4.new_notebook(cells=cells), tmp_path / "lab.ipynb")
    command = ["env", f"IPYTHONDIR={profile.parent}", sys.executable, "-m", "pytest", "-q"]
    command += ["--nbval", "--nbval-current-env", "lab.ipynb"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert done.stdout.startswith("..FF"), done.stdout


def test_torchrun_uses_the_notebook_without_the_extension(new_kernel):
    kernel = new_kernel(load_extension=False)
    earlier = kernel.run(
        "from IPython.display import HTML, display\n"
        "def answer():\n    display(HTML('<b>shown</b>'))\n    return 1 / 0"
    )
    result = kernel.receive(kernel.send("from labsupport import torchrun\ntorchrun(answer, 1)"))
    assert f"{earlier.label}, line 4, in answer:  return 1 / 0" in result.error
    assert [bundle["text/html"] for bundle in result.displays] == ["<b>shown</b>"]
    kernel.run("assert 'labsupport.launch.magic' not in sys.modules")


def test_the_launcher_does_not_import_ipython():
    code = "import sys, labsupport.launch; sys.exit('IPython' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], timeout=120).returncode == 0
