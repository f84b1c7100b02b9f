import html
import math
import re
import subprocess
import sys
from dataclasses import replace

import pytest

from labsupport.cost import estimate, plan
from labsupport.plots.planner import layout_costs, plan_explorer
from labsupport.specs import Cluster, Layout


def printed_by_the_command(model, gpu, gpus):
    sizes = f"--gpu {gpu} --gpus {gpus} --global-batch 4 --seq-len 1024 --top 6"
    command = [sys.executable, "-m", "labsupport", "plan", model, *sizes.split()]
    return subprocess.run(command, capture_output=True, text=True, check=False).stdout.splitlines()


def small_job(model="smollm2-135m", gpu="t4"):
    return plan_explorer(model, gpu, gpus=2, global_batch=4, seq_len=1024)


def test_the_bars_are_the_estimates_memory_and_time():
    found = estimate("llama-3.1-70b", Layout(dp=2, pp=2, tp=2, global_batch=8, seq_len=1024))
    figure = layout_costs({"mine": found})
    memory, time = ([bar.get_width() for bar in axes.patches] for axes in figure.axes)
    assert memory == pytest.approx(list(found.memory.values()))
    assert time == pytest.approx(list(found.time.values()))
    assert "mine: dp 2 × pp 2" in figure.alt and "does not fit" in figure.alt
    with pytest.raises(ValueError, match="empty"):
        layout_costs([])


def test_it_shows_what_the_command_prints_as_the_controls_move():
    explorer, lines = small_job(), printed_by_the_command("smollm2-135m", "t4", 2)
    names = [line.split("  ")[1] for line in lines if line[:1].isdigit()]
    alt = explorer.figure().alt
    places = [alt.index(f" {name}: ") for name in names]
    assert len(names) > 1 and places == sorted(places)
    assert "float16" in lines[-1] and lines[-1] in html.unescape(explorer.command.value)
    data, metadata = explorer._repr_mimebundle_()
    assert data["image/png"] and lines[-1] in metadata["image/png"]["alt"]


@pytest.mark.sampled
@pytest.mark.parametrize("gpus", [8, 24, 96])
def test_any_number_of_gpus_can_be_typed(gpus):
    explorer = plan_explorer("smollm2-135m", "t4", gpus=1, global_batch=96, seq_len=256)
    explorer.controls["gpus"].value = gpus
    flags = re.findall(r"--(?:dp|tp|pp|cp) (\d+)", explorer.command.value)
    assert math.prod(map(int, flags)) == gpus


@pytest.mark.parametrize(
    ("job", "reason"),
    [
        ({"model": "llama-3.1-8b"}, "No layout fits in memory"),
        ({"seq_len": 2**20}, "No layout fits in memory"),
        ({"gpus": 97}, "over exactly 97 GPUs"),
    ],
)
def test_advice_is_text_that_names_the_controls_and_each_change_makes_a_layout_fit(job, reason):
    explorer = small_job()
    for name, value in job.items():
        explorer.controls[name].value = value
    message = explorer.message.value
    assert reason in message and reason in explorer.figure().alt and "--" not in message
    assert (explorer.image.layout.display, explorer.command.value) == ("none", "")
    names = {control.description: name for name, control in explorer.controls.items()}
    changes = re.findall(r"<li>Set (.*?)\.</li>", message)
    assert changes
    for change in changes:
        values = {name: control.value for name, control in explorer.controls.items()}
        for label, value in re.findall(r"“(.*?)” to (\S+)", change):
            values[names[label]] = int(value) if value.isdigit() else Cluster.preset(value)
        model, cluster = values.pop("model"), values.pop("gpu")
        assert plan(model, cluster, top=1, dtype=cluster.gpu.dtype, **values).ranked, change


def test_a_batch_of_one_is_one_sequence():
    figure = plan_explorer("smollm2-135m", "t4", gpus=1, global_batch=1, seq_len=64).figure()
    assert "of 1 layout." in figure.alt
    assert any("has 1 sequence of 64 tokens" in text.get_text() for text in figure.drawing.texts)


def test_a_cluster_of_ones_own_joins_the_menu_and_boxes_wait_for_the_whole_number():
    own = replace(Cluster.preset("l4"), gpus_per_node=1)
    explorer = small_job("gpt2", own)
    assert explorer.controls["gpu"].label == "l4 (yours)"
    assert "does not implement" in explorer.command.value
    assert "deepseek-v3" not in dict(explorer.controls["model"].options)
    assert not any(getattr(c, "continuous_update", False) for c in explorer.controls.values())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"model": "lama"}, "No model is called"),
        ({"model": 70}, "`model` must be a preset"),
        ({"gpu": "h1000"}, "No cluster is called"),
        ({"gpus": 0}, "gpus"),
        ({"seq_len": "8k"}, "seq_len"),
    ],
)
def test_a_bad_argument_is_named(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        plan_explorer(**arguments)
