"""The export's tracks and labels. tests/plots/test_trace_pictures.py exports a real run."""

import json

from labsupport.trace import Bar, Source, Timeline, export_perfetto


def export(bars, tmp_path):
    path = export_perfetto(Timeline(1, tuple(bars), (), projected=False), tmp_path / "run.json")
    return json.loads(path.read_text())["traceEvents"]


def test_spans_share_a_track_only_if_they_nest(tmp_path):
    times = {"outer": (0, 4, 0), "inner": (0, 2, 1), "other thread": (3, 6, 1), "next": (4, 5, 1)}
    events = export((Bar(0, "spans", "span", name, *at) for name, at in times.items()), tmp_path)
    tracks = {e["tid"]: e["args"]["name"] for e in events if e["name"] == "thread_name"}
    assert {e["name"]: tracks[e["tid"]] for e in events if e["ph"] == "X"} == {
        "outer": "spans",
        "inner": "spans",
        "other thread": "spans (2)",
        "next": "spans",
    }


def test_a_span_is_labelled_with_its_line_if_it_has_one(tmp_path):
    source = Source("train.py", 7, 'with record_function("step"):')
    bars = [
        Bar(0, "spans", "span", "step", 0, 1, source=source),
        Bar(0, "spans", "span", "x", 1, 2),
    ]
    assert [event["args"] for event in export(bars, tmp_path) if event["ph"] == "X"] == [
        {"source": 'train.py, line 7: with record_function("step"):'},
        {},
    ]
