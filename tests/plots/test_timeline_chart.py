"""A timeline's interactive chart, drawn by Vega itself. tests/e2e uses it in a browser."""

import csv
import io
import json

import pytest
import torch
import torch.distributed as dist
import vl_convert
from matplotlib.text import Text
from torch.profiler import record_function

from labsupport import plots
from labsupport.launch import current_device
from labsupport.parallel import ring_shift
from labsupport.plots import timeline_chart
from labsupport.plots.figure import CHART
from labsupport.plots.still import display_with_still
from labsupport.trace import Bar, Message, Timeline

ODD_NAME = "', 1, \"<b>"


def program():
    x = torch.ones(512, 512, device=current_device())
    with record_function("forward"):
        x = x @ x
    with record_function(ODD_NAME):
        x = x @ x
    with record_function(ODD_NAME):
        x = x @ x
    dist.all_reduce(x[:100])
    dist.all_reduce(x[:200])
    ring_shift(x)


@pytest.fixture(scope="module")
def trace(launch):
    return launch(program, 2, record="full").trace


def chart(figure):
    return figure._repr_mimebundle_()[0].get(CHART)


def table(spec, name):
    (text,) = (data["values"] for data in spec["data"] if data["name"] == name)
    return list(csv.DictReader(io.StringIO(text)))


def bars(spec):
    details, lanes = table(spec, "details"), table(spec, "lanes")
    return [b | details[int(b["detail"])] | lanes[int(b["lane"])] for b in table(spec, "bars")]


def drawn(spec, kind):
    """The items of one kind that Vega draws."""

    def items(mark):
        for item in mark.get("items", ()):
            if mark["marktype"] == kind:
                yield item
            for inner in item.get("items", ()):
                yield from items(inner)

    return list(items(vl_convert.vega_to_scenegraph(spec)["scenegraph"]))


def lines_of_text(spec):
    texts = [item["text"] for item in drawn(spec, "text")]
    return {line for text in texts for line in (text if isinstance(text, list) else [text])}


def test_every_call_and_span_has_its_size_duration_and_line(trace):
    line = trace.project("teaching")
    own = [bar for bar in bars(chart(plots.timeline(line))) if bar["rank"] == "1"]

    def column(operation, name):
        return [bar[name] for bar in own if bar["operation"] == operation]

    for operation in ("all_reduce", "wait for all_reduce"):
        assert column(operation, "size") == ["205 kB, float32", "410 kB, float32"]
        assert column(operation, "code") == ["dist.all_reduce(x[:100])", "dist.all_reduce(x[:200])"]
    calls = [b for b in line.bars if (b.rank, b.kind, b.name) == (1, "comm", "all_reduce")]
    assert column("all_reduce", "duration") == [plots.format_seconds(b.seconds) for b in calls]
    assert column("all_reduce", "start") == [str(round(b.start * 1e9)) for b in calls]
    assert column("send", "to") == column("recv", "from") == ["rank 0"]
    assert int(*column("send", "bottom")) < int(*column("recv", "bottom"))  # both can be seen
    assert column("forward", "code") == ['with record_function("forward"):']
    assert len(set(column(ODD_NAME, "source"))) == 2


def test_the_chart_says_what_the_picture_says(trace):
    figure = plots.timeline({ODD_NAME: trace.project("teaching"), "here": trace}, title="Two")
    spec = chart(figure)
    headings = {axes.get_title("left") for axes in figure.axes}
    legend = {text.get_text() for text in figure.drawing.legends[0].get_texts()}
    waits = {t.get_text() for t in figure.drawing.findobj(Text) if "waits" in t.get_text()}
    assert {"Two", "rank 1", *headings, *legend, *waits} <= lines_of_text(spec)
    assert spec["description"] == figure.alt


def test_bars_are_drawn_at_their_length_with_a_label_that_fits():
    spans = [("forward 1", 0, 90), ("forward 2", 90, 93), ("backward 3", 93, 100)]
    line = Timeline(1, tuple(Bar(0, "compute", "compute", *span) for span in spans), (), False)
    spec = chart(plots.timeline(line, window=(10, 100)))
    widths = [box["width"] for box in drawn(spec, "rect") if "description" in box]
    assert sorted(90 * width / sum(widths) for width in widths) == pytest.approx([3, 7, 80])
    assert {"forward 1", "F2", "B3"} <= lines_of_text(spec)


def test_arrows_appear_once_few_enough_are_in_view():
    messages = tuple(Message(0, 1, i / 300, i / 300, 1) for i in range(300))
    work = tuple(Bar(rank, "compute", "compute", "F0", 0, 1) for rank in range(2))
    spec = chart(plots.timeline(Timeline(2, work, messages, projected=False)))

    def tips():
        return [tip for tip in drawn(spec, "symbol") if "angle" in tip]

    assert tips() == []
    next(signal for signal in spec["signals"] if signal["name"] == "shown")["init"] = "[0, 1.5e7]"
    assert len(tips()) == 5


def test_a_long_timeline_is_compact_up_to_the_limit_and_a_picture_beyond(monkeypatch):
    monkeypatch.setattr("labsupport.plots.timeline_chart.MAX_BARS", 2000)
    work = tuple(
        Bar(0, "compute", "compute", f"F{i % 8}", i / 1e3, (i + 1) / 1e3) for i in range(2001)
    )
    line = Timeline(1, work, (), projected=False)
    figure = plots.timeline(line)
    assert chart(figure) is None
    assert "not interactive" in " ".join(text.get_text() for text in figure.drawing.texts)
    spec = chart(plots.timeline(line, window=(0, 1.9995)))
    assert len(bars(spec)) == timeline_chart.MAX_BARS
    assert len(json.dumps(spec, indent=1)) < 25_000 + 35 * timeline_chart.MAX_BARS


def test_an_empty_timeline_is_drawn():
    assert "rank 0" in lines_of_text(chart(plots.timeline(Timeline(1, (), (), projected=False))))


def test_a_figure_that_the_user_changed_is_shown_as_a_picture(trace, tmp_path):
    figure = plots.timeline(trace, "teaching")
    figure.save(tmp_path / "timeline.svg")
    assert chart(figure) == chart(figure) == chart(plots.timeline(trace, "teaching")) is not None
    figure.axes[0].axvline(0.001)
    figure.png()
    assert chart(figure) is None


def test_a_widget_s_still_is_a_picture(trace, monkeypatch):
    from ipywidgets import HTML

    shown = []
    monkeypatch.setattr("IPython.display.display", lambda data, **_: shown.append(data))
    display_with_still(HTML(), plots.timeline(trace))
    assert "image/png" in shown[-1] and CHART not in shown[-1]
